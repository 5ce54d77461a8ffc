"""Resolution of a model or run argument: `best`, RUN, RUN@STEP, a path or a URI."""

import re

from stedit.errors import InputError
from stedit.runs.best import list_best_runs
from stedit.runs.checkpoints import find_best_checkpoint
from stedit.runs.registry import (
    BEST,
    MODEL_CARD,
    Run,
    RunStep,
    find_model_run,
    find_model_step,
    list_runs,
)
from stedit.storage.path import NAME_PATTERN, StoragePath


def find_model(store: StoragePath, model: str) -> StoragePath:
    """Return the model directory for `best`, RUN, RUN@STEP, or a model's or run's path or URI.

    The first use of a RUN@STEP writes its model to the store, from that step's checkpoint.
    """
    if model == BEST:
        if best_runs := list_best_runs(store):
            return best_runs[0].model_directory
        raise InputError(_explain_missing_best(store))
    if run_step := parse_run_step(store, model):
        return _get_step_model(run_step)
    if run := _find_named_run(store, model):
        if not run.has_model():
            step = run.get_checkpoint_step()
            alternative = f", or pass its latest checkpoint, {model}@{step}" if step else ""
            raise InputError(
                f"run {model!r} has not finished, or its model was deleted: repeat its command to "
                f"resume it{alternative}"
            )
        return run.model_directory
    path = StoragePath.parse(model).rebase_onto(store)
    for directory in (path, Run(path).model_directory):
        if (directory / MODEL_CARD).exists():
            return directory
    recent_names = ", ".join(run.name for run in list_runs(store)[-10:]) or "none"
    raise InputError(
        f"model {model!r} is neither a directory with a {MODEL_CARD} nor a run in {store} "
        f"(runs: {recent_names})"
    )


def get_model_name(store: StoragePath, model_directory: StoragePath) -> str:
    """Return the `--model` value for `model_directory`: RUN, RUN@STEP, or else its path."""
    if run_step := find_model_step(store, model_directory):
        return run_step.name
    run = Run(store / "runs" / model_directory.parent.name)
    is_final_model = run.model_directory == model_directory and run.exists()
    return run.name if is_final_model else str(model_directory)


def find_run_step(store: StoragePath, name: str) -> RunStep | None:
    """Return `parse_run_step`'s result, or None for the last step of a run that has its model."""
    run_step = parse_run_step(store, name)
    return None if run_step is None or run_step.is_final_model() else run_step


def parse_run_step(store: StoragePath, name: str) -> RunStep | None:
    """Return the step that `name` gives as RUN@STEP, or None if `name` has another form."""
    run_name, separator, step = name.rpartition("@")
    run = _find_named_run(store, run_name) if separator else None
    if run is None:
        return None
    if step == BEST:
        checkpoint = find_best_checkpoint(run.checkpoint_directory)
        if checkpoint is None:
            raise InputError(f"{name!r}: no checkpoint of run {run.name!r} has been validated")
        return RunStep.from_run(run, checkpoint.step)
    if not re.fullmatch(r"[0-9]{1,12}", step):
        raise InputError(f"{name!r}: the step after @ must be a whole number, or {BEST}")
    return RunStep.from_run(run, int(step))


def find_run(store: StoragePath, name: str) -> Run:
    """Return the run called `name`, even if unfinished, else the run of `find_model`'s result."""
    if run := _find_named_run(store, name):
        return run
    model_run = find_model_run(store, find_model(store, name))
    if model_run is None:
        raise InputError(f"{name} is not a run in store {store}")
    return model_run


def _get_step_model(run_step: RunStep) -> StoragePath:
    if run_step.is_final_model():
        return run_step.run.model_directory
    if not run_step.has_model():
        run_step.find_checkpoint()  # Raise before the slow imports.
        from stedit.models.checkpoint_model import export_step_model

        export_step_model(run_step)
    return run_step.model_directory


def _find_named_run(store: StoragePath, name: str) -> Run | None:
    """Return the run called `name`, or None if `name` is not a valid name or has no run."""
    run = Run(store / "runs" / name)
    return run if NAME_PATTERN.fullmatch(name) and run.exists() else None


def _explain_missing_best(store: StoragePath) -> str:
    finished = [run for run in list_runs(store) if run.is_finished() and run.check_usable()]
    if not finished:
        return f"store {store} has no trained model yet: run `stedit quickstart`"
    if eligible := [run.name for run in finished if run.read_record().competes]:
        return (
            f"store {store} has no best model, because no recogniser has scored its runs' "
            f"validation sets. Pass a run, such as --model {eligible[-1]}; or install a recogniser "
            f"(`make languages`) and run `stedit evaluate --model {eligible[-1]} "
            "--split validation`"
        )
    return (
        f"store {store} has only study runs, which are not eligible for best: pass one, such as "
        f"--model {finished[-1].name}. `stedit runs --studies` lists them"
    )
