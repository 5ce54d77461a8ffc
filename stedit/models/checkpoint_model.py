"""The model of RUN@STEP, built from the weight slices in that step's checkpoint."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from stedit.errors import CorruptFileError, InputError
from stedit.models.factory import get_denoiser_class
from stedit.models.model_card import publish_model, read_run_card
from stedit.models.state_dict import DTYPES, Weights
from stedit.runs.registry import RunStep


def load_weight_slices(files: Sequence[Path], names: Iterable[str]) -> Weights:
    """Yield each of `names` with its slices from `files` concatenated, one weight at a time."""
    rank_slices = [torch.load(file, weights_only=True, mmap=True) for file in files]
    for name in names:
        yield name, torch.cat([slices[name] for slices in rank_slices])


def export_step_model(run_step: RunStep) -> None:
    """Write `run_step.model_directory` from the checkpoint of that step.

    Raises:
        InputError: The checkpoint is missing or corrupt, or has no weight slices.
    """
    run = run_step.run
    checkpoint = run_step.find_checkpoint()
    files = [manifest.weights_file for manifest in checkpoint.read_manifests()]
    weights_files = list(filter(None, files))
    if not weights_files:
        phase = run.read_record().phase
        raise InputError(
            f"the checkpoint of {run_step.name} is from stedit 0.2 or earlier, and only training "
            f"can read it. To get its model, run `stedit {phase} --model {run_step.name} "
            f"--name NAME train.steps={run_step.step}`"
        )
    card = read_run_card(run)
    dtype = DTYPES[card.precision]
    with torch.device("meta"):
        denoiser = get_denoiser_class(card.model_spec)(card.model_spec).to(dtype)
    parameters = denoiser.get_trainable_parameters()
    with TemporaryDirectory(prefix="stedit-step-") as directory:
        try:
            checkpoint.fetch_files(weights_files, Path(directory))
        except CorruptFileError as error:
            raise InputError(f"cannot read the checkpoint of {run_step.name}: {error}") from None
        local_files = [Path(directory, name) for name, _ in weights_files]
        weights = (
            (name, flat.view(parameters[name].shape).to(dtype))
            for name, flat in load_weight_slices(local_files, parameters)
        )
        publish_model(denoiser.serialize_files(weights), card, run_step.model_directory)
