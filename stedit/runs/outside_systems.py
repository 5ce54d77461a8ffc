"""Where a store keeps the results of image directories and models from outside it."""

from contextlib import suppress

from stedit.errors import CorruptFileError
from stedit.runs.results import ResultStore
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel, compute_hash

IMAGES_PREFIX = "images-"
_LABEL_FILE = "label.json"


class _LabelRecord(StrictModel):
    label: str


def get_image_results(store: StoragePath, directory: StoragePath) -> ResultStore:
    """Return the result store of another system's output images in `directory`."""
    return ResultStore.from_predictor_name(store, f"{IMAGES_PREFIX}{compute_hash(directory.uri)}")


def get_model_results(store: StoragePath, digest: str) -> ResultStore:
    """Return the result store of a model that is no run of `store`, by its weights' `digest`."""
    return ResultStore.from_predictor_name(store, f"model-{digest}")


def save_label(result_store: ResultStore, label: str) -> None:
    """Record the label that `evaluate` prints for an outside system, so that `runs` accepts it."""
    (result_store.directory / _LABEL_FILE).write_record(_LabelRecord(label=label))


def read_label(result_store: ResultStore) -> str:
    """Return the recorded label, or else the name of the result store's directory."""
    with suppress(FileNotFoundError, CorruptFileError):
        return (result_store.directory / _LABEL_FILE).read_record(_LabelRecord).label
    return result_store.name


def list_system_results(store: StoragePath) -> list[ResultStore]:
    """Return the result stores of all predictors that are not runs, including the baselines."""
    directory = store / "systems"
    return list(map(ResultStore, directory.list_directories())) if directory.exists() else []
