"""The VAE of a base model, and the loader for its pretrained components."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import AutoencoderKL
from einops import rearrange
from torch import Tensor

from stedit.errors import InputError
from stedit.models.component_configs import VaeConfig
from stedit.models.cuda_graphs import CudaGraphRunner
from stedit.storage.hub import get_weight_variant

transformers.logging.disable_progress_bar()
diffusers.logging.disable_progress_bar()


class Vae:
    """A `Codec` around diffusers' `AutoencoderKL`."""

    def __init__(self, directory: Path, device: str, dtype: torch.dtype) -> None:
        self._device = device
        self._config = VaeConfig.read(directory)
        self.downsampling_factor = self._config.downsampling_factor
        self.latent_channels = self._config.latent_channels
        vae = load_component(AutoencoderKL, directory, torch_dtype=dtype).to(device)
        scale = self._scale = vae.config.scaling_factor
        shift = self._shift = vae.config.shift_factor or 0.0

        def encode_posterior(pixels: Tensor) -> Tensor:
            distribution = vae.encode(rearrange(pixels, "b h w c -> b c h w").to(dtype)).latent_dist
            return torch.stack([distribution.mean, distribution.std], dim=1).float()

        def decode_pixels(latents: Tensor) -> Tensor:
            unscaled = latents / scale + shift
            pixels = vae.decode(unscaled.to(dtype, memory_format=torch.channels_last)).sample
            return rearrange(pixels.float().clamp(-1, 1), "b c h w -> b h w c").contiguous()

        self._encode_posterior = CudaGraphRunner(encode_posterior)
        self._differentiable_decoder = decode_pixels
        self._decode_pixels = CudaGraphRunner(decode_pixels)

    def encode(self, pixels: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """Sample (batch, channels, height/block, width/block) latents from the posterior.

        `pixels` has shape (batch, height, width, 3). The noise is sampled on the CPU, so that it is
        the same on any device.
        """
        pixel_count = pixels[0, ..., 0].numel()
        mean, std = self._run_micro_batches(self._encode_posterior, pixels, pixel_count).unbind(1)
        noise = torch.stack(
            [torch.randn(mean.shape[1:], generator=generator) for generator in generators]
        )
        return (mean + std * noise - self._shift) * self._scale

    def decode(self, latents: Tensor) -> Tensor:
        """Decode (batch, channels, height/block, width/block) to (batch, height, width, 3)."""
        pixel_count = latents[0, 0].numel() * self.downsampling_factor**2
        return self._run_micro_batches(self._decode_pixels, latents, pixel_count)

    def get_differentiable_decoder(self) -> Callable[[Tensor], Tensor]:
        return self._differentiable_decoder

    def _run_micro_batches(
        self, network: CudaGraphRunner, batch: Tensor, pixel_count: int
    ) -> Tensor:
        micro_batches = batch.to(self._device).split(self._config.get_micro_batch_size(pixel_count))
        return torch.cat([network(micro_batch) for micro_batch in micro_batches]).cpu()


def load_component(model_class: Any, directory: Path, **options: Any) -> Any:
    """Load a frozen `model_class` from `directory`; raise `InputError` if a weight is missing.

    diffusers and transformers would only warn, and leave that weight random.
    """
    options |= {"variant": get_weight_variant(directory)}
    network, loading_info = model_class.from_pretrained(
        directory, use_safetensors=True, local_files_only=True, output_loading_info=True, **options
    )
    meta_names = [name for name, weight in network.named_parameters() if weight.is_meta]
    if missing := [*loading_info["missing_keys"], *meta_names]:
        raise InputError(f"{directory} is missing weights, such as {min(missing)}")
    return network.requires_grad_(False)
