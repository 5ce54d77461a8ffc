"""Deletion of old checkpoints, and of the models that RUN@STEP exported from them."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from stedit.errors import InputError
from stedit.models.model_lookup import find_run
from stedit.runs.checkpoints import (
    Checkpoint,
    list_checkpoints,
    list_complete_checkpoints,
    list_expired_checkpoints,
)
from stedit.runs.deletion import delete_model
from stedit.runs.inventory import list_run_steps
from stedit.runs.registry import Run, RunStep, list_runs
from stedit.storage.lease import is_lease_held
from stedit.storage.path import open_store
from stedit.workflows.arguments import StoreLike
from stedit.workflows.defaults import PRUNE_KEEP_COUNT
from stedit.workflows.dependencies import list_dependencies

_EXPORT_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class PrunedRun:
    name: str
    checkpoints: list[int]
    """The steps whose checkpoint was deleted."""
    models: list[int]
    """The steps whose exported model was deleted."""
    kept: list[int]
    """The steps that still have a complete checkpoint."""
    freed_bytes: int


@dataclass(frozen=True)
class PruneResult:
    runs: list[PrunedRun]
    """The runs that had anything to delete."""
    dry_run: bool
    """True if `runs` only lists what would be deleted."""

    @property
    def freed_bytes(self) -> int:
        return sum(run.freed_bytes for run in self.runs)


def prune_runs(
    *names: str, keep: int = PRUNE_KEEP_COUNT, dry_run: bool = False, store: StoreLike = None
) -> PruneResult:
    """Delete old checkpoints and exported `steps/N/model` directories. Models and scores stay.

    Whatever `keep` is, a run keeps its best validated checkpoint, its latest one if it is
    unfinished, and each step that is deployed or that an unfinished run started from.

    Args:
        *names: The names of runs. Defaults to all runs.
        keep: The number of newest checkpoints to keep in each run. It may be 0.
        dry_run: Whether to only list and measure what would be deleted.

    Returns:
        The deleted steps and the freed bytes of each run.

    Raises:
        InputError: A name is not a run in `store`, or `keep` is negative.
    """
    if keep < 0:
        raise InputError(f"keep must be at least 0, not {keep}")
    if step_name := next((name for name in names if "@" in name), None):
        raise InputError(f"prune takes whole runs, not the step {step_name!r}")
    store = open_store(store)
    runs = [find_run(store, name) for name in names] if names else list_runs(store)
    dependencies = list_dependencies(store)
    pruned_runs = []
    for run in dict.fromkeys(runs):
        needed_steps = {entry.step for entry in dependencies if entry.directory == run.directory}
        pruned_runs.append(_prune_run(run, keep, needed_steps, dry_run))
    return PruneResult([run for run in pruned_runs if run.checkpoints or run.models], dry_run)


def _prune_run(
    run: Run, keep_count: int, needed_steps: set[int | None], dry_run: bool
) -> PrunedRun:
    complete = list_complete_checkpoints(run.checkpoint_directory)
    checkpoints = [
        checkpoint
        for checkpoint in _list_unused_checkpoints(run, keep_count)
        if checkpoint.step not in needed_steps
    ]
    exports = [export for export in _list_unused_exports(run) if export.step not in needed_steps]
    directories = [checkpoint.directory for checkpoint in checkpoints]
    directories += [export.model_directory for export in exports]
    freed_bytes = sum(directory.compute_total_size() for directory in directories)
    if not dry_run:
        for checkpoint in checkpoints:
            checkpoint.delete_files()
        for export in exports:
            delete_model(export.model_directory)
    return PrunedRun(
        name=run.name,
        checkpoints=sorted(checkpoint.step for checkpoint in checkpoints),
        models=[export.step for export in exports],
        kept=sorted(checkpoint.step for checkpoint in complete if checkpoint not in checkpoints),
        freed_bytes=freed_bytes,
    )


def _list_unused_checkpoints(run: Run, keep_count: int) -> list[Checkpoint]:
    directory = run.checkpoint_directory
    if is_lease_held(run.directory):  # It may be loading the checkpoint before its latest one.
        return list_expired_checkpoints(directory, max(keep_count, 2))
    if not run.is_finished():
        return list_expired_checkpoints(directory, max(keep_count, 1))
    # No upload can complete a finished run's partial checkpoint, such as a half-deleted one.
    unusable = [entry for entry in list_checkpoints(directory) if entry.read_state() != "complete"]
    return list(dict.fromkeys([*list_expired_checkpoints(directory, keep_count), *unusable]))


def _list_unused_exports(run: Run) -> list[RunStep]:
    if is_lease_held(run.directory):  # A sweep may be scoring one of them.
        return []
    exports = [
        run_step
        for run_step in list_run_steps(run)
        if run_step.model_directory.exists() and not _may_be_exporting(run_step)
    ]
    if run.is_finished():
        return exports
    # A run that cannot store a checkpoint exports its weights instead, so they are its latest.
    checkpoint_step = run.get_checkpoint_step()
    return [export for export in exports if export.step <= checkpoint_step]


def _may_be_exporting(run_step: RunStep) -> bool:
    """Return whether the step's model is incomplete and recent. Its writer holds no lease."""
    if run_step.has_model():
        return False
    files = run_step.model_directory.list_files(recursive=True)
    return any(datetime.now(UTC) - file.get_modified_time() < _EXPORT_TIMEOUT for file in files)
