"""DiffSTE's frozen encoders: the codec, and tokenizers for the instruction and characters."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from stedit.config.model_schema import DiffSteConfig, DiffSteInpaintingConfig, DiffSteScratchConfig
from stedit.config.schema import Precision
from stedit.imaging.conditioning import TextPrompt
from stedit.models.component_configs import TEXT_TOKENS_PER_PASS
from stedit.models.dct_codec import DctCodec
from stedit.models.diffste.spec import ENCODERS
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.state_dict import DTYPES
from stedit.storage.hub import fetch_base

SUBWORD_FILE = Path(__file__).with_name("subwords.json")
"""Stored models depend on its token IDs, so it must never change."""


class _TokenizingEncoders(FrozenEncoders):
    def __init__(
        self, model: DiffSteConfig, tokenizer: Tokenizer, length: int, pad_token_id: int
    ) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._pad_id = pad_token_id
        self._character_ids = {character: n for n, character in enumerate(model.alphabet, 1)}
        self._max_chars = model.longest
        tokenizer.no_padding()
        tokenizer.no_truncation()

    def embed_prompts(self, batch: Sequence[TextPrompt]) -> tuple[Tensor, Tensor]:
        """Return instruction IDs, (batch, length), and character IDs, (batch, longest + 1).

        The character IDs always end in padding, to which latents without text can attend.
        """
        subwords = [self._tokenizer.encode(instruction).ids for _, instruction in batch]
        characters = [[self._character_ids[character] for character in text] for text, _ in batch]
        instruction_ids = _pad_sequences(subwords, self._length, self._pad_id)
        character_ids = _pad_sequences(characters, self._max_chars + 1, 0)
        return instruction_ids, character_ids

    def get_unsupported_reason(self, prompt: TextPrompt) -> str | None:
        token_count = len(self._tokenizer.encode(prompt.instruction))
        if token_count > self._length:
            return (
                f"the instruction has {token_count} subwords; this model's limit is {self._length}"
            )
        return None


def _pad_sequences(sequences: list[list[int]], length: int, pad_token_id: int) -> Tensor:
    """Pad or truncate `sequences` to an int32 tensor of shape (batch, length)."""
    return torch.tensor(
        [(row + [pad_token_id] * length)[:length] for row in sequences], dtype=torch.int32
    )


class _FixedEncoders(_TokenizingEncoders):
    """A DCT in place of the VAE. The instruction encoder trains, so it is in the denoiser."""

    def __init__(self, model: DiffSteScratchConfig) -> None:
        super().__init__(model, Tokenizer.from_file(str(SUBWORD_FILE)), model.text_tokens, 0)
        self.codec = DctCodec(model.luma_channels, model.chroma_channels)


get_fixed_encoders = functools.cache(_FixedEncoders)


class PretrainedEncoders(_TokenizingEncoders):
    """The base's VAE and CLIP, as diffusers' StableDiffusionInpaintPipeline uses them."""

    def __init__(
        self, model: DiffSteInpaintingConfig, length: int, device: str, precision: Precision
    ) -> None:
        from transformers import AutoTokenizer, CLIPTextModel  # Takes seconds to import.

        from stedit.models.vae import Vae, load_component

        directory = fetch_base(model.base, ENCODERS)
        dtype = DTYPES[precision]
        tokenizer = AutoTokenizer.from_pretrained(directory / "tokenizer")
        super().__init__(model, tokenizer.backend_tokenizer, length, tokenizer.pad_token_id)
        self.codec = Vae(directory / "vae", device, dtype)
        clip = load_component(CLIPTextModel, directory / "text_encoder", dtype=dtype)
        self._clip = clip.to(device)

    @torch.no_grad()
    def embed_prompts(self, batch: Sequence[TextPrompt]) -> tuple[Tensor, Tensor]:
        """Return CLIP states, (batch, length, width), and character IDs, (batch, longest + 1)."""
        subwords, characters = super().embed_prompts(batch)
        micro_batches = subwords.to(self._clip.device).split(TEXT_TOKENS_PER_PASS // self._length)
        hidden_states = torch.cat(
            [self._clip(ids).last_hidden_state.cpu() for ids in micro_batches]
        )
        return hidden_states.float(), characters
