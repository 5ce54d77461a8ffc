"""Style statistics of a region's text, and whether an edit preserved them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stedit.imaging.arrays import Pixels
from stedit.imaging.foreground import Foreground, find_foreground
from stedit.imaging.region import Region
from stedit.imaging.strokes import measure_slant, measure_stroke_width
from stedit.imaging.window import Window, get_image_size
from stedit.languages import detect_script
from stedit.metrics.foreground import find_foreground_pair

_MAX_FOREGROUND_CHANGE = 60
_MAX_BACKGROUND_CHANGE = 30
_MAX_WEIGHT_RATIO = 1.5
_MAX_SLANT_CHANGE = 8
# Halfway from regular to bold, which is about 1.7 times as wide, and to an italic's 12°.
_MATCH_WEIGHT_RATIO = 1.3
_MATCH_SLANT_DEGREES = 6


class Style(NamedTuple):
    """The RGB text color (`ink`), RGB background color (`ground`), stroke width and slant."""

    foreground_color: NDArray[np.float32]
    background_color: NDArray[np.floating]
    stroke_width: float
    """The stroke width in pixels, with the region scaled to a height of 48."""
    slant: float
    """In degrees from vertical."""


def measure_style(image: Pixels, region: Region) -> Style | None:
    """Return the style of the text in `region`, or None if it is blank."""
    return _measure_style(image, region, find_foreground(image, region))


def _measure_styles(
    reference: Pixels, edited: Pixels, region: Region, texts: tuple[str, str]
) -> tuple[Style | None, Style | None]:
    """Return the style in both images, with consistent foreground polarity."""
    reference_foreground, edited_foreground = find_foreground_pair(reference, edited, region, texts)
    reference_style = _measure_style(reference, region, reference_foreground)
    edited_style = _measure_style(edited, region, edited_foreground)
    return reference_style, edited_style


def _measure_style(image: Pixels, region: Region, foreground: Foreground) -> Style | None:
    if foreground.is_blank:
        return None
    crop = Window.from_region(region, get_image_size(foreground.mask)).render_view(image)
    background = np.median(crop[~foreground.mask], axis=0)
    return Style(
        foreground.color,
        background,
        measure_stroke_width(foreground.mask),
        measure_slant(foreground.mask),
    )


def matches_style(
    ground_truth: Pixels, edited: Pixels, region: Region, texts: tuple[str, str] = ("", "")
) -> bool | None:
    """Return whether slant and stroke width both match, or None if `ground_truth` is blank."""
    expected, actual = _measure_styles(ground_truth, edited, region, texts)
    if expected is None:
        return None
    return (
        actual is not None
        and abs(actual.slant - expected.slant) < _MATCH_SLANT_DEGREES
        and 1 / _MATCH_WEIGHT_RATIO
        < actual.stroke_width / expected.stroke_width
        < _MATCH_WEIGHT_RATIO
    )


def measure_style_change(
    before: Pixels, after: Pixels, region: Region, old_text: str, new_text: str
) -> str | None:
    """Return a description of the first style difference between the images, or None."""
    old, new = _measure_styles(before, after, region, (old_text, new_text))
    if old is None or new is None:
        return "no text stands out from the background in one of the images"
    distance = np.linalg.norm(old.foreground_color - new.foreground_color)
    if distance > _MAX_FOREGROUND_CHANGE:
        return f"the text's colour moved by {distance:.0f}"
    distance = np.linalg.norm(old.background_color - new.background_color)
    if distance > _MAX_BACKGROUND_CHANGE:
        return f"the background's colour moved by {distance:.0f}"
    if detect_script(old_text) != detect_script(new_text):
        return None  # Stroke width and slant are not comparable across scripts.
    ratio = new.stroke_width / old.stroke_width
    if not 1 / _MAX_WEIGHT_RATIO < ratio < _MAX_WEIGHT_RATIO:
        return f"the strokes are {ratio:.1f} times as wide"
    slant_change = abs(old.slant - new.slant)
    if slant_change > _MAX_SLANT_CHANGE:
        return f"the slant changed by {slant_change:.0f}°"
    return None
