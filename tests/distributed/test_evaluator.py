"""End-to-end tests of `evaluate`, on one embedded cluster."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from stedit import InputError, evaluate_images, evaluate_model, export_tasks
from stedit.config.loader import load_recipe
from stedit.distributed import evaluator, promotion
from stedit.distributed.cluster import connect_cluster
from stedit.evaluation.predictors import Baseline
from stedit.runs.registry import RunStep
from stedit.runs.results import EvaluationConfig, ResultStore
from tests.support import create_finished_run, run_command, write_dataset

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with connect_cluster():
        yield


@pytest.fixture
def run(store, models):
    return create_finished_run(store, "run", models["cooldown"], 0.9)


@pytest.fixture
def options(store):
    write_dataset(store, validation=4, test=34)
    overrides = {"wandb.mode": "disabled"}
    return {"store": store, "dataset": "small", "references": False, "overrides": overrides}


def read_predictions(file):
    return pq.read_table(str(file)).to_pydict()


def test_limited_evaluation_saves_images_that_score_the_same(store, run, options, tmp_path, capfd):
    result = run_command(
        capfd,
        *("evaluate", f"--store={store}", "--model=run", "--dataset=small", "--limit=4"),
        *(f"--save-images={tmp_path}/images", "wandb.mode=disabled"),
    )
    predictions = read_predictions(result["predictions"])
    assert result["limit"] == result["images"] == result["references"]["copy"]["images"] == 4
    assert sum(predictions["ned"]) / 4 == pytest.approx(result["ned"])
    assert run.read_scores(EvaluationConfig().compute_key(result["fingerprint"])) is None
    assert not (run.directory / "partial").list_children()

    rescored = evaluate_images(tmp_path / "images", limit=4, **options)
    assert read_predictions(rescored.predictions) == predictions
    assert len(run.read_evaluation(rescored.scores.key).worst_examples) == 4
    assert export_tasks(tmp_path / "tasks", limit=4, **options) == 4
    tasks = map(json.loads, (tmp_path / "tasks/edits.jsonl").read_text().splitlines())
    assert [task["name"] for task in tasks] == predictions["image"]
    with pytest.raises(InputError, match="contains none of the 34 images"):
        evaluate_images(tmp_path / "tasks", **options)

    # The baseline is scored again, now without another predictor's OCR of the ground truth.
    overlay = ResultStore.from_predictor_name(store, "overlay")
    overlay_file = overlay.get_predictions_file(rescored.scores)
    expected = read_predictions(overlay_file)
    overlay_file.delete()
    evaluator.evaluate_baselines(
        store, load_recipe("nano", ["data.dataset=small"]), rescored.scores
    )
    assert read_predictions(overlay_file) == expected


def test_variants_are_stored_apart_and_only_the_default_decides_best(run, options, monkeypatch):
    promotions = []
    monkeypatch.setattr(promotion, "promote_if_better", lambda store, run: promotions.append(run))
    step = RunStep.from_run(run, 100)
    shutil.copytree(run.model_directory.path, step.model_directory.path)
    options |= {"split": "validation"}
    few_steps = options["overrides"] | {"sampler.steps": 1}
    reports = [
        evaluate_model("run@100", **options),
        evaluate_model("run", **options, seed=3),
        evaluate_model("run", **options | {"overrides": few_steps}),
        evaluate_model("run", **options, limit=2),
    ]
    assert run.read_scores(reports[0].scores.key) is None
    assert step.read_scores(reports[0].scores.key) == reports[0].scores
    assert not promotions
    labels = [report.label for report in reports]
    assert labels == ["run@100", "run (seed=3)", "run (sampler.steps=1)", "run"]
    assert len({report.scores.psnr for report in reports}) == 4
    assert len({report.predictions for report in reports}) == 4
    assert evaluate_model("run", **options, limit=9).scores == reports[0].scores
    evaluate_model("run", **options)
    assert promotions == [run]


def test_interrupted_evaluation_resumes_to_the_same_result(store, options, monkeypatch):
    @contextmanager
    def interrupt_after_first_part(label, total):
        def update_progress(completed, note):
            raise KeyboardInterrupt

        yield update_progress

    monkeypatch.setattr(evaluator, "_ROUND_PARTS_PER_WORKER", 1)
    monkeypatch.setattr(evaluator, "get_cpu_count", lambda: 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evaluator, "track_progress", interrupt_after_first_part)
        evaluate_model("copy", **options)
    [part_file] = Path(store.path).glob("systems/copy/*/*/*.json")
    # The changed name can reach the predictions only through the stored part.
    part = json.loads(part_file.read_text())
    part["images"][0][0] = "reused"
    part_file.write_text(json.dumps(part))

    resumed = evaluate_model("copy", **options)
    predictions = read_predictions(resumed.predictions)
    assert predictions["image"][0] == "reused" and predictions["image_index"] == list(range(34))
    assert not part_file.exists()
    assert evaluate_model("copy", **options).scores == resumed.scores


def test_concurrent_identical_evaluations_agree(store):
    dataset = write_dataset(store, test=4)
    result_store = ResultStore.from_predictor_name(store, "copy")
    arguments = result_store, Baseline("copy"), dataset, EvaluationConfig(), 0, 1
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(evaluator.evaluate_split, *arguments) for _ in range(2)]
    first, second = (future.result() for future in futures)
    assert first == second == result_store.read_evaluation(first.scores.key)
    assert len(read_predictions(result_store.get_predictions_file(first.scores))["image"]) == 4


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("run", {"limit": 0}, "limit"),
        ("run", {"seed": -1}, "seed"),
        ("run", {"overrides": {"sampler.steps": 0}}, "sampler.steps"),
        ("run", {"overrides": {"model.guidance": 3}}, "model.guidance"),
        ("run", {"overrides": {"train.steps": 3}}, "accepts only"),
        ("copy", {"overrides": {"sampler.steps": 2}}, "only to a model"),
    ],
)
def test_invalid_option_is_rejected(run, options, model, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate_model(model, **options | arguments)
