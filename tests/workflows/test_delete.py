from itertools import count
from pathlib import Path

import pytest

import stedit
from stedit import InputError
from stedit.config.loader import load_recipe
from stedit.runs.best import BestRecord, list_best_runs, read_best_record, write_best_record
from stedit.runs.checkpoints import list_complete_checkpoints
from stedit.runs.registry import BranchPoint
from stedit.serving.model_selection import list_pinned_models, pin_model
from stedit.storage.lease import acquire_lease
from stedit.storage.path import StoragePath, open_store
from stedit.studies.search_space import SweepState, Trial
from tests.stores import (
    add_checkpoint,
    add_dataset,
    add_model,
    add_run,
    get_parent_fields,
    read_tree,
)
from tests.support import create_evaluation_result, run_command


def assert_refused(store, reason, *runs, **options):
    def read_files():
        return {name: data for name, data in read_tree(store).items() if "lease/" not in name}

    files = read_files()
    for dry_run in (True, False):
        with pytest.raises(InputError, match=reason):
            stedit.delete_items(runs, dry_run=dry_run, store=store, **options)
    assert read_files() == files


def add_sweep(store, name, **scores):
    trials = [
        Trial(values={}, status="finished", run=run, scores=[create_evaluation_result(score)])
        for run, score in scores.items()
    ]
    directory = store / "studies" / name
    SweepState.get_path(directory).write_record(SweepState(settings={}, trials=trials))
    return directory


@pytest.mark.parametrize("location", ["directory", "s3"])
def test_command_reports_the_bytes_that_it_deletes(location, request, tmp_path, capfd):
    store = open_store(request.getfixturevalue("s3_bucket") if location == "s3" else tmp_path)
    add_run(store, "old-kept")
    kept_files = read_tree(store)
    add_checkpoint(add_run(store, "old"), 5)
    dataset = add_dataset(store, "photos", singles=3)
    (dataset.scratch_directory / "cache").write_bytes(b"123")
    files = read_tree(store)
    arguments = "delete", "old", "--dataset", "photos", f"--store={store}"

    preview = run_command(capfd, *arguments, "--dry-run")
    assert read_tree(store) == files
    result = run_command(capfd, *arguments)
    assert result == preview | {"dry_run": False}
    assert result["freed_bytes"] == sum(len(files[name]) for name in files.keys() - kept_files)
    assert {name for name in read_tree(store) if not name.startswith(".best")} == set(kept_files)
    assert_refused(store, "run 'old' is not in", "old")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("typo", "run 'typo' is not in"),
        ("photos", "stedit delete --dataset photos"),
        ("..", "not the name of a run"),
        ("", "not the name of a run"),
        ("old/model", "not the name of a run"),
        ("best", "not the name of a run"),
        ("old@5", "stedit prune"),
    ],
)
def test_one_invalid_name_deletes_nothing(store, name, reason):
    add_run(store, "old")
    add_dataset(store, "photos", singles=1)
    assert_refused(store, reason, "old", name)


@pytest.mark.parametrize("relation", ["parent", "format 1 parent", "step", "branch", "sampled"])
def test_source_is_needed_until_its_child_finishes(store, relation):
    source = add_run(store, "source")
    add_run(store, "unrelated")
    parent_fields = get_parent_fields(source)
    fields = {
        "parent": parent_fields,
        "format 1 parent": parent_fields | {"parent": "/moved/store/runs/source/model"},
        "step": {"parent": "runs/source/steps/5/model"},
        "branch": {"branched_from": BranchPoint(run="source", step=5)},
        "sampled": {"sampled_from": "runs/source/model"},
    }[relation]
    add_run(store, "child", day=1, finished=False, **fields)
    assert_refused(store, "unfinished run child needs source", "unrelated", "source")
    both = stedit.delete_items(["source", "child"], dry_run=True, store=store)
    assert [item.name for item in both.deleted] == ["child", "source"]

    add_run(store, "child", day=1, **fields)
    stedit.delete_items("source", store=store)
    assert not source.directory.exists()


def test_run_with_the_name_of_another_stores_parent_is_not_needed(store):
    run = add_run(store, "source")
    add_run(store, "child", finished=False, parent="/other/runs/source/model", parent_digest="x")
    stedit.delete_items("source", store=store)
    assert not run.exists()


def test_best_needs_its_run_validation_set_and_sampling_source(store):
    dataset = add_dataset(store, "small", singles=1, validation=1)
    add_dataset(store, "other", validation=1)
    fingerprint = dataset.compute_fingerprint("validation")
    add_run(store, "source")
    scores = create_evaluation_result(fingerprint=fingerprint)
    add_run(store, "top", scores, validation_set=fingerprint, sampled_from="runs/source/model")
    assert_refused(store, "run top: it is the store's best model", "top")
    assert_refused(store, r"best \(top\) was sampled from it", "source")
    assert_refused(store, r"compared with best \(top\)", datasets="small")
    stedit.delete_items(datasets="other", store=store)


def test_deleted_fallback_leaves_the_best_record_and_the_deployment(store):
    older, top = add_run(store, "older"), add_run(store, "top")
    write_best_record(store, BestRecord(models=()).with_best(older).with_best(top))
    add_model(older.get_step_directory(5) / "model")
    pin_model(store, "older@5")
    assert_refused(store, "older@5 is deployed", "older")
    pin_model(store, "top")
    stedit.delete_items("older", store=store)
    assert [model.run for model in read_best_record(store).models] == ["top"]
    assert list_pinned_models(store) == ["top"]


def test_deletion_does_not_change_a_best_that_only_stored_scores_decide(store):
    add_run(store, "top", create_evaluation_result(0.8))
    other_scores = create_evaluation_result(0.9, fingerprint="b")
    add_run(store, "other", other_scores, day=1, validation_set="b")
    add_run(store, "latest", create_evaluation_result(0.7), day=2)
    assert list_best_runs(store)[0].name == "top"
    stedit.delete_items("latest", store=store)
    assert list_best_runs(store)[0].name == "top"


def test_unfinished_run_needs_every_dataset_that_it_reads(store):
    add_dataset(store, "photos", singles=1, pairs=1)
    add_dataset(store, "pairs-1", {"pairs_of": "photos"}, pairs=1)
    validation = add_dataset(store, "synthetic-1", {"generator": 3}, validation=1)
    add_dataset(store, "synthetic-2", {"generator": 3, "seed": 0}, pairs=16384)
    add_dataset(store, "synthetic-3", {"generator": 3, "seed": 1}, pairs=16384)
    fields = {
        "phase": "cooldown",
        "dataset": "photos",
        "validation_set": validation.compute_fingerprint("validation"),
        "recipe": load_recipe("nano", ["data.mixed=true"]),
    }
    add_run(store, "stopped", finished=False, **fields)
    needed = ["photos", "pairs-1", "synthetic-1", "synthetic-2"]
    for name in needed:
        assert_refused(store, "unfinished run stopped needs it", datasets=name)
    stedit.delete_items(datasets="synthetic-3", store=store)
    add_run(store, "stopped", **fields)
    stedit.delete_items(datasets=needed, store=store)


def test_subset_needs_the_dataset_with_its_shards(store):
    add_dataset(store, "all", singles=1)
    add_dataset(store, "all-en", shards_in="all", singles=1)
    assert_refused(store, "stores the shards of dataset all-en", datasets="all")
    result = stedit.delete_items(datasets=["all", "all-en"], store=store)
    assert [item.name for item in result.deleted] == ["all-en", "all"]


def test_held_lease_protects_what_its_holder_writes(store):
    run = add_run(store, "active", finished=False, study="grid")
    add_run(store, "sibling", study="grid")
    dataset = add_dataset(store, "photos", singles=1)
    (store / "datasets/synthetic-1/singles/00000.parquet").write_bytes(b"")
    with acquire_lease(dataset.scratch_directory, "dataset"):
        assert_refused(store, "holds its lease", datasets="photos")
    with acquire_lease(run.directory, "run"):
        assert_refused(store, "holds its lease", "active")
        assert_refused(store, "the study grid is running", "sibling")
        assert_refused(store, "may be writing it", datasets="synthetic-1")
    stedit.delete_items(datasets=["photos", "synthetic-1"], studies="grid", store=store)
    assert not (store / "runs").list_children() and not (store / "datasets").list_children()


def test_study_is_deleted_with_its_runs_except_the_eligible_one(store):
    directory = add_sweep(store, "search", first=0.1, second=0.2, winner=0.9)
    for name in ("first", "second", "winner"):
        add_run(store, name, study="search", competes=name == "winner")
    assert_refused(store, "best trial of the study search", "winner")
    with acquire_lease(directory, "sweep"):
        assert_refused(store, "the study search is running", "first")
    stedit.delete_items("first", store=store)
    result = stedit.delete_items(studies="search", store=store)
    assert [item.name for item in result.deleted] == ["search", "second"]
    assert [run.name for run in stedit.list_runs(store=store).runs] == ["winner"]


def test_unreadable_run_and_dataset_can_be_deleted(store):
    (store / "runs/broken/run.json").write_bytes(b"{")
    (store / "datasets/broken/manifest.json").write_bytes(b"{")
    stedit.delete_items("broken", datasets="broken", store=store)
    assert not (store / "runs/broken").exists() and not (store / "datasets/broken").exists()


def test_targets_of_symbolic_links_are_not_deleted(store, tmp_path):
    shared = open_store(tmp_path / "shared")
    shared_dataset, shared_run = add_dataset(shared, "photos", singles=1), add_run(shared, "run")
    files = read_tree(shared)
    run = add_run(store, "run", finished=False)
    Path(store.path, "datasets").mkdir()
    Path(store.path, "datasets/photos").symlink_to(shared_dataset.directory.path)
    Path(run.model_directory.path).symlink_to(shared_run.model_directory.path)
    stedit.delete_items("run", datasets="photos", store=store)
    assert not (store / "runs").list_children() and not (store / "datasets").list_children()
    assert read_tree(shared) == files


def test_interruption_at_any_file_leaves_nothing_complete_and_can_be_repeated(tmp_path):
    delete = StoragePath.delete
    for interruption_index in count():
        store = open_store(tmp_path / str(interruption_index))
        run = add_run(store, "old")
        add_checkpoint(run, 5)
        step_model = run.get_step_directory(5) / "model"
        add_model(step_model)
        dataset = add_dataset(store, "photos", singles=1)
        call_counter = count()

        def delete_file_by_file(path, call_counter=call_counter, limit=interruption_index):
            if path.exists() and not path.is_file():
                # The worst order: the data before the files that list it.
                for child in sorted(path.list_children(), key=lambda file: ".json" in file.name):
                    delete_file_by_file(child)
            if path.parent.name != "lease" and next(call_counter) == limit:
                raise KeyboardInterrupt
            delete(path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(StoragePath, "delete", delete_file_by_file)
            try:
                stedit.delete_items("old", datasets="photos", store=store)
                break
            except KeyboardInterrupt:
                pass
        for model in (run.model_directory, step_model):
            assert (model / "weights").exists() or not (model / "stedit.json").exists()
        for checkpoint in list_complete_checkpoints(run.checkpoint_directory):
            assert (checkpoint.directory / "state.pt").exists()
        assert run.exists() or not run.checkpoint_directory.exists()
        assert (dataset.directory / "singles/00000.parquet").exists() or not dataset.exists()
        stedit.delete_items("old", datasets="photos", store=store)
        assert not run.directory.exists()
        assert not dataset.directory.exists()
    assert interruption_index > 20
