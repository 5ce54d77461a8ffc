"""The fixed encoders of a FLUX transformer that is trained from scratch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from stedit.config.model_schema import FluxScratchConfig
from stedit.imaging.conditioning import TextPrompt
from stedit.models.dct_codec import DctCodec
from stedit.models.flux.spec import FIXED_POOLED_WIDTH, FIXED_TEXT_WIDTH
from stedit.models.frozen_encoders import FrozenEncoders

_CHARACTERS_PER_TOKEN = 8


class _FixedEncoders(FrozenEncoders):
    """A DCT in place of the VAE, and a vector for each character in place of T5."""

    def __init__(self, model: FluxScratchConfig) -> None:
        self.codec = DctCodec(model.luma_channels, model.chroma_channels)
        self._text_tokens = model.text_tokens
        self.normalizes_colors = model.level_exposure

    def embed_prompts(self, batch: Sequence[TextPrompt]) -> tuple[Tensor, Tensor]:
        """Return text tokens, (batch, text_tokens, FIXED_TEXT_WIDTH), and pooled embeddings.

        The pooled embeddings are zeros of shape (batch, FIXED_POOLED_WIDTH).
        """
        max_characters = self._text_tokens * _CHARACTERS_PER_TOKEN
        tokens = torch.zeros(len(batch), max_characters, FIXED_TEXT_WIDTH // _CHARACTERS_PER_TOKEN)
        for row, (text, _) in zip(tokens, batch, strict=True):
            if text:
                row[: len(text)] = torch.stack([_embed_character(c) for c in text[:max_characters]])
        pooled = torch.zeros(len(batch), FIXED_POOLED_WIDTH)
        return tokens.view(len(batch), self._text_tokens, FIXED_TEXT_WIDTH), pooled


get_fixed_encoders = functools.cache(_FixedEncoders)


@functools.cache
def _embed_character(character: str) -> Tensor:
    """Return a deterministic embedding of `character`, shape (8,)."""
    # Square roots of primes: no two code points share a vector, on any machine or version.
    frequencies = torch.tensor([2, 3, 5, 7, 11, 13, 17, 19], dtype=torch.float64).sqrt()
    return torch.sin(ord(character) * frequencies).float()
