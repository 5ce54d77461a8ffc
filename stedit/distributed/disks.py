"""Disk space that a run needs on a node. By default, all its directories share one disk."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stedit.config.schema import Recipe
from stedit.estimation.memory import BYTES, estimate_training_memory, format_gib
from stedit.models.spec import ModelSpec
from stedit.storage.hub import get_cache_directory, is_local_directory
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash

_ASSUMED_CHECKPOINTS = 4


class DiskRequirement(NamedTuple):
    """The space that one directory needs, and the free space on its device, in bytes."""

    setting_name: str
    """The option or environment variable that sets the directory."""
    device: int
    free_bytes: int
    required_bytes: float
    """The bytes needed in addition to what an earlier attempt has written."""


def get_staging_directory(run_directory: StoragePath) -> Path:
    """Return the local directory that stages the run's checkpoint uploads and downloads."""
    return Path(
        tempfile.gettempdir(), f"stedit-checkpoint-{os.getuid()}-{compute_hash(run_directory.uri)}"
    )


def clear_staging(run_directory: StoragePath) -> None:
    """Delete the staging files that a killed worker left on this node."""
    shutil.rmtree(get_staging_directory(run_directory), ignore_errors=True)


def estimate_disk_requirements(
    recipe: Recipe, model_spec: ModelSpec, run_directory: StoragePath
) -> list[DiskRequirement]:
    """Return the run's disk requirements on the node that calls this function."""
    train = recipe.train
    base = recipe.model.base
    checkpoint_bytes = train.workers * estimate_training_memory(model_spec, train).checkpoint
    requirements = []
    if not run_directory.is_local:
        staging_directory = get_staging_directory(run_directory)
        requirements.append(_create_requirement("TMPDIR", staging_directory, checkpoint_bytes))
    else:
        # A sweep asks before its trials are sized. Each of them is checked again.
        step_count = train.steps or _ASSUMED_CHECKPOINTS * train.checkpoint_every
        checkpoint_count = train.count_stored_checkpoints(step_count)
        if step_count > checkpoint_count * train.checkpoint_every:
            checkpoint_count += 1  # An old checkpoint is deleted once its successor is complete.
        size = checkpoint_count * checkpoint_bytes
        size += BYTES[train.precision] * model_spec.size.trainable_count
        requirements.append(_create_requirement("--store", Path(run_directory.path), size))
    if base is not None and not is_local_directory(base):
        encoder_parameters = model_spec.estimate_encoder_size(1).parameter_count
        size = BYTES["bf16"] * (model_spec.size.parameter_count + encoder_parameters)
        requirements.append(_create_requirement("HF_HOME", get_cache_directory(base), size))
    return requirements


def _create_requirement(label: str, directory: Path, size: float) -> DiskRequirement:
    """Return the requirement for `size` bytes in `directory`, less what it already contains."""
    nearest_existing = next(path for path in (directory, *directory.parents) if path.exists())
    files = {file.resolve() for file in directory.rglob("*") if file.is_file()}
    used_bytes = 0
    for file in files:
        with suppress(FileNotFoundError):  # Lease files are replaced concurrently.
            used_bytes += file.stat().st_size
    return DiskRequirement(
        label,
        nearest_existing.stat().st_dev,
        shutil.disk_usage(nearest_existing).free,
        max(size - used_bytes, 0),
    )


def find_disk_shortage(requirements: Iterable[DiskRequirement]) -> str | None:
    """Return a description of the first disk that is too small for `requirements`, or None."""
    entries_by_device = defaultdict(list)
    for entry in requirements:
        entries_by_device[entry.device].append(entry)
    for entries in entries_by_device.values():
        if sum(entry.required_bytes for entry in entries) > entries[0].free_bytes:
            uses = ", ".join(
                f"{format_gib(entry.required_bytes)} under {entry.setting_name}"
                for entry in entries
            )
            return (
                f"has {format_gib(entries[0].free_bytes)} free on a disk where the run needs {uses}"
            )
    return None
