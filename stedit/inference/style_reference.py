"""Synthetic style references, for passes that cannot use their own region as the reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from stedit.imaging.arrays import Pixels
from stedit.imaging.compositing import measure_edge_width
from stedit.imaging.conditioning import StyleReference, create_plain_style
from stedit.imaging.foreground import find_foreground
from stedit.imaging.glyphs import NormalizedBox, render_glyph_strip
from stedit.imaging.region import Region
from stedit.imaging.text_lines import TextLine, get_subregion, get_word_region, rectify_region
from stedit.imaging.text_rendering import RenderedText
from stedit.imaging.window import get_image_size, resize_image
from stedit.inference.request import Target

_EDGE_WIDTH_PER_SIGMA = 3.5
_TEXT_HEIGHT_FRACTION = 0.72
"""The text height as a fraction of a style reference's height."""
_RELATIVE_FONT_WIDTH = 0.8
"""The width of a typical font relative to the glyph font."""


@dataclass(frozen=True, eq=False)
class StyleReferenceFactory:
    """A factory of style references for the passes of one edit."""

    image: Pixels
    region: Region
    text_lines: Sequence[TextLine]
    target: Target

    def create_reference(
        self, text_box: NormalizedBox, rendered_text: RenderedText
    ) -> StyleReference:
        """Return a style reference about as long as `rendered_text`, for a pass at `text_box`.

        It has the background color at `text_box`. The model sees the reference and the glyph at the
        same width, so a different character count would change the stroke weight.
        """
        change = self.target.change
        aspect = max(_TEXT_HEIGHT_FRACTION * _RELATIVE_FONT_WIDTH * rendered_text.aspect, 1.5)
        source_region = self._find_nearest_words(text_box, aspect)
        if source_region and not (self.target.style or change.color or change.font):
            pixels = rectify_region(self.image, source_region)
        else:
            pixels = self._synthesize_pixels(text_box, rendered_text, source_region)
        return _create_style_reference(_tile_to_aspect(pixels, aspect))

    def _find_nearest_words(self, text_box: NormalizedBox, aspect: float) -> Region | None:
        """Return the region of the source words nearest to `text_box`, or None without text."""
        if not self.text_lines:
            return None
        center_x = (text_box.left + text_box.right) / 2
        center_y = (text_box.top + text_box.bottom) / 2
        nearest_line = min(
            self.text_lines,
            key=lambda line: abs(line.bounds.top + line.bounds.bottom - 2 * center_y),
        )
        return get_word_region(self.region, nearest_line, aspect, center_x)

    def _synthesize_pixels(
        self, text_box: NormalizedBox, rendered_text: RenderedText, source_region: Region | None
    ) -> Pixels:
        """Return text in the requested style, color and font, on the background at `text_box`."""
        change = self.target.change
        padded_box = text_box.add_padding(0, 0.1 * text_box.height)
        background_region = get_subregion(self.region, padded_box) or self.region
        background = _estimate_background_color(self.image, background_region)
        if self.target.style:
            style = self.target.style
        elif source_region:
            style = StyleReference(self.image, source_region)
        else:
            style = create_plain_style(background)
        height = round(text_box.height * self.region.extent[1] / _TEXT_HEIGHT_FRACTION)
        height = min(max(height, 12), 512)
        glyphs = rendered_text if change.font else None
        coverage, foreground = _extract_foreground(style, height, glyphs)
        if change.color is not None:
            foreground = np.array(change.color)
        return background + (foreground - background) * coverage[..., None] + 0.5


def _estimate_background_color(image: Pixels, region: Region) -> Pixels:
    """Return the median RGB color of the non-text pixels in `region`."""
    coverage = find_foreground(image, region).mask
    rectified = resize_image(rectify_region(image, region), get_image_size(coverage))
    return np.median(rectified[~coverage], axis=0)


def _extract_foreground(
    style: StyleReference, height: int, rendered_text: RenderedText | None
) -> tuple[Pixels, Pixels]:
    """Return the coverage, of shape (`height`, width), and the RGB colors of `style`'s text.

    If `rendered_text` is given, it replaces the glyph shapes and the color is uniform.
    """
    rectified = rectify_region(style.image, style.region).astype(np.float32)
    text_color = find_foreground(style.image, style.region).color
    background_color = _estimate_background_color(style.image, style.region)
    contrast = np.linalg.norm(text_color - background_color) + 1e-3
    intensity = (np.linalg.norm(rectified - background_color, axis=2) / contrast).astype(np.float32)
    if rendered_text:
        edge_width = measure_edge_width(intensity, np.ones(intensity.shape, bool))[0]
        width = round(_TEXT_HEIGHT_FRACTION * height * rendered_text.aspect)
        width = min(max(width, height), 12 * height)
        coverage = render_glyph_strip(rendered_text, (width, height))[..., 0] / 255
        return cv2.GaussianBlur(coverage, (0, 0), edge_width / _EDGE_WIDTH_PER_SIGMA), text_color
    scale = height / len(rectified)
    size = max(4, round(scale * rectified.shape[1])), height
    intensity = resize_image(intensity, size)
    # Increase the contrast, to undo the blur of upscaling and remove the background texture.
    coverage = np.clip(0.5 + (intensity - 0.5) * 1.3 * max(scale, 1), 0, 1)
    return coverage, np.where(intensity[..., None] > 0.9, resize_image(rectified, size), text_color)


def _tile_to_aspect(image: Pixels, aspect: float) -> Pixels:
    """Crop or tile `image` horizontally, so that width / height is approximately `aspect`."""
    height, width = image.shape[:2]
    target_width = round(aspect * height)
    if 0.8 < width / target_width < 1.25:
        return image
    return np.tile(image, (1, target_width // width + 1, 1))[:, :target_width]


def _create_style_reference(pixels: Pixels) -> StyleReference:
    size = get_image_size(pixels)
    region = Region.from_box((0, 0, *size), size)
    return StyleReference(pixels.clip(0, 255).astype(np.uint8), region, has_same_background=True)
