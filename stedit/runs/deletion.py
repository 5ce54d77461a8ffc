"""Deletion of a run's files, in an order that is safe to interrupt.

Whatever marks a model or a checkpoint as complete goes before the files that it lists. `run.json`
goes last: without it, a new run of the same name would resume from the remaining files.
"""

from stedit.runs.checkpoints import list_checkpoints
from stedit.runs.registry import MODEL_CARD, Run
from stedit.storage.path import StoragePath


def delete_model(directory: StoragePath) -> None:
    (directory / MODEL_CARD).delete()
    directory.delete()


def delete_run_files(run: Run) -> None:
    """Delete everything in the directory of `run` except its lease, which the caller holds."""
    for entry in run.directory.list_children():
        if entry.is_symlink():  # The steps below would delete files in its target.
            entry.delete()
    (run.model_directory / MODEL_CARD).delete()
    for file in run.directory.list_files(recursive=True):
        if file.name == MODEL_CARD:
            file.delete()
    for checkpoint in list_checkpoints(run.checkpoint_directory):
        checkpoint.delete_files()
    for entry in run.directory.list_children():
        if entry.name not in ("run.json", "lease"):
            entry.delete()
    (run.directory / "run.json").delete()
