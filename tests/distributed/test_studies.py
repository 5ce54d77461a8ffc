"""Studies and sweeps on one embedded cluster, with runs of a few steps."""

import json
from pathlib import Path

import pytest
import ray
from ray.util import placement_group_table

from stedit.cli import main
from stedit.config.loader import load_recipe
from stedit.distributed.cluster import connect_cluster
from stedit.distributed.study_runner import run_study
from stedit.models.model_lookup import find_model
from stedit.ocr.recognizers import Recognizers
from stedit.runs.registry import Run, list_runs
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import open_store
from stedit.studies.ablation import CELLS
from stedit.studies.graph import StudyRun
from stedit.studies.search_space import SweepState
from tests.support import get_small_diffste_overrides, run_command, write_dataset

pytestmark = [pytest.mark.ray, pytest.mark.slow]
TINY = [
    "data.singles=64",
    "data.pairs=32",
    "data.validation=8",
    "data.test=4",
    "wandb.mode=disabled",
]
TWO_STEPS = ["pretrain.steps=2", "cooldown.steps=2", "train.batch_size=2", "sampler.steps=1"]
TWO_STEPS += ["data.singles=4", "data.pairs=4", "data.validation=1", "wandb.mode=disabled"]


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with connect_cluster(many_runs=True):
        yield


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return open_store(tmp_path_factory.mktemp("store"))


@pytest.fixture
def empty_store(tmp_path):
    return open_store(tmp_path / "store")


@pytest.fixture
def command(store, capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*arguments, f"--store={store}", "--json"])
        assert exit_info.value.code == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run_command


@pytest.fixture
def sweep(command, tmp_path):
    def run_sweep(text, *arguments):
        (file := tmp_path / "sweep.yaml").write_text(text)
        return command("sweep", str(file), *arguments)

    return run_sweep


def test_failed_run_blocks_only_its_children_and_finished_runs_are_reused(store):
    recipe = load_recipe("nano", [*TINY, "train.steps=4"])
    good, bad = (
        StudyRun("good", recipe),
        StudyRun("bad", load_recipe(recipe, ["train.learning_rate=1e30"])),
    )
    study_runs = [bad, good, StudyRun("orphan", recipe, bad), StudyRun("child", recipe, good)]
    failed, parent, orphan, child = map(
        run_study(store, "mine", study_runs, EvaluationConfig(), None).get, study_runs
    )
    assert "diverged" in failed.error and orphan.error == "its parent run 'bad' failed"
    assert child.trained and child.evaluation.scores.samples == 4
    assert (
        child.run.read_record().parent_name == parent.run.name
        and not child.run.read_record().competes
    )

    repeated = run_study(store, "another", study_runs[1::2], EvaluationConfig(), None)
    assert [(outcome.run, outcome.trained) for outcome in repeated.values()] == [
        (parent.run, False),
        (child.run, False),
    ]


def test_sweep_stops_weak_trial_resumes_and_promotes_best_trial(store, sweep):
    # Without the glyph prompt a model writes nothing, so that trial must stop at its first rung.
    text = """
    phase: pretrain
    overrides: {pretrain.steps: 300}
    trials: 1
    rungs: 2
    space: {pretrain.prompts.glyph: {choice: [true, false]}}
    """
    first = sweep(text, *TINY, "--name=glyph")
    file = SweepState.get_path(store / "studies/glyph")
    state = file.read_record(SweepState)
    interrupted_trial = state.trials[0].model_construct(values={"pretrain.prompts.glyph": False})
    file.write_record(state.model_copy(update={"trials": [*state.trials, interrupted_trial]}))
    finish_time = Run.from_name(store, first["best"]["run"]).read_record().finished

    result = sweep(text, *TINY, "--name=glyph", "--parallel=1")
    assert [(t["status"], len(t["rungs"])) for t in result["trials"]] == [
        ("finished", 2),
        ("stopped", 1),
    ]
    best_run, stopped_run = (Run.from_name(store, trial["run"]) for trial in result["trials"])
    assert (
        best_run.read_record().finished == finish_time
        and stopped_run.read_step_logs()[-1].step == 150
    )
    assert find_model(store, "best") == best_run.model_directory
    assert load_recipe(result["best"]["recipe"]).pretrain.steps == 300
    assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}
    assert ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]

    run_count = len(list_runs(store))
    sampling_result = sweep(
        "{phase: sampling, trials: 2, space: {sampler.steps: {integer: [3, 40]}}}"
    )
    card = json.loads(Path(sampling_result["best"]["model"], "stedit.json").read_text())
    assert card["sampler"]["steps"] == sampling_result["best"]["values"]["sampler.steps"]
    assert (
        card["files"]
        == json.loads(Path(best_run.model_directory.path, "stedit.json").read_text())["files"]
    )
    is_baseline_best = sampling_result["best"]["values"] == sampling_result["trials"][0]["values"]
    assert ("score" in sampling_result["best"]["differences"]) != is_baseline_best
    assert len(list_runs(store)) == run_count + 1 and list_runs(store)[-1].read_record().competes


def test_example_plugin_is_a_sweep_dimension(empty_store, capfd):
    sweep_file = Path(__file__).parents[2] / "examples/edge_loss_sweep.yaml"
    result = run_command(capfd, "sweep", sweep_file, f"--store={empty_store}", *TWO_STEPS)
    runs = [Run.from_name(empty_store, trial["run"]) for trial in result["trials"]]
    terms = [list(run.read_step_logs()[-1].loss_terms) for run in runs]
    assert terms == [["denoising"], ["denoising", "compute_edge_loss"]]


def test_short_trial_does_not_replace_best_and_is_reused_with_other_settings(store, command):
    command("pretrain", *TINY, "pretrain.steps=300")  # The sweep above has trained it.
    best = find_model(store, "best")
    trial = ["pretrain", *TINY, "train.steps=5", "data.validation=2"]
    first = command(*trial)
    assert find_model(store, "best") == best
    comparison = command("runs")["comparisons"][-1]
    assert comparison["challenger"] == first["run"] and comparison["samples"] == 8 + 2
    assert comparison["challenger_score"] < comparison["incumbent_score"]

    second = command(*trial, "sampler.steps=4", "data.test=3")
    assert (second["run"], second["resumed_from"]) == (first["run"], 5)
    assert second["validation"]["sampling"]["sampler.steps"] == 4
    assert len(Run.from_name(store, first["run"]).list_evaluations()) == 3
    # Datasets that differ in other splits share one file of training scenes.
    shards = list(Path(store.path).glob("datasets/synthetic-*/singles/*.parquet"))
    assert len(shards) == 3 and len({shard.stat().st_ino for shard in shards}) == 1


def test_sweep_without_recognizer_is_rejected_before_training(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Recognizers, "get_recognizer", lambda self, script: None)
    space = tmp_path / "sweep.yaml"
    space.write_text("{phase: pretrain, trials: 1, space: {seed: {choice: [5]}}}")
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", str(space), *TINY, f"--store={store}"])
    assert "no recogniser reads the latin text" in capsys.readouterr().err


def test_diffste_trains_on_two_workers_and_writes_rating_page(store, command, inpainting, tmp_path):
    overrides = [*get_small_diffste_overrides(inpainting), "train.workers=2", "sampler.steps=2"]
    overrides += [override for override in TINY if not override.startswith("data.test")]
    overrides += [
        f"--dataset={write_dataset(store, singles=16, pairs=0, validation=2, test=3).name}"
    ]
    overrides += ["train.steps=null", "pretrain.epochs=0.2"]
    run = command("pretrain", "--recipe=diffste", "--name=diffste", *overrides)
    assert run["steps"] == 0.2 * (64 + 16) / 4 and run["validation"]["samples"] == 2
    command("rate", "diffste", "diffste", "--samples=2", f"--out={tmp_path}/page.html")
    assert (tmp_path / "page.html").read_text().count("<section") == 4 * 2


def test_ablation_variants_are_scored_under_replace_and_restyle(command):
    arguments = [*TINY, "model.widths=[16]", "train.steps=2", "--vary=model.characters=false"]
    result = command("ablation", "--recipe=diffste-nano", *arguments)
    assert [row["variant"] for row in result["variants"]] == [
        "whole recipe",
        "model.characters=false",
    ]
    for row in result["variants"]:
        assert "color_match" in row["restyle"] and "color_match" not in row["replace"]
    assert result["trained"] == 2
    assert result["variants"][1]["differences"]["restyle"]["color_match"]["interval"]


def test_languages_trains_a_chain_and_a_joint_run(empty_store, capfd):
    arguments = ["languages", "--order=en,zh", "--samples=2", f"--store={empty_store}", *TWO_STEPS]
    result = run_command(capfd, *arguments)
    assert (result["order"], result["trained"], result["failed"]) == (["en", "zh"], 3, {})
    for row in (*result["accuracy"], result["joint"], result["unseen_characters"]):
        assert len(row) == 2 and None not in row
    assert min(result["ceiling"]) > 0 and result["intervals"]["forgetting"]["en"]
    assert "Forgetting and transfer" in Path(result["report"]).read_text()

    runs = {run.read_record().member.title: run for run in list_runs(empty_store)}
    assert runs["2: zh"].read_record().parent_name == runs["1: en"].name
    assert (
        runs["joint"].read_record().parent is None
        and runs["joint"].read_step_logs()[-1].step == 2 + 2
    )
    assert run_command(capfd, *arguments) == result | {"trained": 0}


def test_default_ablation_trains_and_scores_every_cell(empty_store, capfd):
    arguments = ["ablation", f"--store={empty_store}", *TWO_STEPS, "data.test=2"]
    result = run_command(capfd, *arguments)
    assert (result["trained"], result["failed"]) == (14, {})
    assert all(finding["difference"]["interval"] for finding in result["findings"])
    report = Path(result["report"]).read_text()
    records = {}
    for cell, row in zip(CELLS, result["cells"], strict=True):
        assert cell._asdict().items() <= row.items() and row["accuracy"] is not None
        assert cell.title in report
        [run_name] = row["runs"]
        records[run_name] = record = Run.from_name(empty_store, run_name).read_record()
        phase_config = record.recipe.get_phase_config(record.phase)
        assert (phase_config.prompts.glyph, phase_config.prompts.style) == (cell.glyph, cell.style)
        assert phase_config.objective.kind == cell.objective
        assert phase_config.paired == (cell.cooldown == "paired")
        if cell.cooldown != "none":
            parent_prompts = records[record.parent_name].recipe.pretrain.prompts
            assert parent_prompts.style == (cell.style and not cell.final)
    assert len(records) == 14
    assert run_command(capfd, *arguments) == result | {"trained": 0}
