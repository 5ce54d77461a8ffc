"""Differentiable decoding of latent tokens to pixels, on the tokens' device."""

from einops import einsum, rearrange
from torch import Tensor

from stedit.config.schema import InputsConfig
from stedit.models.batch_encoder import unpack_latents
from stedit.models.frozen_encoders import Codec


class PixelDecoder:
    """A decoder that keeps neither the text encoders nor the codec's CUDA graphs in memory."""

    def __init__(self, codec: Codec, inputs: InputsConfig) -> None:
        self._decode_latents = codec.get_differentiable_decoder()
        self._block = codec.downsampling_factor
        self._height = inputs.height
        self._column_count = inputs.width // (2 * self._block)

    def decode_pixels(self, tokens: Tensor, color_matrices: Tensor) -> Tensor:
        """Return the scenes as RGB on the 0-255 scale, shape (batch, height, width, 3).

        `tokens` has shape (batch, tokens, channels). `color_matrices` are those of
        `BatchEncoder.get_color_matrices`.
        """
        pixels = self._decode_latents(unpack_latents(tokens, self._column_count))
        scenes = pixels[:, : self._height]
        matrices = color_matrices.to(scenes)
        offsets = matrices[:, None, None, :, 3]
        return einsum(scenes, matrices[..., :3], "b h w c, b rgb c -> b h w rgb") + offsets

    def unpack_mask(self, mask: Tensor) -> Tensor:
        """Return a `Condition.mask` as the scene's mask, shape (batch, height, width)."""
        planes = unpack_latents(mask, self._column_count)
        pixels = rearrange(planes, "b (y x) h w -> b (h y) (w x)", y=self._block)
        return pixels[:, : self._height]
