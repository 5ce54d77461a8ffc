"""Interfaces of the frozen image and text encoders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from stedit.imaging.conditioning import TextPrompt


class Codec(Protocol):
    """An image autoencoder.

    Pixels are in [-1, 1], shape (batch, height, width, 3). Latents have shape
    (batch, channels, height / block, width / block).
    """

    downsampling_factor: int
    latent_channels: int

    def encode(self, pixels: Tensor, generators: Sequence[torch.Generator]) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...

    def get_differentiable_decoder(self) -> Callable[[Tensor], Tensor]:
        """Return a `decode` that keeps gradients, and whose tensors stay on the model's device."""


class FrozenEncoders(ABC):
    """A model's codec and text encoders. Tensors in and out are on the CPU: fp32, or token IDs."""

    codec: Codec
    normalizes_colors = False

    @abstractmethod
    def embed_prompts(self, batch: Sequence[TextPrompt]) -> tuple[Tensor, Tensor]:
        """Return `Condition.text` and `Condition.text_2` for `batch`.

        For FLUX, their shapes are (batch, text_tokens, width) and (batch, pooled_width). For
        DiffSTE, they are (batch, text_tokens[, width]) and (batch, longest + 1).
        """

    def get_unsupported_reason(self, prompt: TextPrompt) -> str | None:
        """Return the reason why `embed_prompts` would truncate `prompt`, or None."""
        return None
