"""TextFlux's editing and training procedures, implemented on stock diffusers and DeepSpeed."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from diffusers import FluxFillPipeline
from PIL import Image, ImageDraw, ImageFont
from torch.nn.functional import linear, mse_loss

from stedit.config.schema import TrainConfig
from stedit.imaging.fonts import resolve_font_path
from stedit.models.flux.component_configs import FluxBaseConfig

STEP_COUNT = 30
TEXT_TOKENS = 512
GUIDANCE = 30.0
_TASK = "Write the text of the strip in the marked region."


class Job(NamedTuple):
    image: Image.Image
    box: tuple[int, int, int, int]
    text: str


def get_strip_height(width: int) -> int:
    return 16 * round(0.156 * width / 16)


def estimate_flops(base_config: FluxBaseConfig, side: int, strip: int, pass_count: int) -> int:
    """Return the FLOPs for a square image. Editing adds a VAE decode, counted as two encodes."""
    pixels = side * (side + strip)
    encode_count = 4 if pass_count == STEP_COUNT else 2
    network = pass_count * base_config.transformer.estimate_flops(pixels // 256 + TEXT_TOKENS)
    return (
        network
        + encode_count * base_config.vae.estimate_flops(pixels)
        + base_config.t5.estimate_flops(TEXT_TOKENS)
    )


def build_canvas(job: Job, strip: int) -> tuple[Image.Image, Image.Image]:
    """Return the canvas (the image above a glyph strip `strip` pixels high) and its mask."""
    width, height = job.image.size
    canvas, mask = (Image.new(mode, (width, height + strip)) for mode in ("RGB", "L"))
    canvas.paste(job.image)
    font = ImageFont.truetype(resolve_font_path("DejaVuSans"), strip * 0.7)
    ImageDraw.Draw(canvas).text((width / 2, height + strip / 2), job.text, "white", font, "mm")
    mask.paste(255, job.box)
    return canvas, mask


def edit_image(pipeline: FluxFillPipeline, job: Job, strip: int) -> Image.Image:
    canvas, mask = build_canvas(job, strip)
    [edited] = pipeline(
        prompt=_TASK,
        prompt_2=job.text,
        image=canvas,
        mask_image=mask,
        width=canvas.width,
        height=canvas.height,
        num_inference_steps=STEP_COUNT,
        guidance_scale=GUIDANCE,
        max_sequence_length=TEXT_TOKENS,
    ).images
    return edited.crop((0, 0, *job.image.size))


class Trainer:
    """Trainer with micro-batch size 1 that runs the encoders inside the step.

    `train` sets the global batch size.
    """

    def __init__(self, pipeline: FluxFillPipeline, train: TrainConfig) -> None:
        import deepspeed
        from bitsandbytes.optim import AdamW8bit

        self._pipeline = pipeline
        network = pipeline.transformer.train()
        if train.activation_checkpointing:
            network.enable_gradient_checkpointing()
        # bitsandbytes cannot count the weights of all blocks as one group.
        groups: dict[str, list[torch.Tensor]] = {}
        for name, weight in network.named_parameters():
            block = ".".join(name.split(".")[:2]) if "blocks" in name else ""
            groups.setdefault(block, []).append(weight)
        optimizer = AdamW8bit([{"params": x} for x in groups.values()], train.learning_rate)
        config = {
            "train_batch_size": train.batch_size,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": train.gradient_clip,
            "bf16": {"enabled": train.precision == "bf16"},
            "zero_optimization": {"stage": 2},
            "zero_allow_untested_optimizer": True,
        }
        self.engine = deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]

    def preprocess_job(self, job: Job, strip: int) -> tuple[torch.Tensor, torch.Tensor, str]:
        """Return the pixels, mask and text that TextFlux's data loader would yield."""
        canvas, mask = build_canvas(job, strip)
        pipeline = self._pipeline
        pixels = pipeline.image_processor.preprocess(canvas)
        return pixels, pipeline.mask_processor.preprocess(mask), job.text

    # A ZeRO-3 engine beside it may have replaced that function for the whole process.
    @patch("torch.nn.functional.linear", linear)
    def run_step(self, batch: Sequence[tuple[torch.Tensor, torch.Tensor, str]]) -> None:
        for pixels, mask, text in batch:
            inputs, velocity = self._encode_sample(pixels, mask, text)
            self.engine.backward(mse_loss(self.engine(**inputs).sample.float(), velocity.float()))
            self.engine.step()

    @torch.no_grad()
    def _encode_sample(
        self, pixels: torch.Tensor, mask: torch.Tensor, text: str
    ) -> tuple[dict[str, Any], torch.Tensor]:
        pipeline = self._pipeline
        device = self.engine.device
        dtype = pipeline.vae.dtype
        pixels = pixels.to(device, dtype)
        mask = mask.to(device, dtype)
        height, width = mask.shape[2:]
        prompt_embeds, pooled, text_ids = pipeline.encode_prompt(
            _TASK, text, device, max_sequence_length=TEXT_TOKENS
        )
        latents = pipeline._encode_vae_image(pixels, None)
        target = pipeline._pack_latents(latents, *latents.shape)
        packed_mask, masked = pipeline.prepare_mask_latents(
            mask, pixels * (1 - mask), 1, latents.shape[1], 1, height, width, dtype, device, None
        )
        noise = torch.randn_like(target)
        t = torch.randn(1, device=device).sigmoid()
        noisy_latents = target.lerp(noise, t.to(dtype))
        image_ids = pipeline._prepare_latent_image_ids(1, height // 16, width // 16, device, dtype)
        inputs = {
            "hidden_states": torch.cat([noisy_latents, masked, packed_mask], dim=2),
            "encoder_hidden_states": prompt_embeds,
            "pooled_projections": pooled,
            "timestep": t,
            "guidance": torch.full_like(t, GUIDANCE),
            "txt_ids": text_ids,
            "img_ids": image_ids,
        }
        return inputs, noise - target
