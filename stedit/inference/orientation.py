"""Detection of the text direction in a region."""

from statistics import median
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from rapidfuzz import fuzz

from stedit.imaging.arrays import Pixels
from stedit.imaging.region import Region
from stedit.imaging.text_lines import find_text_lines, get_subregion
from stedit.inference.edit_spec import Direction
from stedit.languages import is_stackable
from stedit.ocr import ppocr
from stedit.ocr.recognizers import crop_text_line

ANY_WORD = "any"
"""A placeholder for text that is unknown or empty."""
_MIN_WORD_ASPECT = 1.6
"""A line with a larger width / height has more than one character."""
_QUARTER_TURNS = {"right": 0, "down": 1, "stacked": 1, "upside-down": 2, "up": -1}


class OrientedRegion(NamedTuple):
    """A region and the direction of its text."""

    region: Region
    """Its `frame` is rotated to follow the text."""
    stacked: bool = False
    """Whether characters are upright in a column, even in a script that is usually rotated."""

    def recognize_text(self, image: Pixels) -> ppocr.OcrResult:
        """Run OCR on the region of `image`. Stacked characters are first arranged side by side."""
        upright = self.region.rotate(-1)
        lines = find_text_lines(image, upright) if self.stacked else []
        subregions = (get_subregion(upright, line.band) for line in lines)
        character_crops = [crop_text_line(image, region) for region in subregions if region]
        if character_crops:
            return ppocr.recognize_text(np.hstack(character_crops))
        return ppocr.recognize_text(crop_text_line(image, self.region))


def detect_orientation(
    image: Pixels, region: Region, text: str, direction: Direction | None, one_line: bool = False
) -> OrientedRegion:
    """Return `region` oriented for `text`, in `direction` if that is given.

    Otherwise the text follows the region's frame, unless the region is tall. Then the layout and
    OCR of the old text decide. `one_line` rules out a paragraph of horizontal lines.
    """
    if direction:
        return _apply_direction(region, direction)
    if region.orient_for_text(text) is region:
        return OrientedRegion(region)
    lines = find_text_lines(image, region)
    aspects = [line.bounds.width / line.bounds.height * region.aspect for line in lines]
    is_paragraph = _is_paragraph(aspects, text) if lines else "\n" in text
    if is_paragraph and not one_line:
        return OrientedRegion(region)
    if not lines or is_stackable(text):
        return _apply_direction(region, "down")
    return _apply_direction(region, _detect_vertical_direction(image, region, len(lines)))


def _apply_direction(region: Region, direction: Direction) -> OrientedRegion:
    return OrientedRegion(region.rotate(_QUARTER_TURNS[direction]), direction == "stacked")


def _detect_vertical_direction(image: Pixels, region: Region, line_count: int) -> Direction:
    """Return the direction in which OCR best reads the text in the tall `region`."""
    # The recognizer also reads wrongly rotated text, but with lower confidence.
    down_ocr = _apply_direction(region, "down").recognize_text(image)
    up_ocr = _apply_direction(region, "up").recognize_text(image)
    stacked_ocr = _apply_direction(region, "stacked").recognize_text(image)
    if is_stackable(down_ocr.text) and down_ocr.confidence > 0.8:
        return "down"
    # Rotated characters are unreadable when they are rearranged as if they were stacked.
    texts = [normalize("NFKC", ocr.text).replace(" ", "") for ocr in (stacked_ocr, down_ocr)]
    if line_count > 1 and fuzz.ratio(*texts) > 75 and down_ocr.confidence > up_ocr.confidence:
        return "stacked"
    is_up_complete = len(up_ocr.character_positions) > 0.7 * len(down_ocr.character_positions)
    return "up" if is_up_complete and up_ocr.confidence > down_ocr.confidence + 0.01 else "down"


def _is_paragraph(aspects: list[float], text: str) -> bool:
    """Return whether lines with these aspect ratios are words rather than single characters."""
    # A character that is rotated by 90° is up to twice as wide as it is tall.
    min_aspect = _MIN_WORD_ASPECT if "\n" in text else 1.6 * _MIN_WORD_ASPECT
    return len(aspects) > 1 and median(aspects) > min_aspect
