"""Text segmentation of two images of one region, with consistent foreground polarity."""

import cv2
import numpy as np

from stedit.errors import InputError
from stedit.imaging.arrays import Pixels, compute_rgb_norm
from stedit.imaging.foreground import (
    Foreground,
    compute_foreground_axis,
    crop_line,
    split_along_axis,
)
from stedit.imaging.region import Region
from stedit.imaging.text_rendering import render_text
from stedit.metrics.alignment import compute_dtw_distance

_BORDER_WIDTH = 3
"""In pixels of a crop that is 48 high."""
_MAX_BORDER_CHANGE = 0.5
"""A fraction of the text contrast. Swapping the region's two colors changes the border by 1."""
_MAX_SWAPPED_COST = 0.8
"""Inverting the polarity must reduce the color distances to this fraction. A recolor does not."""
_MIN_POLARITY_SCORE = 0.1
_TEMPLATE_HEIGHT = 32
_TEMPLATE_MARGINS = (2, 5, 8)
_COLUMNS_PER_CHARACTER = 16


def find_foreground_pair(
    reference: Pixels, edited: Pixels, region: Region, texts: tuple[str, str] = ("", "")
) -> tuple[Foreground, Foreground]:
    """Return the foreground of `region` in both images. `texts` are their transcripts, if known.

    In a single image, the foreground is the color that is rarer on the border, which is ambiguous
    in a tight or cluttered region. If the two images share a border but get swapped colors, each
    foreground is the class that resembles its transcript. If that is inconclusive, both follow the
    less ambiguous image.
    """
    crops = crop_line(reference, region), crop_line(edited, region)
    axes = [compute_foreground_axis(crop) for crop in crops]
    splits = [split_along_axis(crop, axis) for crop, axis in zip(crops, axes, strict=True)]
    border = np.ones(crops[0].shape[:2], bool)
    border[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = False
    border_change = np.median(compute_rgb_norm(crops[0] - crops[1])[border])
    contrast = min(split.contrast for split in splits)
    if any(split.is_blank for split in splits) or border_change > _MAX_BORDER_CHANGE * contrast:
        return splits[0], splits[1]

    inverses = [split_along_axis(crop, -axis) for crop, axis in zip(crops, axes, strict=True)]
    if not _is_polarity_swapped(splits, inverses):
        return splits[0], splits[1]
    scores = [
        _score_polarity(crop @ axis, text, region.is_vertical)
        for crop, axis, text in zip(crops, axes, texts, strict=True)
    ]
    if min(map(abs, scores)) >= _MIN_POLARITY_SCORE:
        inverted_indices = [index for index, score in enumerate(scores) if score < 0]
    else:
        inverted_indices = [int(np.argmax([split.mask[border].mean() for split in splits]))]
    for index in inverted_indices:
        splits[index] = inverses[index]
    return splits[0], splits[1]


def _is_polarity_swapped(splits: list[Foreground], inverses: list[Foreground]) -> bool:
    """Return whether each image's text color is nearer to the other's background color."""
    first, second = np.array(
        [[split.color, inverse.color] for split, inverse in zip(splits, inverses, strict=True)]
    )
    swapped_cost = compute_rgb_norm(first - second[::-1]).sum()
    return bool(swapped_cost < _MAX_SWAPPED_COST * compute_rgb_norm(first - second).sum())


def _score_polarity(intensity: Pixels, text: str, vertical: bool) -> float:
    """Return a log ratio that is positive if high `intensity` resembles `text` more than low."""
    try:
        coverage = render_text(text, "DejaVuSans-Bold", vertical=vertical).coverage.astype(
            np.float32
        )
    except InputError:  # The text is blank, or no installed font covers it.
        return 0
    width = _COLUMNS_PER_CHARACTER * len(text)
    line = cv2.resize(intensity, (width, _TEMPLATE_HEIGHT), interpolation=cv2.INTER_AREA)
    distances = []
    for margin in _TEMPLATE_MARGINS:
        observed = _standardize_line(line[margin:-margin])
        template = cv2.resize(coverage, (width, len(observed)), interpolation=cv2.INTER_AREA)
        template = _standardize_line(
            np.pad(cv2.GaussianBlur(template, (0, 0), 1), ((0, 0), (4, 4)))
        )
        distances.append([compute_dtw_distance(template, sign * observed) for sign in (1, -1)])
    positive_distance, negative_distance = np.min(distances, axis=0)
    return float(np.log(negative_distance / positive_distance))


def _standardize_line(line: Pixels) -> Pixels:
    """Remove uneven light, and scale to the standard deviation of a 0-1 coverage map."""
    detail = line - cv2.blur(line, (_TEMPLATE_HEIGHT - 1, 1))
    return 0.3 * (detail - detail.mean()) / (detail.std() + 1e-6)
