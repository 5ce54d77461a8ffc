"""Export of the trained weights at the end of training, even if checkpointing failed."""

import socket
from collections.abc import Callable
from pathlib import Path

from stedit.errors import RunError
from stedit.models.model_card import ModelCard
from stedit.runs.registry import Run, RunStep
from stedit.storage.lease import Lease
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash
from stedit.training.checkpoint_writer import AsyncCheckpointWriter, CheckpointError
from stedit.training.engine import Engine, export_model


def train_and_export(
    train: Callable[[], None],
    engine: Engine,
    checkpoint_writer: AsyncCheckpointWriter,
    card: ModelCard,
    run: Run,
    model_directory: StoragePath,
    lease: Lease,
) -> None:
    """Call `train`, and export the model to `model_directory`. Call it on every rank.

    Raises:
        RunError: If training stopped because checkpoints cannot be stored, or if neither the model
            nor the last checkpoint was stored. The message gives the location of the weights.
    """

    def export_weights(directory: StoragePath) -> None:
        try:
            export_model(engine, card, directory, lease.check_ownership)
        except OSError as error:
            if checkpoint_writer.finish_upload():
                raise  # The last checkpoint has these weights.
            raise _export_to_fallback(engine, card, run, error) from error

    try:
        train()
    except CheckpointError as error:
        step = engine.global_steps
        step_directory = RunStep.from_run(run, step).model_directory
        export_weights(step_directory)
        raise RunError(
            f"training stopped at step {step}, because {error}\nThe weights of that step are in "
            f"{step_directory}. Fix the store, and repeat the command to resume from the last "
            "stored checkpoint."
        ) from error
    export_weights(model_directory)
    checkpoint_writer.finish_upload()


def _export_to_fallback(engine: Engine, card: ModelCard, run: Run, error: OSError) -> RunError:
    """Export the model under rank 0's home directory; return a `RunError` with its location."""
    step = engine.global_steps
    name = f"{run.name}-step-{step}-{compute_hash(run.directory.uri)}"
    directory = StoragePath.parse(Path("~/.stedit/rescued", name))
    export_model(engine, card, directory)
    return RunError(
        f"neither the checkpoint nor the model of step {step} could be stored: {error}\n"
        f"The weights are in {directory} on {socket.gethostname()}. Fix the store, and repeat the "
        "command to resume from the last stored checkpoint."
    )
