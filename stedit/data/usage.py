"""Which prepared datasets a run reads."""

from contextlib import suppress
from typing import Literal

from stedit.data.shards import Dataset
from stedit.errors import InputError
from stedit.runs.registry import Run, RunRecord
from stedit.storage.path import StoragePath

type DatasetRole = Literal["training", "validation"]


def get_dataset_role(dataset: Dataset, record: RunRecord) -> DatasetRole | None:
    """Return what the run of `record` reads `dataset` for, or None if it does not read it."""
    if record.dataset == dataset.name:
        return "training"
    origin = dataset.manifest.origin
    data_config = record.recipe.data
    split = record.recipe.get_phase_config(record.phase).split
    if split == "pairs" and origin.get("pairs_of") == record.dataset:
        return "training"
    # A run generates a dataset of one split to mix in, or if its own has no validation split.
    filled_splits = [name for name, shards in dataset.manifest.splits.items() if shards]
    if "generator" not in origin or len(filled_splits) != 1:
        return None
    if filled_splits == ["validation"]:
        is_used = dataset.compute_fingerprint("validation") == record.validation_set
        return "validation" if is_used else None
    mixed_settings = split, getattr(data_config, split), data_config.seed
    dataset_settings = filled_splits[0], dataset.count_rows(filled_splits[0]), origin.get("seed")
    return "training" if data_config.mixed and dataset_settings == mixed_settings else None


def find_validation_dataset(store: StoragePath, run: Run) -> Dataset | None:
    """Return the dataset with the validation set of `run`, or None if it has been deleted."""
    record = run.read_record()
    scores = run.read_validation_result()
    scored_dataset = scores.dataset if scores else record.dataset
    for name in (record.recipe.data.dataset, scored_dataset):
        with suppress(InputError):
            dataset = Dataset.find(store, name)
            if dataset.compute_fingerprint("validation") == record.validation_set:
                return dataset
    return None
