"""Metrics for whether text has the color and the font that an instruction specified."""

from collections.abc import Sequence

import cv2
import numpy as np

from stedit.imaging.arrays import Pixels
from stedit.imaging.foreground import Foreground, find_foreground, measure_text_bounds
from stedit.imaging.instructions import compute_color_distance, load_xkcd_colors
from stedit.imaging.region import Region
from stedit.imaging.text_rendering import render_text
from stedit.metrics.alignment import compute_dtw_distance
from stedit.metrics.foreground import find_foreground_pair

_MAX_COLOR_DISTANCE = 12
"""The largest CIEDE2000 distance that matches. A just-noticeable difference is about 2."""
_TEMPLATE_HEIGHT = 32
_COLUMNS_PER_LETTER = 24


def matches_color(
    image: Pixels, region: Region, color_name: str, reference: Pixels | None = None
) -> bool:
    """Return whether the text in `region` has the XKCD color `color_name`.

    `reference`, another image of the region, helps to separate the text from its background.
    """
    foreground = _segment_text(image, region, reference)
    distance = float(compute_color_distance(foreground.color, load_xkcd_colors()[color_name]))
    return not foreground.is_blank and distance <= _MAX_COLOR_DISTANCE


def find_nearest_font(
    image: Pixels, region: Region, text: str, fonts: Sequence[str], reference: Pixels | None = None
) -> str | None:
    """Return the font in `fonts` whose rendering of `text` best matches the region's text.

    Letter spacing is ignored. Return None if the region is blank.
    """
    foreground = _segment_text(image, region, reference)
    bounds = measure_text_bounds(foreground)
    if bounds is None:
        return None
    left, top, right, bottom = np.multiply(bounds[0], foreground.mask.shape[::-1] * 2).round()
    text_mask = foreground.mask[int(top) : int(bottom), int(left) : int(right)]
    if not text_mask.any():
        return None
    observed = _normalize_text_image(255 * text_mask.astype(np.uint8), len(text))
    templates = {
        font: _normalize_text_image(render_text(text, font).coverage, len(text)) for font in fonts
    }
    return min(templates, key=lambda font: compute_dtw_distance(observed, templates[font]))


def _segment_text(image: Pixels, region: Region, reference: Pixels | None) -> Foreground:
    if reference is None:
        return find_foreground(image, region)
    return find_foreground_pair(reference, image, region)[1]


def _normalize_text_image(coverage: Pixels, letter_count: int) -> Pixels:
    left, top, width, height = cv2.boundingRect((coverage > 127).view(np.uint8))
    crop = coverage[top : top + height, left : left + width].astype(np.float32) / 255
    size = (_COLUMNS_PER_LETTER * letter_count, _TEMPLATE_HEIGHT)
    resized = cv2.resize(crop, size, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(resized, (0, 0), 0.8)
