"""Configs of Stable Diffusion's components, read without their weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict, PositiveInt

from stedit.errors import InputError
from stedit.models.component_configs import ClipConfig, ComponentConfig, VaeConfig
from stedit.storage.hub import read_settings

INPAINTING = "stable-diffusion-v1-5/stable-diffusion-inpainting"


class Layer(NamedTuple):
    """A residual block, and the transformer that may follow it."""

    level: int
    """Number of 2× downsamplings from the input resolution."""
    in_channels: int
    out_channels: int
    has_attention: bool


class UNetConfig(ComponentConfig):
    """The UNet's config.json. Undeclared keys are kept and passed to diffusers."""

    model_config = ConfigDict(extra="allow")

    in_channels: PositiveInt
    out_channels: PositiveInt
    block_out_channels: tuple[PositiveInt, ...]
    down_block_types: tuple[Literal["CrossAttnDownBlock2D", "DownBlock2D"], ...]
    layers_per_block: PositiveInt
    cross_attention_dim: PositiveInt
    mid_block_type: Literal["UNetMidBlock2DCrossAttn"] | None = "UNetMidBlock2DCrossAttn"
    addition_embed_type: None = None
    time_embedding_dim: PositiveInt | None = None

    def iterate_layers(self) -> Iterator[Layer]:
        """Yield the layers of the down blocks, the mid block and the up blocks, in order."""
        level_channels = self.block_out_channels
        attention_flags = ["Attn" in block_type for block_type in self.down_block_types]
        levels = list(zip(range(len(level_channels)), level_channels, attention_flags, strict=True))
        skip_channels = [level_channels[0]]
        for level, out_channels, has_attention in levels:
            for _ in range(self.layers_per_block):
                yield Layer(level, skip_channels[-1], out_channels, has_attention)
                skip_channels.append(out_channels)
            if level + 1 < len(level_channels):
                skip_channels.append(out_channels)  # The downsampler's output.
        if self.mid_block_type:
            for has_attention in (True, False):
                yield Layer(
                    len(level_channels) - 1, level_channels[-1], level_channels[-1], has_attention
                )
        previous_channels = level_channels[-1]
        for level, out_channels, has_attention in reversed(levels):
            for _ in range(self.layers_per_block + 1):
                yield Layer(
                    level, previous_channels + skip_channels.pop(), out_channels, has_attention
                )
                previous_channels = out_channels

    def iterate_resamplers(self) -> Iterator[tuple[int, int]]:
        """Yield the output level and the weight count of each downsampler and upsampler."""
        for level, out_channels in enumerate(self.block_out_channels):
            if level + 1 < len(self.block_out_channels):
                yield level + 1, 9 * out_channels**2
            if level:
                yield level - 1, 9 * out_channels**2


class DiffSteBaseConfig(NamedTuple):
    unet: UNetConfig
    vae: VaeConfig
    clip: ClipConfig

    @classmethod
    def read(cls, directory: Path) -> DiffSteBaseConfig:
        """Read the configs in `directory`; raise `InputError` if it is not an inpainting model."""
        unet = UNetConfig.read(directory / "unet")
        vae = VaeConfig.read(directory / "vae")
        clip = ClipConfig.read(directory / "text_encoder")
        scheduler = read_settings(directory / "scheduler" / "scheduler_config.json")
        requirements = {
            "in_channels": (unet.in_channels, 2 * vae.latent_channels + 1),
            "cross_attention_dim": (unet.cross_attention_dim, clip.hidden_size),
            "prediction_type": (scheduler.get("prediction_type", "epsilon"), "epsilon"),
            "VAE downsampling factor": (vae.downsampling_factor, min(vae.downsampling_factor, 8)),
        }
        for key, (actual, expected) in requirements.items():
            if actual != expected:
                raise InputError(
                    f"{directory} is not an inpainting model such as {INPAINTING}: it has "
                    f"{key}={actual}, expected {expected}"
                )
        return cls(unet, vae, clip)
