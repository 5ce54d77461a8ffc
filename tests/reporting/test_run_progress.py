"""Tests of how `stedit runs` and the report show a run's progress, lineage and own scores."""

import base64
import re
from datetime import UTC, datetime, timedelta

import pytest

from stedit import list_runs
from stedit.cli import main
from stedit.imaging.loading import encode_png
from stedit.reporting.run_report import write_report
from stedit.reporting.run_status import format_duration
from stedit.runs.history import History, Progress, StepLog, ValidationExamples, ValidationLog
from stedit.runs.registry import BranchPoint, RunStep
from stedit.runs.results import Evaluation, ExampleEdit, MetricValues
from stedit.storage.lease import acquire_lease
from tests.support import create_evaluation_result, record_run, render_sign, run_command

PNG = encode_png(render_sign()[0])


def create_example(text):
    return ExampleEdit(before=PNG, after=PNG, truth=None, wanted=text, read=None)


def create_history(last_step):
    steps = range(10, last_step + 1, 10)
    logs = [
        StepLog(
            step=step,
            loss=1,
            learning_rate=1,
            samples_per_second=1,
            data_wait=0,
            gradient_norm=2,
            peak_memory_gib=3,
            loss_terms={"denoising": 0.7, "edge_loss": 0.3},
        )
        for step in steps
    ]
    scores = create_evaluation_result(0.625).model_dump(include=set(MetricValues.model_fields))
    validations = [
        ValidationLog(step=step, loss=0.5, loss_by_timestep={}, scores=scores, seconds=1)
        for step in steps
    ]
    validations[0] = validations[0].model_copy(update={"scores": None})
    return History(logs=logs, validations=validations)


def render_report(store, result_store):
    write_report(store, result_store)
    return result_store.report.read_bytes().decode()


def update_record(run, **changes):
    run.save_record(run.read_record().model_copy(update=changes))


@pytest.fixture
def unfinished_run(store):
    run = record_run(store, "mine", finished=False, study="grid")
    run.save_history(create_history(40))
    updated = datetime.now(UTC) - timedelta(minutes=10)
    run.save_progress(Progress(step=45, seconds_left=2 * 3600, updated=updated))
    examples = ValidationExamples(step=40, examples=[create_example("<latest>")])
    run.save_validation_examples(examples)
    return run


def test_listing_tells_running_from_stopped(store, unfinished_run, capfd):
    with acquire_lease(unfinished_run.directory, "run"):
        [listed] = run_command(capfd, "runs", f"--store={store}")["runs"]
        with pytest.raises(SystemExit, match="0"):
            main(["runs", f"--store={store}"])
    assert (listed["state"], listed["step"]) == ("running", 45)
    assert listed["seconds_left"] == pytest.approx(6600, abs=60)
    assert listed["latest_validation"]["scores"]["accuracy"] == 0.625
    # A study's run is listed without --studies while it is running.
    pattern = r"45/\d+ +step 40\*, loss 0.5 +0.625 .* running, 1 h (49|50) min left"
    assert re.search(pattern, capfd.readouterr().out)

    [stopped] = list_runs(store=store).runs
    assert (stopped.state, stopped.step, stopped.seconds_left) == ("stopped", 45, None)


def test_report_shows_a_run_in_progress(store, unfinished_run):
    with acquire_lease(unfinished_run.directory, "run"):
        page = render_report(store, unfinished_run)
    assert re.search(r"In progress: step 45 of \d+, about 1 h (49|50) min left", page)
    for text in ("&lt;latest&gt;", "0.625", "single-pass edits of a subset"):
        assert text in page
    svg = "".join(
        base64.b64decode(data).decode() for data in re.findall(r'xml;base64,(.*?)"', page)
    )
    for title in ("Gradient norm", "Peak memory", "edge_loss", "Validation loss", "Score (higher"):
        assert title in svg
    assert "Stopped: step 45" in render_report(store, unfinished_run)


def test_report_of_a_run_without_logs_has_no_curves(store):
    page = render_report(store, record_run(store, "new", finished=False))
    assert "step 0 of" in page and "<img" not in page


def test_report_opens_with_own_test_scores_and_shows_worst_cases(store):
    parent_scores = create_evaluation_result(0.111, split="test", fingerprint="0")
    record_run(store, "parent", parent_scores, create_evaluation_result(0.222))
    run = record_run(store, "child", create_evaluation_result(0.333))
    update_record(run, parent="runs/parent/model")
    scores = create_evaluation_result(0.444, split="test", fingerprint="z")
    worst_examples = [create_example("WORST")]
    run.save_evaluation(Evaluation(scores=scores, examples=[], worst_examples=worst_examples))
    page = render_report(store, run)
    texts = ("<td>0.444", "<td>0.333", "<td>0.222", "Worst cases", "WORST", "<td>0.111")
    positions = [page.index(text) for text in texts]
    assert positions == sorted(positions)
    assert "accuracy ↑" in page and "ink error ↓" in page and "Stopped" not in page


def test_curves_continue_from_a_parent_step_and_mark_a_branch(store, monkeypatch):
    parent, child, branch = (
        record_run(store, name, day=day) for day, name in enumerate(("parent", "child", "branch"))
    )
    for run in (parent, child, branch):
        run.save_history(create_history(50))
    update_record(child, parent="runs/parent/steps/30/model")
    update_record(branch, branched_from=BranchPoint(run="child", step=20))
    figures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: figures.append(self)
    )

    def get_steps(result_store):
        write_report(store, result_store)
        return {line.get_label(): list(line.get_xdata()) for line in figures[-1].axes[0].lines}

    assert get_steps(branch) == {
        "parent@30": [10, 20, 30],
        "branch": [40, 50, 60, 70, 80],
        "branch branches from child@20": [50, 50],
    }
    assert get_steps(RunStep.from_run(child, 20)) == {
        "parent@30": [10, 20, 30],
        "child@20": [40, 50],
    }


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0, "0 s"), (59.9, "1 min"), (3599, "1 h 0 min"), (417540, "115 h 59 min")],
)
def test_duration_format(seconds, expected):
    assert format_duration(seconds) == expected
