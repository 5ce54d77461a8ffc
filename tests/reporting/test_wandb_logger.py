import socket
from datetime import UTC, datetime
from pathlib import Path

import pytest
import wandb

from stedit.config.schema import WandbConfig
from stedit.distributed.system_metrics import SystemSampler
from stedit.errors import InputError
from stedit.imaging.loading import encode_png
from stedit.reporting.wandb_logger import choose_mode, track_run
from stedit.runs.history import Progress, StepLog, ValidationLog
from stedit.runs.registry import Run
from stedit.runs.results import Evaluation, ExampleEdit
from stedit.storage.path import open_store
from tests.support import (
    create_evaluation_result,
    get_curve,
    read_history_rows,
    read_wandb_records,
    record_run,
    render_sign,
)

AUTO = WandbConfig(mode="auto", project="tests")


def test_offline_run_logs_config_losses_scores_and_images(store):
    run, png = record_run(store, "mine"), encode_png(render_sign()[0])
    example = ExampleEdit(before=png, after=png, truth=png, wanted="Quiet", read="Quiet")
    with track_run(store, run, "pretrain", AUTO) as tracker:
        tracker.log_step(
            StepLog(step=5, loss=0.5, learning_rate=1, samples_per_second=9, data_wait=0)
        )
        tracker.log_evaluation(
            Evaluation(scores=create_evaluation_result(0.875), examples=[example])
        )
    wandb.teardown()

    [file] = Path(store.path).glob("wandb/offline-run-*/*.wandb")
    logged = {
        item.key or ".".join(item.nested_key): item.value_json
        for record in read_wandb_records(file)
        for item in (*record.history.item, *record.run.config.update)
    }
    assert (logged["train/loss"], logged["train/samples_per_second"]) == ("0.5", "9")
    assert logged["validation/replace/accuracy"] == "0.875" and "batch_size" in logged["train"]
    assert len(list(file.parent.glob("files/media/images/**/*.png"))) == 2


def test_offline_run_has_validation_curves_images_progress_and_system_metrics(store):
    run = record_run(store, "mine")
    before, after = (encode_png(render_sign(text)[0]) for text in ("Market", "Quiet"))
    example = ExampleEdit(before=before, after=after, truth=None, wanted="Quiet", read="Quiet")
    tracking = WandbConfig(mode="offline", project="tests", entity="team", tags="a,b")
    sampler = SystemSampler()
    with track_run(store, run, "pretrain", tracking) as tracker:
        for step, scores in ((10, create_evaluation_result(0.25)), (20, None)):
            loss = 10 / step
            rates = {"learning_rate": 1, "samples_per_second": 9, "data_wait": 0}
            terms = {"denoising": loss - 0.125, "edges": 0.125}
            tracker.log_step(
                StepLog(step=step, loss=loss, loss_terms=terms, gradient_norm=3, **rates)
            )
            losses = {"0.1": loss + 0.25, "0.9": loss - 0.25}
            validation = ValidationLog(
                step=step, loss=loss, loss_by_timestep=losses, scores=scores, seconds=1
            )
            tracker.log_validation(validation, [example] if scores else [])
            tracker.log_progress(
                Progress(step=step, seconds_left=30 - step, updated=datetime.now(UTC))
            )
        tracker.log_system_metrics("10.0.0.7", sampler.read_sample())
        tracker.log_evaluation(Evaluation(scores=create_evaluation_result(0.875), examples=[]))
    wandb.teardown()

    [file] = Path(store.path).glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(file))
    rows = read_history_rows(records)
    assert get_curve(rows, "train/loss_terms/denoising") == [(10, 0.875), (20, 0.375)]
    assert get_curve(rows, "train/gradient_norm") == [(10, 3), (20, 3)]
    assert get_curve(rows, "validation/loss") == [(10, 1), (20, 0.5)]
    assert get_curve(rows, "validation/loss_by_timestep/0.9") == [(10, 0.75), (20, 0.25)]
    assert get_curve(rows, "validation/accuracy") == [(10, 0.25)]
    assert get_curve(rows, "progress/seconds_left") == [(10, 20), (20, 10)]
    image_files = set()
    for side in ("before", "after"):
        assert get_curve(rows, f"validation/{side}.captions") == [(10, ["Quiet"])]
        [(_, [name])] = get_curve(rows, f"validation/{side}.filenames")
        image_files.add((file.parent / "files" / name).read_bytes())
    assert len(image_files) == 2

    axes = {r.metric.name or r.metric.glob_name: r.metric.step_metric for r in records}
    assert axes["validation/loss"] == axes["validation/accuracy"] == axes["train/*"] == "step"
    assert "validation/*" not in axes and rows[-1]["validation/replace/accuracy"] == 0.875
    assert 0 < rows[-2]["system/10-0-0-7/cpu_percent"] < 110
    assert 0 < rows[-2]["system/10-0-0-7/memory_percent"] < 100
    assert not any(record.HasField("stats") for record in records)  # W&B's own monitor is off.
    run_record = next(record.run for record in records if record.HasField("run"))
    assert (run_record.entity, list(run_record.tags)) == ("team", ["a", "b"])


def test_run_id_is_unchanged_after_moving_the_store(store, tmp_path):
    with track_run(store, record_run(store, "mine"), "pretrain", AUTO):
        pass
    moved_store = open_store(Path(store.path).rename(tmp_path / "moved"))
    for run in (Run.from_name(moved_store, "mine"), record_run(moved_store, "other")):
        with track_run(moved_store, run, "pretrain", AUTO):
            pass
    files = Path(moved_store.path).glob("wandb/offline-run-*/*.wandb")
    assert len({file.name for file in files}) == 2


def test_tag_that_wandb_rejects_is_an_input_error(store):
    tracking = WandbConfig(mode="offline", project="tests", tags=["x" * 65])
    with (
        pytest.raises(InputError, match=r"wandb\.tags"),
        track_run(store, record_run(store, "mine"), "pretrain", tracking),
    ):
        pass


def test_evaluations_with_other_data_or_sampler_are_stored_separately(store):
    run = record_run(store, "mine")
    default = create_evaluation_result(0.1).model_copy(
        update={"sampling": run.get_default_sampling()}
    )
    results = [
        default,
        default.model_copy(update={"accuracy": 0.2, "fingerprint": "b", "dataset": "other"}),
        default.model_copy(update={"accuracy": 0.3, "sampling": {"sampler.steps": 4}}),
    ]
    for result in results:
        run.save_evaluation(evaluation := Evaluation(scores=result, examples=[]))
        with track_run(store, run, "evaluate", AUTO, result) as tracker:
            tracker.log_evaluation(evaluation)
    wandb.teardown()
    assert len({file.name for file in Path(store.path).glob("wandb/offline-run-*/*.wandb")}) == 3
    assert sorted(entry.scores.accuracy for entry in run.list_evaluations()) == [0.1, 0.2, 0.3]
    assert run.read_validation_result().accuracy == 0.1


def test_unreachable_server_does_not_stop_run_and_resume_reuses_run_id(store, monkeypatch):
    run = record_run(store, "mine")
    monkeypatch.setattr("stedit.reporting.wandb_logger.TIMEOUT_SECONDS", 2)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        wandb.teardown()
        for step in (1, 2):
            with track_run(store, run, "pretrain", AUTO) as tracker:
                tracker.log_step(
                    StepLog(step=step, loss=1, learning_rate=1, samples_per_second=9, data_wait=0)
                )
        wandb.teardown()
    files = sorted(Path(store.path).glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert all(any(record.history.item for record in read_wandb_records(file)) for file in files)


@pytest.mark.parametrize(
    ("environment", "mode"),
    [
        ({}, "offline"),
        ({"WANDB_API_KEY": "0" * 40}, "online"),
        ({"WANDB_API_KEY": "key", "WANDB_MODE": "offline"}, "offline"),
        ({"WANDB_MODE": "disabled"}, "disabled"),
    ],
)
def test_mode_is_online_only_when_logged_in(monkeypatch, environment, mode):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    wandb.teardown()  # W&B reads the environment once.
    chosen_mode = choose_mode(AUTO)
    wandb.teardown()
    assert chosen_mode == mode
