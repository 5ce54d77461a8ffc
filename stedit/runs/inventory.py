"""The steps that a run has stored, as checkpoints or as exported models."""

from dataclasses import dataclass

from stedit.runs.checkpoints import find_best_checkpoint, list_complete_checkpoints
from stedit.runs.registry import Run, RunStep


@dataclass(frozen=True)
class StoredStep:
    """A step that RUN@STEP can name."""

    step: int
    has_checkpoint: bool
    """Whether a branch can continue from it."""
    has_model: bool
    """Whether its model is exported already."""
    is_best: bool
    """Whether it has the best validation among the run's checkpoints."""
    size_bytes: int


def list_run_steps(run: Run) -> list[RunStep]:
    """Return the steps that have a directory for a model or scores, in order."""
    directories = run.get_step_directory(0).parent.list_children()
    run_steps = [RunStep(directory) for directory in directories if directory.name.isdecimal()]
    return sorted(run_steps, key=lambda run_step: run_step.step)


def list_stored_steps(run: Run) -> list[StoredStep]:
    """Return the steps that have a complete checkpoint or an exported model, in order."""
    checkpoints = {
        checkpoint.step: checkpoint.directory
        for checkpoint in list_complete_checkpoints(run.checkpoint_directory)
    }
    models = {
        run_step.step: run_step.model_directory
        for run_step in list_run_steps(run)
        if run_step.has_model()
    }
    best_checkpoint = find_best_checkpoint(run.checkpoint_directory)
    stored_steps = []
    for step in sorted(checkpoints | models):
        directories = filter(None, [checkpoints.get(step), models.get(step)])
        stored_step = StoredStep(
            step=step,
            has_checkpoint=step in checkpoints,
            has_model=step in models,
            is_best=best_checkpoint is not None and best_checkpoint.step == step,
            size_bytes=sum(directory.compute_total_size() for directory in directories),
        )
        stored_steps.append(stored_step)
    return stored_steps
