"""Tests of `best` selection from stored scores.

distributed/test_studies.py covers scores that must be computed first.
"""

import shutil
from pathlib import Path

import pytest

from stedit.config.loader import load_recipe
from stedit.data.shards import Dataset, Manifest, Shard
from stedit.distributed.promotion import promote_if_better
from stedit.errors import InputError
from stedit.models.model_card import ModelCard, publish_model, read_files
from stedit.models.model_lookup import find_model
from stedit.ocr.recognizers import Recognizers
from stedit.runs.best import read_best_record, save_run_evaluation
from stedit.runs.registry import Run, list_runs
from stedit.runs.results import METRICS_VERSION, Evaluation
from tests.support import create_evaluation_result, record_run, run_command

SAMPLE_COUNTS = {"large": 128, "tiny": 8}


@pytest.fixture
def finish_run(store):
    """Return a function that records a run with accuracies by dataset, its own dataset first."""

    def create_scores(dataset_name, accuracy):
        dataset = Dataset.from_name(store, dataset_name)
        shard = Shard(file="validation/0", rows=SAMPLE_COUNTS[dataset_name], sha256=dataset_name)
        dataset.write_manifest(Manifest(origin={}, splits={"validation": [shard]}))
        measurement = {
            "dataset": dataset_name,
            "samples": shard.rows,
            "recognisers": {"latin": Recognizers().get_name("latin")},
            "metrics_version": METRICS_VERSION,
        }
        fingerprint = dataset.compute_fingerprint("validation")
        return create_evaluation_result(accuracy, fingerprint=fingerprint).model_copy(
            update=measurement
        )

    def create_run(name, **accuracies):
        results = [create_scores(*entry) for entry in accuracies.items()]
        card = ModelCard.from_recipe(load_recipe(), "pretrain")
        publish_model(
            [("weights", name.encode())], card, Run.from_name(store, name).model_directory
        )
        record = {"day": len(list_runs(store)), "validation_set": results[0].fingerprint}
        promote_if_better(store, record_run(store, name, *results, finished=False, **record))
        return record_run(store, name, **record)

    return create_run


def test_trial_on_its_own_validation_set_does_not_replace_best(store, finish_run, capfd):
    good = finish_run("good", large=0.9, tiny=0.75)
    finish_run("lucky", tiny=1.0, large=0.5)
    assert find_model(store, "best") == good.model_directory
    [comparison] = run_command(capfd, "runs", f"--store={store}")["comparisons"]
    assert (comparison["challenger"], comparison["incumbent"]) == ("lucky", "good")
    assert comparison["samples"] == 136 and comparison["datasets"] == ["large", "tiny"]
    assert not comparison["promoted"]


def test_challenger_needs_a_higher_score(store, finish_run):
    first = finish_run("first", large=0.8)
    finish_run("equal", large=0.8)
    assert find_model(store, "best") == first.model_directory
    better = finish_run("better", large=0.81)
    assert find_model(store, "best") == better.model_directory
    assert "better beat first" in read_best_record(store).comparisons[-1].describe()


def test_scores_alone_do_not_change_a_stored_best(store, finish_run):
    first = finish_run("first", large=0.5)
    upgraded = create_evaluation_result(1.0).model_copy(
        update={"recognisers": {"latin": "another"}}
    )
    record_run(store, "upgraded", upgraded, day=1)
    assert find_model(store, "best") == first.model_directory


def test_run_without_accuracy_has_no_score_and_is_never_best(store, finish_run):
    copier = finish_run("copier", large=None)
    assert copier.read_validation_result().score is None
    with pytest.raises(InputError, match=r"no recogniser.*--model copier"):
        find_model(store, "best")
    measured = finish_run("measured", large=0.1)
    finish_run("another-copier", large=None)
    assert find_model(store, "best") == measured.model_directory


@pytest.mark.parametrize("damage", ["model", "weights", "empty", "fork", "replaced"])
def test_unusable_best_is_reported_and_falls_back_to_previous(store, finish_run, capfd, damage):
    earlier, best = finish_run("earlier", large=0.5), finish_run(f"{damage}-run", large=0.9)
    record_file = Path(best.directory.path, "run.json")
    if damage == "model":
        shutil.rmtree(best.model_directory.path)
    elif damage == "weights":
        (best.model_directory / "weights").delete()
    elif damage == "replaced":
        publish_model(
            [("weights", b"other")],
            ModelCard.from_recipe(load_recipe(), "pretrain"),
            best.model_directory,
        )
    else:
        forked_record = record_file.read_text().replace("{", '{"fork_key": 1,', 1)
        record_file.write_text(forked_record if damage == "fork" else "")
    assert find_model(store, "best") == earlier.model_directory
    assert f"Skipping run {best.name}" in capfd.readouterr().err
    listing = run_command(capfd, "runs", f"--store={store}")
    assert listing["best"] == "earlier"
    assert list(listing["unreadable"]) == [best.name] * (damage in ("empty", "fork"))


def test_corrupt_best_record_and_scores_do_not_fail_listing(store, finish_run, capfd):
    poor, good = finish_run("poor", large=0.5), finish_run("good", large=0.9)
    (store / "best.json").write_bytes(b"")
    (poor.directory / "scores").list_children()[0].write_bytes(b"{")
    assert run_command(capfd, "runs", f"--store={store}")["best"] == good.name


@pytest.mark.parametrize(("latest_accuracy", "expected"), [(0.6, "latest"), (0.0, "first")])
def test_best_without_record_uses_latest_validation_set_unless_its_score_is_low(
    store, latest_accuracy, expected
):
    record_run(store, "first", create_evaluation_result(0.9))
    latest_scores = create_evaluation_result(latest_accuracy, fingerprint="b")
    record_run(store, "latest", latest_scores, day=1, validation_set="b")
    record_run(store, "running", day=2, finished=False)
    assert find_model(store, "best") == Run.from_name(store, expected).model_directory


@pytest.mark.parametrize("measured_again", ["good", "worse"])
def test_new_scores_do_not_change_best_in_a_store_without_a_record(store, measured_again):
    good = record_run(store, "good", create_evaluation_result(0.9))
    record_run(store, "worse", create_evaluation_result(0.5), day=1)
    run = Run.from_name(store, measured_again)
    scores = run.read_validation_result().model_copy(update={"recognisers": {"latin": "upgraded"}})
    save_run_evaluation(run, Evaluation(scores=scores, examples=[]))
    assert find_model(store, "best") == good.model_directory


def test_corrupt_incumbent_that_cannot_be_scored_is_dropped(store, finish_run, monkeypatch):
    earlier, corrupt = finish_run("earlier", large=0.5), finish_run("corrupt", large=0.9)
    (corrupt.model_directory / "weights").write_bytes(b"")
    (corrupt.directory / "scores").delete()
    # The fixture's models hold no real weights, so load them without a cluster.
    monkeypatch.setattr(
        "stedit.distributed.evaluator.score_split",
        lambda model, *_: list(read_files(model.directory)),
    )
    finish_run("challenger", large=0.4)
    assert find_model(store, "best") == earlier.model_directory
    assert read_best_record(store).comparisons[-1].incumbent == "earlier"


def test_scores_of_a_newer_format_do_not_fail_listing(store, finish_run, capfd):
    poor, good = finish_run("poor", large=0.5), finish_run("good", large=0.9)
    (poor.directory / "scores").list_children()[0].write_bytes(b'{"format_version": 99}')
    assert run_command(capfd, "runs", f"--store={store}")["best"] == good.name
