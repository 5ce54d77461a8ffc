"""The glyph prompt: text rendered white on black, and its layout in a region."""

from typing import NamedTuple

import cv2
import numpy as np

from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.region import get_box_corners
from stedit.imaging.text_rendering import RenderedText
from stedit.imaging.window import (
    compute_homography,
    get_image_size,
    resample_image,
    transform_points,
)

_MAX_WIDTH_SCALE = 1.2
_PREFERRED_MIN_WIDTH_SCALE = 0.75
_HEIGHT_REDUCTION_THRESHOLD = 0.4
"""Text that is compressed below this fraction of its natural width also loses height."""
_HORIZONTAL_MARGIN = 0.02


class NormalizedBox(NamedTuple):
    """A box in fractions of a region's quadrilateral, `Region.quad`."""

    left: float = 0.04
    top: float = 0.14
    right: float = 0.96
    bottom: float = 0.86

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def add_padding(self, pad_x: float, pad_y: float) -> NormalizedBox:
        """Return the box expanded on each side, by `pad_x` horizontally and `pad_y` vertically."""
        return NormalizedBox(
            self.left - pad_x, self.top - pad_y, self.right + pad_x, self.bottom + pad_y
        )

    def relative_to_box(self, outer: NormalizedBox) -> NormalizedBox:
        """Return this box in fractions of `outer`."""
        offsets = np.subtract(self, outer[:2] * 2)
        fractions = offsets / ((outer.width, outer.height) * 2)
        return NormalizedBox(*fractions.tolist())

    def get_corners(self, quad: Points) -> Points:
        """Return the box's corners in pixels, shape (4, 2), for a region with corners `quad`."""
        to_image = compute_homography(get_box_corners(0, 0, 1, 1), quad)
        return transform_points(to_image, get_box_corners(*self))


def fit_text_box(
    text_aspect: float, text_box: NormalizedBox, region_aspect: float
) -> NormalizedBox:
    """Return the box nearest to `text_box` that holds new text with limited distortion.

    `text_aspect` and `region_aspect` are width over height.
    """
    height = text_box.height
    natural_width = text_aspect * height / region_aspect
    width = min(text_box.width, _MAX_WIDTH_SCALE * natural_width)
    width = min(max(width, _PREFERRED_MIN_WIDTH_SCALE * natural_width), 1 - 2 * _HORIZONTAL_MARGIN)
    height *= min(1.0, width / natural_width / _HEIGHT_REDUCTION_THRESHOLD) ** 0.5
    left = (text_box.left + text_box.right - width) / 2
    left = min(max(left, _HORIZONTAL_MARGIN), 1 - _HORIZONTAL_MARGIN - width)
    top = (text_box.top + text_box.bottom - height) / 2
    return NormalizedBox(left, top, left + width, top + height)


def warp_to_quad(image: Pixels, corners: Points, size: tuple[int, int]) -> Pixels:
    """Return a black image of `size` with `image` warped onto the quadrilateral `corners`."""
    to_image = compute_homography(corners, get_box_corners(0, 0, *get_image_size(image)))
    return resample_image(image, to_image, size, cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)


def render_glyph_prompt(
    rendered_text: RenderedText | None, text_box: NormalizedBox, quad: Points, size: tuple[int, int]
) -> Pixels:
    """Return I_g: an RGB image of `size` with the text in `text_box` of the region at `quad`."""
    if rendered_text is None:
        return np.zeros((size[1], size[0], 3), np.uint8)
    coverage = warp_to_quad(rendered_text.coverage, text_box.get_corners(quad), size)
    return cv2.cvtColor(coverage, cv2.COLOR_GRAY2RGB)


def render_glyph_strip(rendered_text: RenderedText | None, size: tuple[int, int]) -> Pixels:
    """Return an unaligned I_g: the text centered in an RGB image of `size`."""
    text_box = NormalizedBox()
    if rendered_text:
        text_box = fit_text_box(rendered_text.aspect, text_box, size[0] / size[1])
    return render_glyph_prompt(rendered_text, text_box, get_box_corners(0, 0, *size), size)
