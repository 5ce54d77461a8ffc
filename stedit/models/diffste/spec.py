"""The `ModelSpec` of the DiffSTE family."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stedit.config.model_schema import DiffSteInpaintingConfig, DiffSteScratchConfig
from stedit.config.schema import TOKEN_PIXELS
from stedit.models.diffste.component_configs import DiffSteBaseConfig, UNetConfig
from stedit.models.spec import (
    ActivationSizes,
    DenoiserSize,
    EncoderSize,
    ModelSpec,
    check_tokenizer,
)
from stedit.storage.hub import fetch_base

UNET = "unet"
ENCODERS = ("vae", "text_encoder")
SUBWORD_VOCAB_SIZE = 2048
"""Size of the instruction vocabulary of a model trained from scratch."""
FREQUENCY_COUNT = 8
"""Number of frequencies in the sinusoidal position embedding of a latent or a character."""
# Activations that a layer saves per position for the backward pass, in multiples of its width.
_RESIDUAL_ACTIVATION_FACTOR = 8
_TRANSFORMER_ACTIVATION_FACTOR = 36


@dataclass(frozen=True)
class DiffSteSpec(ModelSpec):
    model: DiffSteScratchConfig | DiffSteInpaintingConfig

    @cached_property
    def base(self) -> DiffSteBaseConfig | None:
        if isinstance(self.model, DiffSteScratchConfig):
            return None
        return DiffSteBaseConfig.read(fetch_base(self.model.base))

    @cached_property
    def unet(self) -> UNetConfig:
        if isinstance(self.model, DiffSteScratchConfig):
            return _build_scratch_config(self.model)
        assert self.base
        return self.base.unet

    @property
    def grid(self) -> tuple[int, int]:
        token_size = 2 * self.base.vae.downsampling_factor if self.base else TOKEN_PIXELS
        return self.inputs.height // token_size, self.inputs.width // token_size

    @cached_property
    def text_tokens(self) -> int:
        if isinstance(self.model, DiffSteScratchConfig):
            return self.model.text_tokens
        assert self.base
        return self.base.clip.max_position_embeddings

    @cached_property
    def size(self) -> DenoiserSize:
        """Estimate the size within a few percent, without biases, norms and the smallest layers."""
        unet = self.unet
        latent_count = 4 * math.prod(self.grid)
        first_level_channels = unet.block_out_channels[0]
        # The length and width of each sequence that the UNet cross-attends to.
        contexts = [(self.text_tokens, unet.cross_attention_dim)]
        if self.model.characters:
            contexts.append((self.model.longest + 1, self.model.character_width))
        time_embedding_dim = unet.time_embedding_dim or 4 * first_level_channels
        io_kernel_area = 9 if self.base else 1
        io_weight_count = (
            first_level_channels * (unet.in_channels + unet.out_channels) * io_kernel_area
        )
        parameter_count = io_weight_count + time_embedding_dim * (
            first_level_channels + time_embedding_dim
        )
        macs = latent_count * io_weight_count
        saved_activations = []
        checkpointed_inputs = 0
        for level, in_channels, out_channels, has_attention in unet.iterate_layers():
            position_count = latent_count // 4**level
            layer_weight_count = 9 * out_channels * (in_channels + out_channels)
            if in_channels != out_channels:
                layer_weight_count += in_channels * out_channels  # The 1×1 shortcut.
            activation_factor = _RESIDUAL_ACTIVATION_FACTOR
            checkpointed_inputs += position_count * in_channels
            if has_attention:
                layer_weight_count += (18 + 2 * len(contexts)) * out_channels**2
                for length, context_dim in contexts:
                    parameter_count += 2 * out_channels * context_dim
                    macs += 2 * out_channels * length * (context_dim + position_count)
                macs += 2 * out_channels * position_count**2
                activation_factor += _TRANSFORMER_ACTIVATION_FACTOR
                checkpointed_inputs += position_count * out_channels
            parameter_count += layer_weight_count + time_embedding_dim * out_channels
            macs += position_count * layer_weight_count
            saved_activations.append(position_count * out_channels * activation_factor)
        for level, weight_count in unet.iterate_resamplers():
            parameter_count += weight_count
            macs += latent_count // 4**level * weight_count
        # A base model's instruction encoder is the frozen CLIP.
        trainable_contexts = contexts[1:] if self.base else contexts
        for length, context_dim in trainable_contexts:
            parameter_count += 16 * context_dim**2
            macs += 16 * length * context_dim**2
        if self.base is None:
            parameter_count += SUBWORD_VOCAB_SIZE * unet.cross_attention_dim
        activations = ActivationSizes(
            training=sum(saved_activations),
            checkpointed=checkpointed_inputs + 2 * max(saved_activations),
            inference=checkpointed_inputs // 2 + max(saved_activations),
        )
        return DenoiserSize(
            parameter_count=parameter_count,
            trainable_count=parameter_count,
            flops=2 * macs,
            inner_dim=max(unet.block_out_channels),
            activations=activations,
        )

    def estimate_encoder_size(self, batch_size: int) -> EncoderSize:
        if self.base is None:
            return EncoderSize()
        vae = self.base.vae
        clip = self.base.clip
        pixel_count = math.prod(self.inputs.size)
        return EncoderSize(
            parameter_count=vae.parameter_count + clip.parameter_count,
            peak_activations=vae.estimate_peak_activations(pixel_count, batch_size),
            image_flops=vae.estimate_flops(pixel_count),
            text_flops=2 * self.text_tokens * clip.matrix_weight_count,
        )

    @property
    def nearest_recipe(self) -> str:
        return "diffste-nano" if isinstance(self.model, DiffSteScratchConfig) else "diffste"

    def list_base_components(self, trained: bool) -> tuple[str, ...]:
        return ENCODERS if trained else (*ENCODERS, UNET)

    def list_ablations(self) -> dict[str, list[str]]:
        """Return the overrides for the paper's Tables 3 and 4, by title."""
        return {
            "no characters": ["model.characters=false"],
            "no font": ["pretrain.prompts.instruction=color"],
            "no colour": ["pretrain.prompts.instruction=font"],
            "no font or colour": ["pretrain.prompts.instruction=plain"],
        }

    @property
    def sample_text(self) -> str:
        return max(self.model.alphabet, key=str.isalnum)

    def get_unsupported_reason(self, text: str) -> str | None:
        alphabet = self.model.alphabet
        max_length = self.model.longest
        if not text:
            return "this model cannot erase text: pass a non-empty text"
        if unknown := [character for character in text if character not in alphabet]:
            alphabet_preview = f"{alphabet[:100]}…" if len(alphabet) > 100 else alphabet
            return f"{unknown[0]!r} is not in this model's alphabet, which is {alphabet_preview}"
        if len(text) > max_length:
            return f"{text[:40]!r} has {len(text)} characters; this model's limit is {max_length}"
        return None

    def _check_layout(self, directory: Path) -> None:
        DiffSteBaseConfig.read(directory)
        check_tokenizer(directory / "tokenizer", "vocab.json", "merges.txt")


def _build_scratch_config(model: DiffSteScratchConfig) -> UNetConfig:
    channels = model.luma_channels + 2 * model.chroma_channels
    level_count = len(model.widths)
    settings = {
        "in_channels": 2 * channels + 1 + 3 * FREQUENCY_COUNT,
        "out_channels": channels + max(model.luma_channels, model.chroma_channels) + 3,
        "block_out_channels": model.widths,
        "down_block_types": ["CrossAttnDownBlock2D"] * level_count,
        "up_block_types": ["CrossAttnUpBlock2D"] * level_count,
        "mid_block_type": None,
        "layers_per_block": model.layers,
        "cross_attention_dim": model.instruction_width,
        "attention_head_dim": model.heads,  # diffusers' name for the head count.
        "time_embedding_dim": model.widths[0],
        "norm_num_groups": 4,
        "use_linear_projection": True,
        "conv_in_kernel": 1,
        "conv_out_kernel": 1,
    }
    return UNetConfig.model_validate(settings)
