"""Removing a region's old text before a model or the compositor can see it.

A `Redaction` depends on the discarded pixels only through the lines' bounds, the background
polynomial, four scalars (texture, grain, contrast and sharpness) and one `TextStyle` per line.
Edits work from it alone.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.background import BackgroundModel, fit_background
from stedit.imaging.compositing import generate_grain, measure_grain
from stedit.imaging.erase_mask import compute_erase_mask
from stedit.imaging.inpainting import inpaint_region
from stedit.imaging.placeholder import draw_placeholder, measure_sharpness, measure_text_style
from stedit.imaging.region import Box, Region
from stedit.imaging.text_lines import TextLine, find_text_lines
from stedit.imaging.window import get_image_size

_CONTEXT_MARGIN = 0.7
"""How far from the region texture is copied, in text heights."""


class Redaction(NamedTuple):
    """A region's erased and placeholder images. They and `mask` have the original image's size."""

    erased: Pixels
    """The image without the old text."""
    placeholder: Pixels
    """`erased` with placeholder letters in the old text's style."""
    mask: Mask
    """The discarded pixels."""
    text_lines: list[TextLine]


def redact_region(image: Pixels, region: Region) -> Redaction:
    """Erase the text in `region`, and draw its placeholder. `image` is not modified."""
    text_lines = find_text_lines(image, region)
    background = fit_background(image, region, text_lines)
    mask = np.zeros(image.shape[:2], bool)
    mask[region.bounds.slices] = compute_erase_mask(region, text_lines, background)
    erased = fill_background(image, region, mask, background, text_lines)
    placeholder = erased.copy()
    sharpness = measure_sharpness(image, region, background.window)
    for line, color in zip(text_lines, background.text_colors, strict=True):
        if style := measure_text_style(background, line, color):
            draw_placeholder(placeholder, region, background.window, style, sharpness)
    return Redaction(erased, placeholder, mask, text_lines)


def fill_background(
    image: Pixels,
    region: Region,
    mask: Mask,
    background: BackgroundModel,
    text_lines: list[TextLine],
) -> Pixels:
    """Return a copy of `image` with synthetic background under `mask`, which is in `region`."""
    filled = image.copy()
    if not mask.any():
        return filled
    text_height = region.extent[1] * max((line.zone.height for line in text_lines), default=1)
    padding = math.ceil(_CONTEXT_MARGIN * text_height)
    box = Box.from_points(np.reshape(region.bounds, (2, 2)), get_image_size(image), padding)
    crop, crop_mask = filled[box.slices], mask[box.slices]
    prior = background.window.project_to_image(background.polynomial, box)
    inpainted = inpaint_region(crop, crop_mask, prior, background.text_contrast, text_height)
    inpainted += generate_grain(inpainted, crop_mask, measure_grain(crop, crop_mask), seed=0)
    cv2.copyTo(np.clip(inpainted + 0.5, 0, 255).astype(np.uint8), crop_mask.view(np.uint8), crop)
    return filled
