"""Conversion between images and latent tokens, in each input layout.

It needs no denoiser, so it can run in Ray Data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from stedit.config.schema import InputsConfig
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import ConditioningImages, TextPrompt
from stedit.models.color_normalization import PLAIN, ColorNormalization
from stedit.models.frozen_encoders import FrozenEncoders


class Condition(NamedTuple):
    """The conditioning c of the paper's Eq. 2, for a batch."""

    latents: Tensor
    """Masked image latents, shape (batch, tokens, channels).

    In the `channel` layout, the glyph and style latents follow on the channel axis.
    """
    mask: Tensor
    """Inpainting mask, shape (batch, tokens, pixels per token)."""
    text: Tensor
    """T5 embeddings for FLUX; the instruction for DiffSTE. See `FrozenEncoders.embed_prompts`."""
    text_2: Tensor
    """The pooled CLIP embedding for FLUX; character IDs for DiffSTE."""


def pack_latents(latents: Tensor) -> Tensor:
    """Pack (batch, C, H, W) latents into 2×2 patch tokens, shape (batch, H/2 * W/2, 4 * C)."""
    return rearrange(latents, "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2)


def unpack_latents(tokens: Tensor, column_count: int) -> Tensor:
    """Invert `pack_latents` for a grid `column_count` tokens wide; return (batch, C, H, W)."""
    return rearrange(tokens, "b (h w) (c y x) -> b c (h y) (w x)", w=column_count, y=2, x=2)


class BatchEncoder:
    """Encoder and decoder for one batch of `ConditioningImages`.

    Each sample has one seeded generator, so random values depend on the order of the calls.
    """

    def __init__(
        self,
        batch: Sequence[ConditioningImages],
        seeds: Sequence[int],
        inputs: InputsConfig,
        encoders: FrozenEncoders,
    ) -> None:
        self._batch = batch
        self._inputs = inputs
        self._encoders = encoders
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        normalize_colors = encoders.normalizes_colors and inputs.is_aligned
        self._normalizations = [
            ColorNormalization.from_images(images) if normalize_colors else PLAIN
            for images in batch
        ]
        width, height = inputs.image_size
        codec = encoders.codec
        self._latent_shape = (
            codec.latent_channels,
            height // codec.downsampling_factor,
            width // codec.downsampling_factor,
        )

    def encode_condition(self) -> Condition:
        """Encode the batch's masked images, prompt images, masks and texts."""
        inpaint_masks = torch.from_numpy(np.stack([images.inpaint_mask for images in self._batch]))
        scenes = _normalize_images([images.masked for images in self._batch], self._normalizations)
        scenes *= ~inpaint_masks[..., None]
        if self._inputs.layout == "canvas":
            inpaint_masks = pad(inpaint_masks, (0, 0, 0, 2 * self._inputs.prompt_size[1]))
            latents = self._encode_tokens(self._build_canvas(scenes))
        elif self._inputs.layout == "plain":
            latents = self._encode_tokens(scenes)
        else:
            masked = self._encode_tokens(scenes)
            # A disabled prompt is all zeros: VAE-encoded gray would train its input weights.
            prompts = [
                masked * 0 if prompt is None else self._encode_tokens(prompt)
                for prompt in self._normalize_prompts()
            ]
            latents = torch.cat([masked, *prompts], dim=2)
        block = self._encoders.codec.downsampling_factor
        mask_planes = rearrange(inpaint_masks, "b (h y) (w x) -> b (y x) h w", y=block, x=block)
        text, text_2 = self._encoders.embed_prompts([images.text_prompt for images in self._batch])
        return Condition(latents, pack_latents(mask_planes), text, text_2)

    def drop_text(self, condition: Condition) -> Condition:
        """Return `condition` with an empty text: the unconditional input for guidance."""
        embeddings = self._encoders.embed_prompts([TextPrompt()])
        text, text_2 = (x.expand(len(self._batch), *x.shape[1:]) for x in embeddings)
        return Condition(condition.latents, condition.mask, text, text_2)

    def encode_scenes(self, scenes: Sequence[Pixels]) -> Tensor:
        """Encode unmasked `scenes` (targets or sources), already cropped to the batch's windows.

        Each scene has shape (height, width, 3); the result has shape (batch, tokens, channels).
        """
        pixels = _normalize_images(scenes, self._normalizations)
        if self._inputs.layout == "canvas":
            pixels = self._build_canvas(pixels)
        return self._encode_tokens(pixels)

    def sample_noise(self) -> Tensor:
        """Return the initial noise of FluxFillPipeline, shape (batch, tokens, channels).

        It is each generator's second sample; the pipeline uses the first to encode the source.
        """
        samples = [
            [torch.randn(self._latent_shape, generator=generator) for _ in range(2)]
            for generator in self._generators
        ]
        return pack_latents(torch.stack([second for _, second in samples]))

    def decode_scenes(self, tokens: Tensor) -> list[Pixels]:
        """Invert `latents`: decode `tokens`, shape (batch, tokens, channels), to float images.

        Each image has shape (height, width, 3); the prompt strips of a canvas are cropped off.
        """
        pixels = self._encoders.codec.decode(unpack_latents(tokens, self._latent_shape[2] // 2))
        return [
            normalization.denormalize_pixels(scene[: self._inputs.height].numpy())
            for scene, normalization in zip(pixels, self._normalizations, strict=True)
        ]

    def get_color_matrices(self) -> Tensor:
        """Return each sample's affine map from decoded pixels to RGB, shape (batch, 3, 4)."""
        matrices = [normalization.inverse_matrix for normalization in self._normalizations]
        return torch.from_numpy(np.stack(matrices))

    def _encode_tokens(self, pixels: Tensor) -> Tensor:
        """Encode (batch, height, width, 3) `pixels` to (batch, tokens, channels)."""
        return pack_latents(self._encoders.codec.encode(pixels, self._generators))

    def _build_canvas(self, scenes: Tensor) -> Tensor:
        """Append the prompt strips to `scenes`, shape (batch, height, width, 3), along the height.

        The strip of a disabled prompt is mid-gray.
        """
        gray = torch.zeros(len(self._batch), *self._inputs.prompt_size[::-1], 3)
        strips = [gray if prompt is None else prompt for prompt in self._normalize_prompts()]
        return torch.cat([scenes, *strips], dim=1)

    def _normalize_prompts(self) -> list[Tensor | None]:
        """Return the glyph and style images, each (batch, height, width, 3) or None if disabled."""
        glyphs = [images.glyph for images in self._batch if images.glyph is not None]
        styles = [images.style for images in self._batch if images.style is not None]
        return [
            _normalize_images(glyphs, [PLAIN] * len(glyphs)) if glyphs else None,
            _normalize_images(styles, self._normalizations) if styles else None,
        ]


def _normalize_images(
    images: Sequence[Pixels], normalizations: Sequence[ColorNormalization]
) -> Tensor:
    """Apply each image's normalization; return float32, shape (batch, height, width, 3)."""
    normalized = np.stack(images).astype(np.float32)
    for pixels, normalization in zip(normalized, normalizations, strict=True):
        cv2.transform(pixels, normalization.matrix, pixels)
    return torch.from_numpy(normalized)
