"""Detection of the text lines in a region, and of the gaps within a line."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from stedit.imaging.arrays import Pixels
from stedit.imaging.foreground import find_foreground, find_runs, measure_text_bounds
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.region import Region
from stedit.imaging.text_rendering import RenderedText
from stedit.imaging.window import Window

UNIT_BOX = NormalizedBox(0, 0, 1, 1)
_MAX_VIEW_SIDE = 1024
_MIN_LINE_HEIGHT_PIXELS = 5
_X_HEIGHT_RATIO = 0.75
_MIN_FILL_FRACTION = 0.7
"""A zone is smaller than its band along an axis where the padded text fills less than this."""
_VALLEY_THRESHOLD = 0.3
"""Between two lines, edge strength falls below this fraction of the weaker line's peak."""


class TextLine(NamedTuple):
    """One line of text in a region. All coordinates are fractions of the region."""

    band: NormalizedBox
    """A full-width strip. The bands of a region's lines partition the region."""
    zone: NormalizedBox
    """The part of `band` that holds the text; smaller than `band` only if the margins are wide."""
    bounds: NormalizedBox
    """The bounding box of the text."""
    baseline: float

    def get_text_box(self, rendered_text: RenderedText, has_ascender: bool = True) -> NormalizedBox:
        """Return the box that gives Latin text this line's size and baseline, limited by `band`.

        `has_ascender` is whether the old text has a capital, a digit or an ascender.
        """
        baseline = self.baseline
        text_box = self.bounds
        if not 0.13 < (text_box.bottom - baseline) / text_box.height < 0.36:
            baseline = text_box.bottom  # The depth is outside the range of real descenders.
        cap_height = (baseline - text_box.top) / (1 if has_ascender else _X_HEIGHT_RATIO)
        bottom = baseline + cap_height * (len(rendered_text.coverage) / rendered_text.baseline - 1)
        limits = self.band.add_padding(0, -0.03 * self.band.height)
        top = max(baseline - cap_height, min(limits.top, text_box.top))
        return text_box._replace(top=top, bottom=min(bottom, max(limits.bottom, text_box.bottom)))


def find_text_lines(image: Pixels, region: Region) -> list[TextLine]:
    """Return the text lines of `region` from top to bottom; an empty list if it is blank."""
    lines = []
    for band, zone in _find_bands(image, region):
        subregion = get_subregion(region, zone)
        if subregion is None:
            continue
        bounds = measure_text_bounds(find_foreground(image, subregion))
        if bounds is None:
            continue
        box, baseline = bounds
        left, right = zone.left + zone.width * np.array([box.left, box.right])
        y_fractions = np.clip([box.top, box.bottom, baseline], 0, 1)
        top, bottom, baseline_y = zone.top + zone.height * y_fractions
        if bottom > top:
            lines.append(TextLine(band, zone, NormalizedBox(left, top, right, bottom), baseline_y))
    edges = [0.0, *(line.band.top for line in lines[1:]), 1.0]
    return [
        line._replace(band=NormalizedBox(0, edges[index], 1, edges[index + 1]))
        for index, line in enumerate(lines)
    ]


def get_subregion(
    region: Region, box: NormalizedBox, cell: NormalizedBox | None = None
) -> Region | None:
    """Return the part of `region` in `cell` (by default `box`), with the corners of `box`.

    Return None if it has no pixels.
    """
    return region.get_subregion(
        box.get_corners(region.quad), (cell or box).get_corners(region.quad)
    )


def get_word_region(
    region: Region, line: TextLine, max_aspect: float = 12, center_x: float = 0.5
) -> Region | None:
    """Return a padded, word-like subregion of `line`, or None if it has no pixels.

    Its width is at most `max_aspect` times its height, and its center is as close as possible to
    `center_x`, a fraction of the region's width.
    """
    padded = line.bounds.add_padding(
        0.2 * line.bounds.height / region.aspect, 0.2 * line.bounds.height
    )
    width = min(padded.width, max_aspect * padded.height / region.aspect)
    left = min(max(center_x - width / 2, padded.left), padded.right - width)
    top = max(padded.top, line.band.top)
    bottom = min(padded.bottom, line.band.bottom)
    return get_subregion(region, NormalizedBox(max(left, 0), top, min(left + width, 1), bottom))


def rectify_region(image: Pixels, region: Region) -> Pixels:
    """Return `region` rectified at about the scale of `image`, up to `_MAX_VIEW_SIDE` pixels."""
    size = np.multiply(region.extent, min(1, _MAX_VIEW_SIDE / max(region.extent)))
    return Window.from_region(region, (max(4, round(size[0])), max(4, round(size[1])))).render_view(
        image
    )


def compute_column_profile(image: Pixels, region: Region) -> NDArray[np.float32]:
    """Return the foreground fraction of each column of a single-line region, shape (width,)."""
    return find_foreground(image, region).mask[8:-8].mean(0, dtype=np.float32)


def find_nearest_gap(
    profile: NDArray[np.float32], position: float, radius: float, text_height: float
) -> float:
    """Return the position of the widest gap in `profile` within `radius` of `position`.

    `profile` is the stroke density of each column. The other arguments and the result are fractions
    of the line's length.
    """
    column_count = len(profile)
    sigma = max(0.5, 0.12 * text_height * column_count)
    smoothed = cv2.GaussianBlur(profile[None].astype(np.float32), (0, 0), sigma)[0]
    column_centers = (np.arange(column_count) + 0.5) / column_count
    distance = np.abs(column_centers - position) / max(radius, 1 / column_count)
    cost = (profile + smoothed) / (profile.mean() + 1e-6) + 0.1 * distance + 100 * (distance > 1)
    return (int(cost.argmin()) + 0.5) / column_count


def find_even_splits(
    profile: NDArray[np.float32], part_count: int, text_height: float
) -> list[float]:
    """Return `part_count` + 1 positions from 0 to 1 that split `profile` about evenly at gaps."""
    splits = [
        find_nearest_gap(profile, index / part_count, 0.2 / part_count, text_height)
        for index in range(1, part_count)
    ]
    return [0, *splits, 1]


def _find_bands(image: Pixels, region: Region) -> Iterator[tuple[NormalizedBox, NormalizedBox]]:
    """Yield the `band` and `zone` of each text line, from top to bottom."""
    view = cv2.GaussianBlur(rectify_region(image, region).astype(np.float32), (0, 0), 0.7)
    # Every stroke causes a horizontal color gradient. Those from texture are much weaker.
    gradients = np.linalg.norm(view[:, 2:] - view[:, :-2], axis=2)
    noise_floor = max(0.25 * np.percentile(gradients, 99), 0.12 * gradients.max())
    gradients = np.maximum(gradients - noise_floor, 0)
    profile = gradients.mean(1)
    max_above = np.maximum.accumulate(profile)
    max_below = np.maximum.accumulate(profile[::-1])[::-1]
    local_max = cv2.dilate(profile[:, None], np.ones((len(profile) // 2 | 1, 1), np.uint8))[:, 0]
    neighboring_peak = np.minimum(np.minimum(max_above, max_below), local_max)
    is_text_row = (profile > _VALLEY_THRESHOLD * neighboring_peak) & (
        profile > 0.08 * profile.max()
    )
    height, width = gradients.shape
    boundaries = _find_line_boundaries(profile, _merge_close_runs(find_runs(is_text_row)))
    for top, bottom in pairwise([0, *boundaries, height]):
        band = NormalizedBox(0, top / height, 1, bottom / height)
        zone = band
        rows = np.flatnonzero(is_text_row[top:bottom]) + top
        if len(rows):
            pad = 0.5 * (rows[-1] + 1 - rows[0])
            column_profile = gradients[rows].mean(0)
            columns = np.flatnonzero(column_profile > 0.08 * column_profile.max())
            row_range = np.clip([rows[0] - pad, rows[-1] + 1 + pad], top, bottom)
            zone_top, zone_bottom = row_range / height
            left, right = np.clip([columns[0] - pad, columns[-1] + 1 + pad], 0, width) / width
            if zone_bottom - zone_top < _MIN_FILL_FRACTION * band.height:
                zone = zone._replace(top=zone_top, bottom=zone_bottom)
            if right - left < _MIN_FILL_FRACTION:
                zone = zone._replace(left=left, right=right)
        yield band, zone


def _find_line_boundaries(profile: NDArray[np.float32], runs: NDArray[np.intp]) -> list[int]:
    """Return the indices of the pixel rows that separate consecutive text lines."""
    if len(runs) < 2:
        return []
    heights = runs[:, 1] - runs[:, 0]
    # Skip thin runs (accents, rules) and neighboring text that the region's edge clips.
    is_clipped = (runs[:, 0] == 0) | (runs[:, 1] == len(profile))
    min_fractions = np.where(is_clipped, 0.7, 0.3)
    min_heights = np.maximum(min_fractions * heights.max(), _MIN_LINE_HEIGHT_PIXELS)
    return [
        start + round(find_nearest_gap(profile[start:stop], 0.5, 0.5, 1) * (stop - start))
        for (_, start), (stop, _) in pairwise(runs[heights >= min_heights].tolist())
    ]


def _merge_close_runs(runs: NDArray[np.intp]) -> NDArray[np.intp]:
    """Merge the (start, stop) `runs` that are closer together than text lines are.

    Examples are vowel signs above a line, and the halves of a Chinese character.
    """
    merged = runs[:1].tolist()
    for start, stop in runs[1:].tolist():
        shorter, taller = sorted((merged[-1][1] - merged[-1][0], stop - start))
        max_gap_fraction = 0.3 if shorter < 0.75 * taller else 0.1
        if start - merged[-1][1] < max_gap_fraction * taller:
            merged[-1][1] = stop
        else:
            merged.append([start, stop])
    return np.array(merged)
