"""A base model's VAE, CLIP and T5, used as diffusers' FluxFillPipeline uses them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, CLIPTextModel, T5EncoderModel

from stedit.config.model_schema import FluxFillConfig
from stedit.config.schema import Precision
from stedit.imaging.conditioning import TextPrompt
from stedit.models.component_configs import TEXT_TOKENS_PER_PASS
from stedit.models.cuda_graphs import CudaGraphRunner
from stedit.models.flux.spec import ENCODERS
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.state_dict import DTYPES
from stedit.models.vae import Vae, load_component
from stedit.storage.hub import fetch_base


class PretrainedEncoders(FrozenEncoders):
    def __init__(self, model: FluxFillConfig, device: str, precision: Precision) -> None:
        directory = fetch_base(model.base, ENCODERS)
        dtype = DTYPES[precision]
        self._device = device
        self._text_tokens = model.text_tokens
        self.codec = Vae(directory / "vae", device, dtype)
        t5 = load_component(
            T5EncoderModel, directory / "text_encoder_2", dtype=dtype, device_map=device
        )
        self._t5 = CudaGraphRunner(lambda ids: t5(ids).last_hidden_state)
        self._tokenizer = AutoTokenizer.from_pretrained(directory / "tokenizer_2")

        # CLIP encodes only the fixed task prompt, so it is freed afterwards.
        clip = load_component(
            CLIPTextModel, directory / "text_encoder", dtype=dtype, device_map=device
        )
        length = clip.config.max_position_embeddings
        clip_tokenizer = AutoTokenizer.from_pretrained(directory / "tokenizer")
        ids = self._tokenize_texts(clip_tokenizer, [model.task], length)
        with torch.no_grad():
            self._pooled: Tensor = clip(ids).pooler_output.float().cpu()

    @torch.no_grad()
    def embed_prompts(self, batch: Sequence[TextPrompt]) -> tuple[Tensor, Tensor]:
        """Return T5 states, (batch, text_tokens, d_model), and pooled CLIP, (batch, width).

        FLUX was trained with T5 attending to its padding, so there is no attention mask.
        """
        ids = self._tokenize_texts(self._tokenizer, [text for text, _ in batch], self._text_tokens)
        micro_batches = ids.split(TEXT_TOKENS_PER_PASS // self._text_tokens)
        tokens = torch.cat([self._t5(micro_batch).cpu() for micro_batch in micro_batches])
        return tokens.float(), self._pooled.expand(len(batch), -1)

    def _tokenize_texts(self, tokenizer: Any, texts: list[str], length: int) -> Tensor:
        """Return the padded or truncated token IDs of `texts`, shape (batch, length)."""
        padded = tokenizer(texts, padding="max_length", max_length=length, truncation=True)
        return torch.tensor(padded.input_ids, device=self._device)
