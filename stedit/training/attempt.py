"""What the driver and the workers exchange in one attempt at a run. It imports no denoiser."""

from dataclasses import dataclass
from typing import NamedTuple

from stedit.data.sampler import GlobalBatchSampler
from stedit.data.shards import Dataset
from stedit.runs.checkpoints import Checkpoint
from stedit.runs.history import StepLog, ValidationResult
from stedit.storage.lease import Lease
from stedit.storage.path import StoragePath
from stedit.training.batches import UnusableSample
from stedit.training.run_spec import RunSpec


@dataclass(frozen=True)
class TrainingAttempt:
    """The arguments that the driver passes to every training worker."""

    spec: RunSpec
    sampler: GlobalBatchSampler
    validation_data: Dataset
    lease: Lease
    checkpoints: list[Checkpoint]
    """The result of `RunSpec.prepare_checkpoints`."""
    end_step: int
    """The step at which training stops."""
    model_directory: StoragePath
    """The output directory for the model at `end_step`."""


class TrainingStarted(NamedTuple):
    """The event that an attempt has started training from `step`."""

    step: int


type Event = TrainingStarted | StepLog | ValidationResult | UnusableSample | str
"""A string is a warning for the user."""
