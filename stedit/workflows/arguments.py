"""Argument types that workflows share, and functions that normalize them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from stedit.config.loader import format_overrides, load_recipe
from stedit.config.schema import Recipe
from stedit.languages import parse_language
from stedit.storage.path import StoragePath
from stedit.training.data_checks import check_data_overrides


@runtime_checkable
class HasModel(Protocol):
    """A workflow result that can be passed as a `model` argument."""

    @property
    def model(self) -> StoragePath: ...


@runtime_checkable
class HasDataset(Protocol):
    """A workflow result that can be passed as a `dataset` argument."""

    @property
    def dataset(self) -> StoragePath: ...


type PathLike = str | Path | StoragePath
type StoreLike = PathLike | None
"""A directory or an s3:// URI. None means STEDIT_STORE, else ~/.stedit."""
type ModelLike = PathLike | HasModel
"""`best`, a run's name, a model's path or URI, or a training result."""
type DatasetLike = PathLike | HasDataset | None
"""A prepared dataset's name, path or URI, `synthetic`, or a result of `prepare_dataset`."""
type RecipeLike = str | Path
"""A recipe's name, or a YAML file."""
type Overrides = Mapping[str, Any] | Sequence[str] | None
"""Recipe overrides: {"train.steps": 200}, or ["train.steps=200"]."""
type LanguageCodes = str | Sequence[str] | None
"""Language codes: ["ar", "en"], or "ar,en"."""


def format_model(model: ModelLike) -> str:
    """Return `model` as a name, path or URI for `find_model`."""
    return str(model.model if isinstance(model, HasModel) else model)


def list_overrides(overrides: Overrides) -> list[str]:
    """Return `overrides` as `key=value` strings."""
    if isinstance(overrides, Mapping):
        return format_overrides(overrides)
    return [overrides] if isinstance(overrides, str) else list(overrides or ())


def collect_overrides(
    store: StoragePath, overrides: Overrides, dataset: DatasetLike = None
) -> list[str]:
    """Return `overrides` as `key=value` strings, followed by one that selects `dataset`."""
    override_list = list_overrides(overrides)
    if isinstance(dataset, HasDataset):
        dataset = dataset.dataset
    if dataset:
        override_list.append(f"data.dataset={dataset}")
    return [_replace_dataset_path(store, override) for override in override_list]


def _replace_dataset_path(store: StoragePath, override: str) -> str:
    """Replace the path of a dataset in `store` by its name, which outlasts a move of the store."""
    key, _, value = override.partition("=")
    if key != "data.dataset" or "/" not in value:
        return override
    path = StoragePath.parse(value).rebase_onto(store)
    is_in_store = path.parent == store / "datasets"
    return f"{key}={path.name}" if is_in_store else override


def resolve_recipe(
    store: StoragePath, recipe: RecipeLike, overrides: Overrides, dataset: DatasetLike
) -> Recipe:
    """Load `recipe` for training. Raise `InputError` if a `data.*` override has no effect."""
    override_list = collect_overrides(store, overrides, dataset)
    resolved_recipe = load_recipe(str(recipe), override_list)
    check_data_overrides(store, resolved_recipe, override_list)
    return resolved_recipe


def parse_language_codes(codes: LanguageCodes) -> list[str]:
    names = codes.replace(",", " ").split() if isinstance(codes, str) else codes or ()
    return [str(parse_language(name)) for name in names]
