"""Text layout: line breaking, and each line's size and position relative to the source lines."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean, median_low, pstdev
from typing import NamedTuple

import numpy as np
import regex

from stedit.imaging.arrays import Mask
from stedit.imaging.background import view_region_mask
from stedit.imaging.glyphs import NormalizedBox, warp_to_quad
from stedit.imaging.region import Region, get_box_corners
from stedit.imaging.text_rendering import RenderedText, is_visible
from stedit.imaging.window import get_image_size
from stedit.inference.edit_spec import MAX_LINES, Align

_MASK_SIZE = (128, 96)
_LINE_SPACING = 1.25
_MARGIN = 0.04
_SAME_FONT_SIZE_RATIO = 1.5
"""Lines with a smaller height ratio have the same font size, up to measurement error."""
_MILD_WIDTH_SCALE = 0.75
_MIN_WIDTH_SCALE = 0.5
_SPACE_WIDTH = 18
"""The width of a space in rendered text, in pixels."""
_SAME_LINE_COUNT_BONUS = 1.3
"""A different line count must enlarge the text by this factor to be preferred."""
_ANCHOR_FRACTIONS = {"left": 0, "center": 0.5, "right": 1}
_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}"
# Chinese and Japanese break between characters, but not before closing punctuation.
_TOKEN = regex.compile(rf"(?:[{_CJK}][\p{{Pe}}\p{{Po}}ー]*|[^\s{_CJK}]+) ?")


class LayoutLine(NamedTuple):
    """A rendered line of text and its position."""

    text: str
    rendered_text: RenderedText
    text_box: NormalizedBox
    """The text's bounding box, in fractions of the region."""


class _Slot(NamedTuple):
    """The space available to one line, in fractions of the region."""

    center_y: float
    height: float
    left: float
    right: float
    """`left` and `right` bound the region's mask at that vertical position."""


def lay_out_lines(
    text: str,
    render_line: Callable[[str], RenderedText],
    region: Region,
    source_boxes: Sequence[NormalizedBox],
    align: Align | None,
    wraps: bool = True,
) -> list[LayoutLine]:
    """Return the layout of `text` in `region` that has the largest characters.

    Line breaks in `text` are kept. If it has none and `wraps` is set, several line counts are
    tried. Layouts that reuse `source_boxes`, the positions of the old lines, are preferred.
    """
    region_mask = view_region_mask(region, _MASK_SIZE)
    tokens = list(filter(is_visible, _TOKEN.findall(text))) if wraps and "\n" not in text else []
    widths = [_measure_token_width(token, render_line) for token in tokens]
    line_counts = range(1, min(len(tokens), MAX_LINES) + 1) if tokens else [text.count("\n") + 1]
    best_score = -1.0
    best_layout: list[LayoutLine] = []
    for line_count in line_counts:
        previous_score = best_score
        for slots, is_repositioned in _generate_slot_layouts(
            line_count, source_boxes, region_mask, region.aspect
        ):
            lines = _wrap_tokens(tokens, widths, slots) if tokens else text.split("\n")
            rendered_lines = list(map(render_line, lines))
            layout = _position_lines(
                lines, rendered_lines, slots, is_repositioned, source_boxes, region, align
            )
            score = _score_layout(layout, region, len(source_boxes), is_repositioned)
            if score > best_score:
                best_score = score
                best_layout = layout
        if line_count > len(source_boxes) + 1 and best_score == previous_score:
            break
    return best_layout


def measure_overflow_fraction(lines: Sequence[LayoutLine], region: Region) -> float:
    """Return the fraction of the lines' foreground that falls in gaps of `region`'s mask."""
    if region.mask.all():
        return 0
    region_mask = view_region_mask(region, _MASK_SIZE)
    size = get_image_size(region_mask)
    quad = get_box_corners(0, 0, *size)
    coverage = sum(
        warp_to_quad(line.rendered_text.coverage, line.text_box.get_corners(quad), size).astype(
            float
        )
        for line in lines
    )
    return float(np.sum(coverage * ~region_mask) / (np.sum(coverage) + 1))


def _measure_token_width(token: str, render_line: Callable[[str], RenderedText]) -> int:
    """Return the rendered width of `token` in pixels, including its trailing space."""
    width = render_line(token.strip()).coverage.shape[1]
    return width + _SPACE_WIDTH if token.endswith(" ") else width


def _score_layout(
    layout: Sequence[LayoutLine], region: Region, source_line_count: int, is_repositioned: bool
) -> float:
    """Return the mean character size of `layout`, weighted to prefer the source's line count."""
    size = fmean(
        line.text_box.height * _compute_width_scale(line, region) ** 0.5 for line in layout
    )
    if len(layout) == source_line_count:
        return size * _SAME_LINE_COUNT_BONUS
    return size if is_repositioned else size * 0.9


def _compute_width_scale(line: LayoutLine, region: Region) -> float:
    """Return the ratio of `line`'s aspect ratio in the layout to its natural aspect ratio."""
    return line.text_box.width * region.aspect / line.text_box.height / line.rendered_text.aspect


def _generate_slot_layouts(
    line_count: int, source_boxes: Sequence[NormalizedBox], region_mask: Mask, aspect: float
) -> Iterator[tuple[list[_Slot], bool]]:
    """Yield candidate slots for `line_count` lines, and whether they differ from `source_boxes`."""
    heights = [
        median_low(
            other.height
            for other in source_boxes
            if 1 / _SAME_FONT_SIZE_RATIO < other.height / line.height < _SAME_FONT_SIZE_RATIO
        )
        for line in source_boxes
    ]

    def create_slot(center_y: float, height: float) -> _Slot:
        height = min(height, 1 - 2 * _MARGIN)
        margin = height / 2 + min(_MARGIN, 0.08 * height)
        center_y = min(max(center_y, margin), 1 - margin)
        top = round(len(region_mask) * (center_y - 0.4 * height))
        bottom = round(len(region_mask) * (center_y + 0.4 * height))
        columns = np.flatnonzero(region_mask[top : max(bottom, top + 1)].mean(0) > 0.9)
        if len(columns):
            left = columns[0] / region_mask.shape[1]
            right = (columns[-1] + 1) / region_mask.shape[1]
        else:
            left, right = 0.5, 0.51
        side_bearing = min(0.1 * height / aspect, 0.02, (right - left) / 4)
        return _Slot(center_y, height, left + side_bearing, right - side_bearing)

    if line_count <= len(source_boxes):
        centers = [(line.top + line.bottom) / 2 for line in source_boxes]
        yield list(map(create_slot, centers, heights, strict=True))[:line_count], False
    if line_count != len(source_boxes):
        block_height = _LINE_SPACING * (line_count - 1) + 1
        height = min(max(heights), (1 - 2 * _MARGIN) / block_height)
        top = (source_boxes[0].top + source_boxes[-1].bottom - block_height * height) / 2
        top = min(max(top, _MARGIN), 1 - _MARGIN - block_height * height)
        centers = [top + (0.5 + _LINE_SPACING * index) * height for index in range(line_count)]
        yield [create_slot(center_y, height) for center_y in centers], True


def _wrap_tokens(
    tokens: Sequence[str], widths: Sequence[float], slots: Sequence[_Slot]
) -> list[str]:
    """Break `tokens` into one line per slot, minimizing the largest fill ratio of any slot."""
    offsets = np.cumsum([0, *widths])
    capacities = np.array([(slot.right - slot.left) / slot.height for slot in slots])

    def compute_breaks(scale: float) -> list[int]:
        breaks = [0]
        for line_number, capacity in enumerate(scale * capacities, 1):
            remaining_lines = len(slots) - line_number
            stop = int(np.searchsorted(offsets, offsets[breaks[-1]] + capacity, "right")) - 1
            breaks.append(min(max(stop, breaks[-1] + 1), len(tokens) - remaining_lines))
        return breaks

    scales = offsets[-1] * np.geomspace(1 / capacities.sum(), 1.01 / capacities.min(), 200)
    index = bisect(scales, False, key=lambda scale: compute_breaks(scale)[-1] == len(tokens))
    breaks = compute_breaks(scales[index])
    return ["".join(tokens[start:stop]).strip() for start, stop in pairwise(breaks)]


def _position_lines(
    lines: Sequence[str],
    rendered_lines: Sequence[RenderedText],
    slots: Sequence[_Slot],
    is_repositioned: bool,
    source_boxes: Sequence[NormalizedBox],
    region: Region,
    align: Align | None,
) -> list[LayoutLine]:
    """Scale and align each rendered line within its slot."""
    sizes = np.array([rendered.coverage.shape for rendered in rendered_lines], float)
    slot_widths = np.array([slot.right - slot.left for slot in slots])
    # Slots of similar height share a font size, at which the largest ascent and descent fill one.
    heights = np.array([slot.height for slot in slots])
    same_size = np.abs(np.log(heights[:, None] / heights)) < np.log(1.2)
    ascents = np.array([rendered.baseline for rendered in rendered_lines], float)
    ascent = (same_size * ascents).max(1)
    descent = (same_size * (sizes[:, 0] - ascents)).max(1)
    scales = (same_size * heights).max(1) / (ascent + descent)
    heights = scales * sizes[:, 0]
    natural_widths = scales * sizes[:, 1] / region.aspect

    fit_scale = (slot_widths / natural_widths).min()
    source_width = max(box.right for box in source_boxes) - min(box.left for box in source_boxes)
    source_width_scale = source_width / natural_widths.max()
    width_scale = min(1, fit_scale, max(source_width_scale, 0.85))
    if fit_scale < _MILD_WIDTH_SCALE:  # Reduce both the width and the font size.
        width_scale = max(_MIN_WIDTH_SCALE, (_MILD_WIDTH_SCALE * fit_scale) ** 0.5)
    size_scale = min(1, fit_scale / width_scale)
    widths = natural_widths * width_scale * size_scale
    heights = heights * size_scale

    centers = np.array([slot.center_y for slot in slots])
    if is_repositioned:
        centers = centers.mean() + (centers - centers.mean()) * size_scale
    anchor_fraction = _ANCHOR_FRACTIONS[align or _detect_alignment(source_boxes)]
    anchor = fmean(line.left + anchor_fraction * line.width for line in source_boxes)
    slot_lefts, slot_rights = np.array([(slot.left, slot.right) for slot in slots]).T
    lefts = np.clip(anchor - anchor_fraction * widths, slot_lefts, slot_rights - widths)
    tops = centers + scales * size_scale * ((ascent - descent) / 2 - ascents)
    boxes = np.column_stack([lefts, tops, lefts + widths, tops + heights])
    text_boxes = [NormalizedBox(*box) for box in boxes.tolist()]
    return list(map(LayoutLine, lines, rendered_lines, text_boxes, strict=True))


def _detect_alignment(source_boxes: Sequence[NormalizedBox]) -> Align:
    """Return the alignment whose anchor varies least across `source_boxes`; ties go to center."""
    deviations: dict[Align, float] = {
        "center": pstdev((line.left + line.right) / 2 for line in source_boxes) - 0.005,
        "left": pstdev(line.left for line in source_boxes),
        "right": pstdev(line.right for line in source_boxes),
    }
    return min(deviations, key=deviations.__getitem__)
