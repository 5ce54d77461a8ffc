"""Colors, background textures and camera effects, which both images of a pair share."""

import colorsys
import functools
from dataclasses import dataclass
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from stedit.imaging.arrays import Pixels
from stedit.imaging.instructions import load_xkcd_colors
from stedit.imaging.loading import decode_rgb

type Color = NDArray[np.float32]
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def compute_luma(color: Color) -> float:
    return float(color @ _LUMA_WEIGHTS)


def sample_color(rng: Random) -> Color:
    """Return a random RGB color, shape (3,), with values from 0 to 255."""
    saturation = rng.choice([rng.uniform(0, 0.15), rng.random(), rng.uniform(0.6, 1)])
    value = rng.choice([rng.random(), rng.random(), rng.uniform(0.85, 1), rng.uniform(0, 0.3)])
    return 255 * np.array(colorsys.hsv_to_rgb(rng.random(), saturation, value), np.float32)


def sample_contrasting_color(rng: Random, reference: Color, min_contrast: float) -> Color:
    """Return a color whose luma differs from `reference` by `min_contrast` (below 120) or more."""
    while True:
        color = sample_color(rng)
        if rng.random() < 0.3:  # Faded print or dim light: blend towards the reference color.
            color = reference + (color - reference) * rng.uniform(0.25, 0.7)
        if abs(compute_luma(color) - compute_luma(reference)) >= min_contrast:
            return color


def sample_named_color(
    rng: Random, palette_size: int, background_color: Color
) -> tuple[str, Color]:
    """Return the name and RGB value of a color that contrasts with `background_color`.

    It is one of the `palette_size` most common XKCD colors.
    """
    names, colors = _load_palette(palette_size)
    contrasts = np.abs(colors @ _LUMA_WEIGHTS - compute_luma(background_color))
    index = rng.choice(np.flatnonzero(contrasts >= 60).tolist())
    return names[index], colors[index]


@functools.cache
def _load_palette(count: int) -> tuple[tuple[str, ...], NDArray[np.float32]]:
    names, colors = zip(*list(load_xkcd_colors().items())[:count], strict=True)
    return names, np.array(colors, np.float32)


def sample_background(rng: Random, color: Color, size: tuple[int, int], roughness: float) -> Pixels:
    """Return a float RGB background of `size` (width, height) that varies around `color`.

    It has uneven lighting and often blotches, grain or stripes, scaled by `roughness` in gray
    levels.
    """
    noise_rng = np.random.default_rng(rng.getrandbits(63))
    width, height = size

    def sample_noise_field(column_count: int, row_count: int, strength: float) -> Pixels:
        gray_noise = noise_rng.normal(0, 1, (row_count, column_count, 1))
        color_noise = noise_rng.normal(0, 0.3, (row_count, column_count, 3))
        coarse_noise = (strength * (gray_noise + color_noise)).astype(np.float32)
        return cv2.resize(coarse_noise, size, interpolation=cv2.INTER_CUBIC)

    lighting = sample_noise_field(
        rng.randint(1, 3), rng.randint(1, 2), roughness * rng.random() ** 2
    )
    pixels = lighting + color
    texture_choice = rng.random()
    strength = roughness * rng.uniform(0.15, 0.8)
    if texture_choice < 0.4:
        for cell_size in (rng.uniform(2, height / 3), rng.uniform(1.5, 5)):
            pixels += sample_noise_field(
                int(width / cell_size) + 2, int(height / cell_size) + 2, strength * rng.random()
            )
    elif texture_choice < 0.48:
        pixels += sample_noise_field(2, rng.randint(4, height), strength)
    elif texture_choice < 0.54:
        pixels += sample_noise_field(rng.randint(4, max(4, width // 2)), 2, strength)
    return pixels


def blend_color(pixels: Pixels, color: Color | Pixels, coverage: Pixels) -> Pixels:
    """Alpha-blend `color` over the float `pixels`, with `coverage` (0 to 1) as the alpha."""
    layer = color if color.ndim == 3 else cv2.add(np.zeros_like(pixels), (*color.tolist(), 0))
    return cv2.blendLinear(pixels, layer, 1 - coverage, coverage)


@dataclass(frozen=True, eq=False)
class TextPaint:
    """The fill color of text, and its optional outline, glow or shadow."""

    color: Color
    outline_color: Color | None
    """The color of an outline, glow or shadow. Its spread and offset are in text heights."""
    outline_spread: float
    outline_offset: tuple[float, float]

    @classmethod
    def sample(cls, rng: Random, color: Color) -> TextPaint:
        """Sample a style with the fill `color`, occasionally with a contrasting outline."""
        if rng.random() > 0.12:
            return cls(color, None, 0, (0, 0))
        offset = rng.choice([(0.0, 0.0), (rng.uniform(-0.06, 0.06), rng.uniform(0.02, 0.06))])
        outline_color = sample_contrasting_color(rng, color, 70)
        outline_spread = rng.uniform(0.02, 0.08)
        return cls(color, outline_color, outline_spread, offset)

    def paint_text(self, pixels: Pixels, coverage: Pixels, text_height: float) -> Pixels:
        """Return `pixels` with the text `coverage` blended in. `text_height` is in pixels."""
        if self.outline_color is not None:
            translation = np.column_stack(
                [np.eye(2), np.multiply(self.outline_offset, text_height)]
            )
            shifted = cv2.warpAffine(coverage, translation, coverage.shape[::-1])
            blurred = cv2.GaussianBlur(shifted, (0, 0), self.outline_spread * text_height)
            pixels = blend_color(pixels, self.outline_color, np.minimum(2 * blurred, 1))
        return blend_color(pixels, self.color, coverage)


@dataclass(frozen=True, eq=False)
class Camera:
    """Blur, sharpening, noise and JPEG compression, fixed so that a pair gets identical effects."""

    blur_sigma: float
    sharpening: float
    noise: Pixels
    jpeg_quality: int | None

    @classmethod
    def sample(
        cls, rng: Random, size: tuple[int, int], max_blur: float, max_noise: float
    ) -> Camera:
        """Sample the effects for an image of `size` (width, height).

        `max_blur` is a Gaussian sigma in pixels, and `max_noise` a standard deviation in gray
        levels.
        """
        grain = np.random.default_rng(rng.getrandbits(63)).standard_normal(size[::-1], np.float32)
        return cls(
            blur_sigma=max(0.2, max_blur * rng.random() ** 2),
            sharpening=rng.choice([0, rng.uniform(0.2, 1.0)]),
            noise=cv2.cvtColor(grain * (max_noise * rng.random() ** 2), cv2.COLOR_GRAY2RGB),
            jpeg_quality=rng.choice([None, rng.randint(70, 95), rng.randint(85, 98)]),
        )

    def apply_effects(self, scene: Pixels) -> Pixels:
        """Apply the effects to the float RGB `scene`, and return a uint8 image."""
        scene = cv2.GaussianBlur(scene, (0, 0), self.blur_sigma)
        if self.sharpening:  # Phones sharpen, which leaves a halo around every stroke.
            blurred = cv2.GaussianBlur(scene, (0, 0), 1 + self.blur_sigma)
            scene = cv2.addWeighted(scene, 1 + self.sharpening, blurred, -self.sharpening, 0)
        image = cv2.add(scene, self.noise, dtype=cv2.CV_8U)
        if self.jpeg_quality is None:
            return image
        jpeg = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality])
        return decode_rgb(jpeg[1])
