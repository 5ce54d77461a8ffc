"""Selection of the models that a server may load, in order of preference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from stedit.errors import InputError
from stedit.models.model_card import ModelCard, read_card
from stedit.models.model_lookup import find_model, get_model_name
from stedit.runs.best import list_best_runs
from stedit.runs.registry import BEST, Run, find_model_run, resolve_location
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel

_DEPLOYMENT_FILE = "deployed.json"
_MAX_HISTORY_LENGTH = 10
_STORE_PREFIX = "./"


class Deployment(StrictModel):
    """The record that `stedit deploy` writes for the store's servers."""

    format_version: Literal[1] = 1
    models: list[str]
    """The pinned model, then its predecessors as fallbacks. Empty if no model is pinned.

    Each is RUN, RUN@STEP, `./` and a path in the store, or a path or URI outside the store.
    """
    validation_set: str | None = None
    """Unused, but present in stored files."""
    time: datetime


class ServedModel(NamedTuple):
    """A resolved model: its name, directory and card."""

    name: str
    directory: StoragePath
    card: ModelCard
    activation_time_ns: int = 0
    """The activation time in Unix nanoseconds. A replica never switches to an earlier one."""


class ModelOwner(NamedTuple):
    """The run that stores a model. `step` is None for its final model and for a variant of it."""

    run: Run
    step: int | None


def find_model_owner(store: StoragePath, name: str) -> ModelOwner | None:
    """Return the run that stores the model `name`, a result of `get_model_name`, if any."""
    if "/" in name:
        run = find_model_run(store, StoragePath.parse(name))
        return ModelOwner(run, None) if run else None
    run_name, _, step = name.partition("@")
    return ModelOwner(Run(store / "runs" / run_name), int(step) if step else None)


def list_pinned_models(store: StoragePath) -> list[str]:
    """Return the names of the pinned model and of its fallbacks. Empty if none is pinned."""
    file = store / _DEPLOYMENT_FILE
    entries = file.read_record(Deployment).models if file.exists() else []
    return [
        get_model_name(store, resolve_location(store, entry.removeprefix(_STORE_PREFIX)))
        if "/" in entry
        else entry
        for entry in entries
    ]


def pin_model(store: StoragePath, model: str) -> str:
    """Pin `model`, or unpin if it is `best`. Return the previously pinned model, or `best`."""
    pinned = list_pinned_models(store)
    names = []
    if model != BEST:
        fallbacks = pinned or [run.name for run in list_best_runs(store)][:1]
        name = get_model_name(store, find_model(store, model))
        names = list(dict.fromkeys([name, *fallbacks]))
    _write_deployment(store, names)
    return pinned[0] if pinned else BEST


def remove_fallbacks(store: StoragePath, runs: Sequence[Run]) -> None:
    """Unpin the models of `runs`, so that no later run of the same name is served."""
    pinned = list_pinned_models(store)
    owners = {name: find_model_owner(store, name) for name in pinned}
    remaining = [name for name, owner in owners.items() if not (owner and owner.run in runs)]
    if remaining != pinned:
        _write_deployment(store, remaining)


def _write_deployment(store: StoragePath, names: Sequence[str]) -> None:
    entries = [
        _STORE_PREFIX + name.removeprefix(f"{store}/") if name.startswith(f"{store}/") else name
        for name in names[:_MAX_HISTORY_LENGTH]
    ]
    (store / _DEPLOYMENT_FILE).write_record(Deployment(models=entries, time=datetime.now(UTC)))


@dataclass(frozen=True)
class ModelSelector:
    """A source of model names: `model`, or for `best`, the deployed or else the best models."""

    store: StoragePath
    model: str
    base: str | None

    @classmethod
    def from_model_name(cls, store: StoragePath, model: str, base: str | None) -> ModelSelector:
        """Return a selector for `model`. Raise `InputError` if `store` has no such model now."""
        if model != BEST:
            return cls(store, get_model_name(store, find_model(store, model)), base)
        selector = cls(store, model, base)
        if not selector.list_model_names():
            find_model(store, model)  # Raises `InputError` with the reason.
        return selector

    def list_model_names(self) -> list[str]:
        """Return the candidate model names, most preferred first."""
        if self.model != BEST:
            return [self.model]
        if pinned := list_pinned_models(self.store):
            return pinned
        return [run.name for run in list_best_runs(self.store)]

    def resolve_preferred_model(self) -> ServedModel:
        """Return the most preferred model whose card can be read."""
        *preferred, last = self.list_model_names()
        for name in preferred:
            with suppress(InputError):
                return self.resolve_model(name)
        return self.resolve_model(last)

    def resolve_model(self, name: str) -> ServedModel:
        """Resolve the model `name` and read its card."""
        model_directory = find_model(self.store, name)
        card = read_card(model_directory)
        # Ignore `base` for a from-scratch model, which may replace a model that has a base.
        base = self.base if card.model.base is not None else None
        return ServedModel(name, model_directory, card.with_base(base))
