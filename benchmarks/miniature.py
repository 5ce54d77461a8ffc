"""A base model of the real classes with random weights, to test a run without the real one.

python -m benchmarks.miniature DIRECTORY [--diffste]
"""

import string
from pathlib import Path
from typing import Any

import torch
import typer
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    FlowMatchEulerDiscreteScheduler,
    FluxFillPipeline,
    FluxTransformer2DModel,
    StableDiffusionInpaintPipeline,
    UNet2DConditionModel,
)
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

from stedit.models.component_configs import VaeConfig
from stedit.models.flux.component_configs import FluxBaseConfig, T5EncoderConfig, TransformerConfig

MINIATURE = FluxBaseConfig(
    TransformerConfig(
        in_channels=384,
        out_channels=64,
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=16,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    ),
    VaeConfig(block_out_channels=(8, 8, 16, 16), layers_per_block=1, latent_channels=16),
    T5EncoderConfig(
        vocab_size=256,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_heads=4,
        num_layers=2,
        feed_forward_proj="gated-gelu",
    ),
)
_LETTERS = string.ascii_letters + string.digits + string.punctuation


def create_random_vae(vae_config: VaeConfig, shift: float | None = 0.1159) -> AutoencoderKL:
    level_count = len(vae_config.block_out_channels)
    return AutoencoderKL(
        **vae_config.model_dump(),
        down_block_types=["DownEncoderBlock2D"] * level_count,
        up_block_types=["UpDecoderBlock2D"] * level_count,
        norm_num_groups=vae_config.block_out_channels[0] // 4,
        scaling_factor=0.3611,
        shift_factor=shift,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def _create_random_clip(width: int) -> dict[str, Any]:
    special_tokens = ["<|startoftext|>", "<|endoftext|>"]
    words = [*_LETTERS, *(f"{letter}</w>" for letter in _LETTERS), *special_tokens]
    clip = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
    )
    tokenizer = CLIPTokenizer({word: n for n, word in enumerate(words)}, [], model_max_length=77)
    return {"text_encoder": CLIPTextModel(clip).eval(), "tokenizer": tokenizer}


def create_random_pipeline(
    base_config: FluxBaseConfig = MINIATURE, seed: int = 0
) -> FluxFillPipeline:
    torch.manual_seed(seed)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *_LETTERS]
    return FluxFillPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=create_random_vae(base_config.vae).eval(),
        **_create_random_clip(base_config.transformer.pooled_projection_dim),
        text_encoder_2=T5EncoderModel(T5Config(**base_config.t5.model_dump())).eval(),
        tokenizer_2=T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0),
        transformer=FluxTransformer2DModel(**base_config.transformer.model_dump()).eval(),
    )


def create_random_inpainting_pipeline() -> StableDiffusionInpaintPipeline:
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=8,
        in_channels=9,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
    )
    scheduler = DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", None, False, steps_offset=1)
    vae = create_random_vae(MINIATURE.vae.model_copy(update={"latent_channels": 4}), shift=None)
    return StableDiffusionInpaintPipeline(
        vae=vae.eval(),
        unet=unet.eval(),
        scheduler=scheduler,
        **_create_random_clip(16),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def main(directory: Path, diffste: bool = False) -> None:
    if diffste:
        # Named as in Stable Diffusion's own repository.
        create_random_inpainting_pipeline().save_pretrained(directory, variant="fp16")
    else:
        # Small shards, because FLUX's transformer and T5 come in several files too.
        create_random_pipeline().save_pretrained(directory, max_shard_size="100KB")
    print(f"Saved {directory}")


if __name__ == "__main__":
    typer.run(main)
