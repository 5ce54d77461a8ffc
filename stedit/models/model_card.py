"""A stored model: safetensors in diffusers' format, and a JSON model card."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from stedit.config.model_schema import Family, FluxFillConfig, Model, PretrainedConfig
from stedit.config.schema import (
    InputsConfig,
    Phase,
    Precision,
    PromptsConfig,
    Recipe,
    SamplerConfig,
    SamplingSettings,
    get_sampling_settings,
)
from stedit.errors import InputError
from stedit.models.registry import get_model_spec
from stedit.models.spec import ModelSpec
from stedit.runs.registry import MODEL_CARD, Run
from stedit.storage.hub import compute_fingerprint, fetch_base, locate_base, pin_revision
from stedit.storage.path import StoragePath, compute_checksum
from stedit.storage.record import StrictModel, compute_hash
from stedit.storage.retry import retry_storage_operation

_WRITE_TIMEOUT_MINUTES = 5
"""The other ranks wait in a collective operation, which DeepSpeed times out after ten minutes."""


class ModelCard(StrictModel):
    """The settings that inference shares with training, and the checksums of the model's files."""

    format_version: Literal[1, 2] = 2
    family: Family
    inputs: InputsConfig
    model: Model
    base_fingerprint: str | None
    """Fingerprint of the weights that the model loads from its base model."""
    precision: Precision
    prompts: PromptsConfig
    objective: Literal["flow", "bridge"]
    """Sampling starts from noise for `flow`, and from the source's latent for `bridge`."""
    sampler: SamplerConfig
    generation: int = 0
    """The `generation` of the run that trained it."""
    files: dict[str, str]
    """The SHA-256 of every other file in the model directory."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, phase: Phase, generation: int = 0) -> Self:
        """Return the card for `phase` of `recipe`, with a pinned base revision and no files."""
        phase_config = recipe.get_phase_config(phase)
        model = recipe.model
        if isinstance(model, PretrainedConfig):
            model = model.model_copy(update={"base": pin_revision(model.base)})
        return cls(
            family=model.family,
            inputs=recipe.inputs,
            model=model,
            base_fingerprint=_compute_base_fingerprint(get_model_spec(recipe.inputs, model)),
            precision=recipe.train.precision,
            prompts=phase_config.prompts,
            objective=phase_config.objective.kind,
            sampler=recipe.sampler,
            generation=generation,
            files={},
        )

    @property
    def digest(self) -> str:
        """Return a hash that identifies the weights."""
        return compute_hash(self.files)

    @property
    def identity(self) -> str:
        """Return a hash of everything that determines the model's output."""
        training_keys: dict[str, Any] = {"generation": True, "model": {"training_guidance"}}
        return compute_hash(self.model_dump(mode="json", exclude=training_keys))

    @property
    def sampling_settings(self) -> SamplingSettings:
        return get_sampling_settings(self.sampler, self.model)

    def with_sampling(self, recipe: Recipe) -> Self:
        """Return the card with the sampling settings of `recipe`."""
        model = self.model
        if isinstance(model, FluxFillConfig) and isinstance(recipe.model, FluxFillConfig):
            model = model.with_sampling_guidance(recipe.model.guidance)
        return self.model_copy(update={"sampler": recipe.sampler, "model": model})

    @property
    def model_spec(self) -> ModelSpec:
        return get_model_spec(self.inputs, self.model)

    def with_base(self, base: str | None) -> Self:
        """Return the card with its base model relocated to `base`; unchanged if that is None."""
        if base is None:
            return self
        if not isinstance(self.model, PretrainedConfig):
            raise InputError(f"base={base!r} is invalid: this model was trained from scratch")
        model = self.model.model_copy(update={"base": locate_base(base)})
        return self.model_copy(update={"model": model})

    def verify_base(self) -> None:
        """Raise `InputError` unless the base model has the weights that were used in training.

        With other encoders, or a LoRA on other weights, the output would be meaningless.
        """
        if isinstance(self.model, PretrainedConfig):
            self.model_spec.check_base(trained=True)
            if _compute_base_fingerprint(self.model_spec) != self.base_fingerprint:
                raise InputError(
                    f"base model {self.model.base} has different weights from the base that this "
                    "model was trained on: pass that base with --base or model.base"
                )


def _compute_base_fingerprint(model_spec: ModelSpec) -> str | None:
    if not isinstance(model_spec.model, PretrainedConfig):
        return None
    components = model_spec.list_base_components(trained=True)
    return compute_fingerprint(fetch_base(model_spec.model.base, components), components)


def publish_model(
    files: Iterable[tuple[str, bytes]],
    card: ModelCard,
    directory: StoragePath,
    check_write: Callable[[], None] = lambda: None,
) -> None:
    """Write `files` to `directory`, and then `card`, which marks the model as complete.

    `check_write` is called before each write, and may raise to abort it.
    """

    def write_file(name: str, data: bytes) -> None:
        check_write()
        (directory / name).write_bytes(data)

    checksums = {}
    for name, data in files:
        retry_storage_operation(partial(write_file, name, data), _WRITE_TIMEOUT_MINUTES)
        checksums[name] = compute_checksum(data)
        del data  # Free it before the next file is serialized.
    card_bytes = card.model_copy(update={"files": checksums}).model_dump_json(indent=1).encode()
    retry_storage_operation(partial(write_file, MODEL_CARD, card_bytes), _WRITE_TIMEOUT_MINUTES)


def copy_model(source: StoragePath, card: ModelCard, destination: StoragePath) -> None:
    """Copy the weights in `source` to `destination` with `card`, unless that card is there."""
    if (destination / MODEL_CARD).exists() and read_card(destination) == card:
        return
    for name in card.files:
        _locate_file(source, name).copy_to(destination / name)
    (destination / MODEL_CARD).write_record(card)


def read_card(directory: StoragePath) -> ModelCard:
    return (directory / MODEL_CARD).read_record(ModelCard)


def read_run_card(run: Run) -> ModelCard:
    """Return the card, without files, of the models that `run` trains. It pins the base."""
    if not run.initial_card_file.exists():
        raise InputError(f"run {run.name!r} has no checkpoint: it has not trained any step")
    return run.initial_card_file.read_record(ModelCard).with_sampling(run.read_record().recipe)


def read_files(directory: StoragePath) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each model file, verified against the card's checksum."""
    for name, expected in read_card(directory).files.items():
        file = _locate_file(directory, name)
        data = file.read_bytes() if file.exists() else b""
        if compute_checksum(data) != expected:
            raise InputError(f"{file}: missing or corrupt (checksum mismatch)")
        yield name, data


def verify_files(directory: StoragePath) -> None:
    """Raise `InputError` if a model file is missing or differs from the card's checksum."""
    deque(read_files(directory), maxlen=0)


def _locate_file(directory: StoragePath, name: str) -> StoragePath:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{directory / MODEL_CARD}: {name!r} is outside the model directory")
    return directory / name
