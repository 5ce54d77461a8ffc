"""How far a run has trained, and whether it is still training."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from stedit.runs.history import ValidationLog
from stedit.runs.registry import Run, RunRecord
from stedit.storage.lease import is_lease_held

type RunState = Literal["running", "stopped", "finished"]


@dataclass(frozen=True)
class RunStatus:
    state: RunState
    """`stopped` means that the run is unfinished and that no process holds its lease."""
    step: int
    """The latest logged step."""
    seconds_left: float | None = None
    """The estimated training time from now. None unless the run is running and has logged."""
    latest_validation: ValidationLog | None = None
    """The latest validation during training. None for a finished run, which has full scores."""


def read_run_status(run: Run, record: RunRecord) -> RunStatus:
    """Return the status of `run`, whose record is `record`. A finished run needs no reads."""
    if record.finished:
        return RunStatus("finished", record.recipe.get_step_count(record.phase))
    history = run.read_history()
    progress = run.read_progress()
    steps = [run.get_checkpoint_step(), *(log.step for log in history.logs[-1:])]
    step = max(progress.step if progress else 0, *steps)
    latest_validation = history.validations[-1] if history.validations else None
    if not is_lease_held(run.directory):
        return RunStatus("stopped", step, None, latest_validation)
    seconds_left = None
    if progress and progress.seconds_left is not None:
        elapsed_seconds = (datetime.now(UTC) - progress.updated).total_seconds()
        seconds_left = max(progress.seconds_left - elapsed_seconds, 0)
    return RunStatus("running", step, seconds_left, latest_validation)


def format_duration(seconds: float) -> str:
    """Format `seconds` as "40 s", "12 min" or "115 h 59 min"."""
    if seconds < 59.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
