"""The interface of a model family. It needs neither torch nor weights."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from stedit.config.model_schema import Model, PretrainedConfig
from stedit.config.schema import InputsConfig, PhaseConfig
from stedit.errors import InputError
from stedit.storage.hub import fetch_base, is_local_directory, list_weight_files, read_settings


class ActivationSizes(NamedTuple):
    """Peak number of activation elements for one sample."""

    training: int
    checkpointed: int
    inference: int


class DenoiserSize(NamedTuple):
    """Parameter counts, compute and activation size of a denoiser."""

    parameter_count: int
    trainable_count: int
    flops: int
    """FLOPs of one forward pass of one sample."""
    inner_dim: int
    """Hidden size of the widest layers."""
    activations: ActivationSizes


class EncoderSize(NamedTuple):
    """Size of the frozen encoders: peak activation elements per batch, and FLOPs per input."""

    parameter_count: int = 0
    peak_activations: int = 0
    image_flops: int = 0
    text_flops: int = 0


@dataclass(frozen=True)
class ModelSpec(ABC):
    """A model's architecture, from `registry.get_model_spec`. It reads base configs lazily."""

    inputs: InputsConfig
    model: Model

    @property
    @abstractmethod
    def size(self) -> DenoiserSize: ...

    @abstractmethod
    def estimate_encoder_size(self, batch_size: int) -> EncoderSize: ...

    @property
    @abstractmethod
    def grid(self) -> tuple[int, int]:
        """Return the number of rows and columns of image tokens, each of 2×2 latents."""

    @property
    @abstractmethod
    def text_tokens(self) -> int: ...

    @property
    @abstractmethod
    def nearest_recipe(self) -> str: ...

    @abstractmethod
    def list_base_components(self, trained: bool) -> tuple[str, ...]:
        """Return the base model's components that a new model, or a `trained` one, loads."""

    @abstractmethod
    def _check_layout(self, directory: Path) -> None:
        """Raise `InputError` unless the configs and tokenizers in `directory` fit this family."""

    def dump_training_settings(self) -> dict[str, Any]:
        """Return the model settings that determine the weights. They enter the run's hash."""
        return self.model.model_dump(mode="json")

    def get_redundant_keys(self) -> set[str]:
        """Return the model keys whose values other keys imply. A study's hash excludes them."""
        return set()

    def list_ablations(self) -> dict[str, list[str]]:
        """Return overrides by title, for a family whose paper does not vary prompts or cooldown."""
        return {}

    def get_unsupported_reason(self, text: str) -> str | None:
        """Return the reason why the model cannot render `text`, or None."""
        return None

    @property
    def sample_text(self) -> str:
        """Return an example text that the model can render."""
        return "Test"

    def suggest_memory_savings(self) -> list[str]:
        """Return family-specific options that reduce training memory."""
        return []

    @property
    def sequence_length(self) -> int:
        """Return the sequence length of one sample: image tokens plus text tokens."""
        return math.prod(self.grid) + self.text_tokens

    @property
    def uses_lora(self) -> bool:
        """Return whether only LoRA adapters are trained."""
        return self.size.trainable_count < self.size.parameter_count

    @property
    def needs_gpu(self) -> bool:
        """Return whether one edit would take many minutes on a CPU."""
        return self.size.parameter_count > 2e9

    def estimate_encoder_flops(self, phase_config: PhaseConfig) -> int:
        """Return the frozen encoders' FLOPs for one training sample."""
        image_count = 2  # The masked image and the target.
        if phase_config.objective.kind == "bridge":
            image_count += 1  # The source.
        if self.inputs.layout == "channel":
            image_count += [phase_config.prompts.glyph, phase_config.prompts.style].count(True)
        size = self.estimate_encoder_size(1)
        return image_count * size.image_flops + size.text_flops

    def check_base(self, trained: bool) -> None:
        """Raise `InputError` if the base model is gated, missing or invalid. Fetch no weights."""
        if not isinstance(self.model, PretrainedConfig):
            return
        check_extra("a pretrained model", "transformers")
        directory = fetch_base(self.model.base)
        self._check_layout(directory)
        read_settings(directory / "scheduler" / "scheduler_config.json")
        if is_local_directory(self.model.base):
            for component in self.list_base_components(trained):
                list_weight_files(directory / component)


def check_extra(feature: str, *packages: str) -> None:
    """Raise `InputError`, naming `feature`, if any of the optional `packages` is missing."""
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(
            f"{feature} needs {' and '.join(missing)}: "
            "run `pip install '.[flux]'` in stedit's checkout"
        )


def check_tokenizer(directory: Path, *vocabulary_files: str) -> None:
    """Raise `InputError` if `directory` lacks the tokenizer's config or vocabulary.

    transformers would fall back to an empty vocabulary, and texts would be indistinguishable.
    """
    read_settings(directory / "tokenizer_config.json")
    if not all((directory / name).exists() for name in vocabulary_files):
        read_settings(directory / "tokenizer.json")
