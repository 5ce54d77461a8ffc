"""A fixed replacement for the VAE, with the same geometry: one latent per 8×8 pixels."""

import math
from collections.abc import Callable, Sequence

import torch
from einops import rearrange
from torch import Tensor

BLOCK = 8
_RGB_TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
# These bring the latents near unit scale. Whitening them would slow convergence.
_DC_SCALE = 5.0
_LUMA_SCALE = 1.5
_CHROMA_SCALE = 2.5


class DctCodec:
    """A codec that keeps each block's lowest DCT frequencies, like JPEG. Pixels are in [-1, 1]."""

    downsampling_factor = BLOCK

    def __init__(self, luma_channels: int, chroma_channels: int) -> None:
        position = torch.arange(BLOCK)
        cosines = torch.cos(math.pi * position[:, None] * (position + 0.5) / BLOCK)
        cosines /= cosines.norm(dim=1, keepdim=True)
        # Text has finer detail along the line than across it, so prefer horizontal frequencies.
        frequencies = sorted(
            ((row, column) for row in range(BLOCK) for column in range(BLOCK)),
            key=lambda frequency: (1.4 * frequency[0]) ** 2 + frequency[1] ** 2,
        )
        to_rgb = torch.linalg.inv(_RGB_TO_YCC)
        analysis = []
        synthesis = []
        for plane, channel_count in enumerate((luma_channels, chroma_channels, chroma_channels)):
            ac_scale = _LUMA_SCALE if plane == 0 else _CHROMA_SCALE
            for row, column in frequencies[:channel_count]:
                basis = torch.outer(cosines[row], cosines[column])[..., None]
                scale = _DC_SCALE if row == column == 0 else ac_scale
                analysis.append((basis * _RGB_TO_YCC[plane]).flatten() / scale)
                synthesis.append((basis * to_rgb[:, plane]).flatten() * scale)
        self._analysis = torch.stack(analysis, dim=1)
        self._synthesis = torch.stack(synthesis)
        self.latent_channels = len(analysis)

    def encode(self, pixels: Tensor, generators: Sequence[torch.Generator] = ()) -> Tensor:
        """Encode (batch, height, width, 3) `pixels` to (batch, channels, height/8, width/8)."""
        blocks = rearrange(pixels, "b (h y) (w x) rgb -> b h w (y x rgb)", y=BLOCK, x=BLOCK)
        return rearrange(blocks @ self._analysis, "b h w c -> b c h w")

    def decode(self, latents: Tensor) -> Tensor:
        """Decode (batch, channels, height/8, width/8) `latents` to (batch, height, width, 3)."""
        blocks = rearrange(latents, "b c h w -> b h w c") @ self._synthesis.to(latents.device)
        return rearrange(blocks, "b h w (y x rgb) -> b (h y) (w x) rgb", y=BLOCK, x=BLOCK)

    def get_differentiable_decoder(self) -> Callable[[Tensor], Tensor]:
        return self.decode
