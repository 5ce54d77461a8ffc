"""The `ModelSpec` of the FLUX family."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stedit.config.model_schema import FluxFillConfig, FluxScratchConfig
from stedit.config.schema import TOKEN_PIXELS
from stedit.models.component_configs import TEXT_TOKENS_PER_PASS
from stedit.models.flux.component_configs import (
    FILL_DEV,
    FILL_DEV_CONFIG,
    FluxBaseConfig,
    LinearShape,
    TransformerConfig,
)
from stedit.models.spec import (
    ActivationSizes,
    DenoiserSize,
    EncoderSize,
    ModelSpec,
    check_extra,
    check_tokenizer,
)
from stedit.storage.hub import fetch_base

TRANSFORMER = "transformer"
ENCODERS = ("vae", "text_encoder", "text_encoder_2")
INPUT_LAYER = "x_embedder"
FIXED_TEXT_WIDTH = 64
FIXED_POOLED_WIDTH = 8
# Peak activation elements per token, in multiples of the layer's width; measured.
_BLOCK_FACTOR = 27
_BACKWARD_FACTOR = 8
_INFERENCE_FACTOR = 19
_T5_FACTOR = 16


@dataclass(frozen=True)
class FluxSpec(ModelSpec):
    model: FluxScratchConfig | FluxFillConfig

    @cached_property
    def base(self) -> FluxBaseConfig | None:
        if isinstance(self.model, FluxScratchConfig):
            return None
        is_fill_dev = self.model.base.partition("@")[0] == FILL_DEV
        return FILL_DEV_CONFIG if is_fill_dev else FluxBaseConfig.read(fetch_base(self.model.base))

    @cached_property
    def fill_config(self) -> TransformerConfig:
        """Return the transformer config without the prompt channels of the `channel` layout."""
        if isinstance(self.model, FluxScratchConfig):
            return _build_scratch_config(self.model)
        assert self.base
        return self.base.transformer

    @property
    def prompt_channels(self) -> int:
        return 2 * self.fill_config.packed_latent_channels if self.inputs.layout == "channel" else 0

    @property
    def transformer(self) -> TransformerConfig:
        """Return the transformer config, including the prompt channels."""
        in_channels = self.fill_config.in_channels + self.prompt_channels
        return self.fill_config.model_copy(update={"in_channels": in_channels})

    @property
    def grid(self) -> tuple[int, int]:
        token_size = 2 * self.base.vae.downsampling_factor if self.base else TOKEN_PIXELS
        width, height = self.inputs.image_size
        return height // token_size, width // token_size

    @property
    def text_tokens(self) -> int:
        return self.model.text_tokens

    def list_adapters(self) -> dict[str, tuple[LinearShape, int]]:
        """Return each LoRA target's shape and rank, by module name; empty if all weights train."""
        if isinstance(self.model, FluxScratchConfig) or self.model.lora_rank is None:
            return {}
        rank = self.model.lora_rank
        config = self.transformer
        # The prompt channels enter only through this adapter, so its rank must cover them.
        input_rank = max(rank, self.prompt_channels)
        input_adapter = LinearShape(config.in_channels, config.inner_dim), input_rank
        blocks = {name: (layer, rank) for name, layer in config.list_token_layers().items()}
        return {INPUT_LAYER: input_adapter} | blocks

    @cached_property
    def size(self) -> DenoiserSize:
        config = self.transformer
        lora_params = sum(rank * sum(layer) for layer, rank in self.list_adapters().values())
        layer_elements = self.sequence_length * config.inner_dim
        activations = ActivationSizes(
            training=layer_elements * (config.block_count * _BLOCK_FACTOR + _BACKWARD_FACTOR),
            # Checkpointing keeps each block's input, and one block's activations at a time.
            checkpointed=layer_elements * (config.block_count + _BLOCK_FACTOR + _BACKWARD_FACTOR),
            inference=layer_elements * _INFERENCE_FACTOR,
        )
        base_params = config.parameter_count
        return DenoiserSize(
            parameter_count=base_params + lora_params,
            trainable_count=lora_params or base_params,
            flops=config.estimate_flops(self.sequence_length),
            inner_dim=config.inner_dim,
            activations=activations,
        )

    def estimate_encoder_size(self, batch_size: int) -> EncoderSize:
        if self.base is None:
            return EncoderSize()
        vae = self.base.vae
        t5 = self.base.t5
        length = self.text_tokens
        pixel_count = math.prod(self.inputs.image_size)
        activations_per_token = _T5_FACTOR * t5.d_model + 4 * t5.num_heads * length
        t5_activations = min(batch_size * length, TEXT_TOKENS_PER_PASS) * activations_per_token
        return EncoderSize(
            parameter_count=vae.parameter_count + t5.parameter_count,
            peak_activations=max(
                vae.estimate_peak_activations(pixel_count, batch_size), t5_activations
            ),
            image_flops=vae.estimate_flops(pixel_count),
            text_flops=t5.estimate_flops(length),
        )

    @property
    def nearest_recipe(self) -> str:
        if isinstance(self.model, FluxScratchConfig):
            return "nano"
        if self.model.lora_rank:
            return "lora"
        return "fast" if self.inputs.is_aligned else "paper"

    def list_base_components(self, trained: bool) -> tuple[str, ...]:
        fully_finetuned = (
            trained and isinstance(self.model, FluxFillConfig) and not self.model.lora_rank
        )
        return ENCODERS if fully_finetuned else (*ENCODERS, TRANSFORMER)

    def dump_training_settings(self) -> dict[str, Any]:
        settings = super().dump_training_settings()
        if isinstance(self.model, FluxFillConfig):
            del settings["guidance"]
            settings["training_guidance"] = self.model.get_training_guidance()
        return settings

    def get_redundant_keys(self) -> set[str]:
        model = self.model
        if isinstance(model, FluxFillConfig) and model.get_training_guidance() == model.guidance:
            return {"training_guidance"}
        return set()

    def suggest_memory_savings(self) -> list[str]:
        return ["--recipe lora"] if self.base and not self.uses_lora else []

    def _check_layout(self, directory: Path) -> None:
        check_extra("a pretrained model", "peft")
        FluxBaseConfig.read(directory)
        check_tokenizer(directory / "tokenizer", "vocab.json", "merges.txt")
        check_tokenizer(directory / "tokenizer_2", "spiece.model")


def _build_scratch_config(model: FluxScratchConfig) -> TransformerConfig:
    packed_latent_channels = 4 * (model.luma_channels + 2 * model.chroma_channels)
    return TransformerConfig(
        in_channels=2 * packed_latent_channels + TOKEN_PIXELS**2,
        out_channels=packed_latent_channels,
        num_layers=model.double_blocks,
        num_single_layers=model.single_blocks,
        attention_head_dim=sum(model.rope_axes),
        num_attention_heads=model.heads,
        joint_attention_dim=FIXED_TEXT_WIDTH,
        pooled_projection_dim=FIXED_POOLED_WIDTH,
        axes_dims_rope=model.rope_axes,
    )
