"""Planning of the model passes for one edit, for a model that generates one short line per pass.

Replacing a short line with a short line takes one pass, as in the paper. Any other text is laid
out, split into segments and generated segment by segment in the old text's style. Erasing takes no
pass.
"""

import functools
import math
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from stedit.errors import UnsupportedEditError
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import Edit, StyleReference
from stedit.imaging.fonts import has_glyphs
from stedit.imaging.foreground import clamp_text_box
from stedit.imaging.glyphs import NormalizedBox, fit_text_box
from stedit.imaging.redaction import Redaction
from stedit.imaging.region import Region
from stedit.imaging.text_lines import (
    UNIT_BOX,
    TextLine,
    find_even_splits,
    get_subregion,
    rectify_region,
)
from stedit.imaging.text_rendering import (
    RenderedText,
    is_right_to_left,
    is_visible,
    render_column,
    render_text,
)
from stedit.imaging.window import Window, get_image_size
from stedit.inference.layout import LayoutLine, lay_out_lines, measure_overflow_fraction
from stedit.inference.orientation import OrientedRegion
from stedit.inference.request import Target
from stedit.inference.style_reference import StyleReferenceFactory
from stedit.languages import compute_display_width, detect_script, split_graphemes
from stedit.models.model_card import ModelCard

_MAX_PASS_CHARACTERS = 16
"""With more characters, the paper's model distorts strokes (its Appendix B.3)."""
_MIN_CHARACTER_PIXELS = 19
"""With fewer pixels of model input width per character, adjacent characters merge."""
_MAX_SINGLE_PASS_ASPECT = 10
"""The region's width / height."""
_MIN_TEXT_HEIGHT = 4
"""In pixels."""
_MAX_OVERFLOW_FRACTION = 0.08
_PLACEHOLDER_TEXT = "*"
"""The text encoder's input for a glyph image, because an empty text means erase."""


class PassPlan(NamedTuple):
    """The plan for one edit: each entry of `edits` is one model pass on `source`."""

    source: Pixels
    """The model's input image, from which the old text is removed."""
    edits: list[Edit]
    lines: list[tuple[Region, str]]
    """The region and expected text of each line, for OCR of the result."""


def plan_passes(
    redaction: Redaction, oriented: OrientedRegion, target: Target, card: ModelCard
) -> PassPlan:
    """Return the passes that write `target`'s text or glyph image into `oriented.region`.

    Raise `UnsupportedEditError` if the text would be too small, or fall in gaps of the mask.
    """
    if not (target.change.text or target.glyph):
        return _plan_erasure(redaction, oriented.region)
    planner = _PassPlanner(redaction, oriented, target, card)
    return planner.plan_region_pass() or planner.plan_segment_passes()


def _plan_erasure(redaction: Redaction, region: Region) -> PassPlan:
    subregions = (get_subregion(region, text_line.zone) for text_line in redaction.text_lines)
    erased_lines = [(subregion, "") for subregion in subregions if subregion]
    return PassPlan(redaction.erased, [], erased_lines)


class _PassPlanner:
    """The two strategies for writing a text or a glyph image, and the inputs that they share."""

    def __init__(
        self, redaction: Redaction, oriented: OrientedRegion, target: Target, card: ModelCard
    ) -> None:
        self._redaction = redaction
        self._region = oriented.region
        self._target = target
        self._card = card
        self._text = target.change.text or _PLACEHOLDER_TEXT
        self._font = target.change.font or card.inputs.glyph_font
        self._max_characters = min(
            max(card.inputs.width // _MIN_CHARACTER_PIXELS, 5), _MAX_PASS_CHARACTERS
        )
        self._render_line = _create_line_renderer(oriented, target, self._font)
        self._rendered_text = self._render_line(" ".join(self._text.split()))
        self._source_boxes = _get_source_line_boxes(
            redaction.text_lines, oriented, target, self._rendered_text
        )
        self._styles = StyleReferenceFactory(
            redaction.placeholder, oriented.region, redaction.text_lines, target
        )

    def plan_region_pass(self) -> PassPlan | None:
        """Return one pass over the whole region, or None if the edit needs a layout."""
        line = self._fit_single_line() if self._is_short_replacement() else None
        if line is None:
            return None
        style = None
        if not self._redaction.text_lines:
            style = self._styles.create_reference(line.text_box, line.rendered_text)
        edit = self._create_edit(self._region, line, line.text_box, style)
        source = _create_source(self._redaction.placeholder, [edit], self._card)
        return PassPlan(source, [edit], [(self._region, line.text)])

    def plan_segment_passes(self) -> PassPlan:
        """Lay out the text, and return one pass per segment of each line."""
        lines = lay_out_lines(
            self._text,
            self._render_line,
            self._region,
            self._source_boxes,
            self._target.change.align,
            wraps=not self._target.glyph,
        )
        _check_layout(lines, self._region)
        edits: list[Edit] = []
        ocr_lines = []
        for line, cell in zip(lines, _partition_into_cells(lines), strict=True):
            edits += self._create_segment_edits(line, cell)
            line_box = _intersect_boxes(_pad_text_box(line.text_box, self._region), cell)
            if line_region := get_subregion(self._region, line_box):
                ocr_lines.append((line_region, line.text))
        source = _create_source(self._redaction.erased, edits, self._card)
        return PassPlan(source, edits, ocr_lines)

    def _is_short_replacement(self) -> bool:
        """Return whether the old and the new text are each one short line, in the same style."""
        change = self._target.change
        source_lines = self._redaction.text_lines
        # If the region shows text, a small model copies its color and ignores the style prompt's.
        if source_lines and (self._target.style or change.color or change.font):
            return False
        return (
            all(line.zone == UNIT_BOX for line in source_lines)
            and self._region.aspect <= _MAX_SINGLE_PASS_ASPECT
            and "\n" not in self._text
            and not change.align
            and compute_display_width(self._text) <= self._max_characters
        )

    def _fit_single_line(self) -> LayoutLine | None:
        """Return the text at the old line's position, or None if it does not fit there."""
        source_box = clamp_text_box(self._source_boxes[0])
        text_aspect = self._rendered_text.aspect
        width_scale = self._region.aspect / source_box.height / text_aspect
        min_width_scale = 1 if self._target.glyph else _get_min_width_scale(self._text)
        if width_scale < min_width_scale:
            return None
        text_box = fit_text_box(text_aspect, source_box, self._region.aspect)
        line = LayoutLine(self._text, self._rendered_text, text_box)
        overflow = measure_overflow_fraction([line], self._region)
        return line if overflow < _MAX_OVERFLOW_FRACTION / 2 else None

    def _create_segment_edits(self, line: LayoutLine, cell: NormalizedBox) -> Iterator[Edit]:
        """Yield one edit per segment of `line`, each confined to its part of `cell`."""
        render_line = None if self._target.glyph else self._render_line
        for segment, segment_cell in _split_line(line, cell, self._max_characters, render_line):
            padded_box = _pad_text_box(segment.text_box, self._region)
            mask_box = _intersect_boxes(padded_box, segment_cell)
            if subregion := get_subregion(self._region, padded_box, mask_box):
                style = self._styles.create_reference(segment.text_box, segment.rendered_text)
                yield self._create_edit(
                    subregion, segment, segment.text_box.relative_to_box(padded_box), style
                )

    def _create_edit(
        self, region: Region, line: LayoutLine, box: NormalizedBox, style: StyleReference | None
    ) -> Edit:
        # A glyph strip is not aligned with the scene, and holds a horizontal line in training.
        glyph = line.rendered_text if self._card.inputs.is_aligned or self._target.glyph else None
        return Edit(region, line.text, box, style, self._font, self._target.change.language, glyph)


def _create_line_renderer(
    oriented: OrientedRegion, target: Target, font: str
) -> Callable[[str], RenderedText]:
    """Return a cached function that renders one line of `target`'s text, or its glyph image."""
    is_downward = oriented.region.is_vertical and _is_top_to_bottom(oriented.region)

    @functools.cache
    def render_line(line: str) -> RenderedText:
        if target.glyph:
            return target.glyph
        if oriented.stacked and has_glyphs(font, line):
            return render_column(line, font)
        return render_text(line, font, target.change.language, is_downward)

    return render_line


def _check_layout(lines: Sequence[LayoutLine], region: Region) -> None:
    """Raise `UnsupportedEditError` if `lines` do not fit `region`.

    Each line must be at least `_MIN_TEXT_HEIGHT` pixels high, and at most `_MAX_OVERFLOW_FRACTION`
    of the text may fall in gaps of the mask.
    """
    height = min(line.text_box.height for line in lines) * region.extent[1]
    if height < _MIN_TEXT_HEIGHT:
        raise UnsupportedEditError(
            f"the text would be {height:.1f} pixels high in this region, too small to read: "
            "pass a larger region or a shorter text"
        )
    overflow = measure_overflow_fraction(lines, region)
    if overflow > _MAX_OVERFLOW_FRACTION:
        raise UnsupportedEditError(
            f"{overflow:.0%} of the new text would fall in gaps of the region, which cannot be "
            "edited: select the whole line, not its words or strokes"
        )


def _create_source(image: Pixels, edits: Sequence[Edit], card: ModelCard) -> Pixels:
    """Return the model's input image for `edits`, whose regions are blank if they have a style.

    A bridge model starts from that image, and is trained to turn text into other text. So each
    blank region is filled with its style reference.
    """
    if card.objective != "bridge":
        return image
    source = image.copy()
    for edit in edits:
        if edit.style:
            sample = rectify_region(edit.style.image, edit.style.region)
            bounds = edit.region.bounds
            patch = Window.from_region(edit.region, get_image_size(sample)).project_to_image(
                sample, bounds
            )
            np.copyto(source[bounds.slices], patch, "unsafe", edit.region.mask[..., None])
    return source


def _get_min_width_scale(text: str) -> float:
    """Return the smallest fraction of its natural width to which one pass may compress `text`.

    A few characters stay distinct when compressed; many merge.
    """
    return 0.33 if compute_display_width(text) <= 7 and " " not in text else 0.6


def _is_top_to_bottom(region: Region) -> bool:
    return bool(region.quad[1, 1] > region.quad[0, 1])


def _get_source_line_boxes(
    text_lines: Sequence[TextLine],
    oriented: OrientedRegion,
    target: Target,
    rendered: RenderedText,
) -> list[NormalizedBox]:
    """Return each source line's box for the new text, or one default box if there is no line.

    Latin text is aligned to the source baseline. Other text fills the source line's bounding box.
    """
    if not text_lines:
        return [NormalizedBox()]
    if target.glyph or oriented.stacked or detect_script(target.change.text or "") != "latin":
        return [line.bounds for line in text_lines]
    has_ascenders = not (target.match and regex.fullmatch(r"[acegm-su-z\s.,-]+", target.match.text))
    return [line.get_text_box(rendered, has_ascenders) for line in text_lines]


def _partition_into_cells(lines: Sequence[LayoutLine]) -> list[NormalizedBox]:
    """Partition the region into one strip per line, so that no pass overwrites another line."""
    boundaries = [
        (above.text_box.bottom + below.text_box.top) / 2 for above, below in pairwise(lines)
    ]
    return [NormalizedBox(0, top, 1, bottom) for top, bottom in pairwise([0, *boundaries, 1])]


def _split_line(
    line: LayoutLine,
    cell: NormalizedBox,
    max_characters: int,
    render_line: Callable[[str], RenderedText] | None,
) -> Iterator[tuple[LayoutLine, NormalizedBox]]:
    """Yield segments of `line` of about `max_characters` at most, each with its part of `cell`.

    Segments are cropped from the rendered line, which preserves cursive joins and the baseline.
    `render_line` is None for a glyph image.
    """
    coverage = line.rendered_text.coverage
    column_count = coverage.shape[1]
    display_width = compute_display_width(line.text) if render_line else 0
    segment_count = math.ceil(max(display_width, line.rendered_text.aspect) / max_characters)
    segment_count = min(segment_count, column_count // 8 + 1)
    cuts = find_even_splits(coverage.mean(0), segment_count, 1 / line.rendered_text.aspect)

    def to_region_x(column: int) -> float:
        return line.text_box.left + line.text_box.width * column / column_count

    for start, stop in pairwise(round(cut * column_count) for cut in cuts):
        foreground_columns = np.flatnonzero(coverage[:, start:stop].any(0)) + start
        if not foreground_columns.size:
            continue
        foreground_start = int(foreground_columns[0])
        foreground_stop = int(foreground_columns[-1]) + 1
        text = _get_segment_text(line, start, stop, render_line) if render_line else line.text
        segment = LayoutLine(
            text.strip() or _PLACEHOLDER_TEXT,
            line.rendered_text._replace(coverage=coverage[:, foreground_start:foreground_stop]),
            line.text_box._replace(
                left=to_region_x(foreground_start), right=to_region_x(foreground_stop)
            ),
        )
        cell_left = to_region_x(start) if start else 0
        cell_right = to_region_x(stop) if stop < column_count else 1
        yield segment, cell._replace(left=cell_left, right=cell_right)


def _get_segment_text(
    line: LayoutLine, start: int, stop: int, render_line: Callable[[str], RenderedText]
) -> str:
    """Return the part of `line.text` that is rendered in the columns `start` to `stop`."""
    graphemes = split_graphemes(line.text)
    column_count = line.rendered_text.coverage.shape[1]

    def measure_prefix_width(grapheme_count: int) -> int:
        prefix = "".join(graphemes[:grapheme_count])
        return render_line(prefix).coverage.shape[1] if is_visible(prefix) else 0

    def count_graphemes_before(column: int) -> int:
        if is_right_to_left(line.text):
            column = column_count - column
        if column == 0:
            return 0
        if column == column_count:
            return len(graphemes)
        return bisect(range(1, len(graphemes) + 1), column + 4, key=measure_prefix_width)

    text_start, text_stop = sorted(map(count_graphemes_before, (start, stop)))
    return "".join(graphemes[text_start:text_stop])


def _pad_text_box(text_box: NormalizedBox, region: Region) -> NormalizedBox:
    """Pad `text_box` to resemble the regions that the model was trained on."""
    height = text_box.height / region.aspect
    return text_box.add_padding(max(0.2 * height, 0.03 * text_box.width), 0.18 * text_box.height)


def _intersect_boxes(first: NormalizedBox, second: NormalizedBox) -> NormalizedBox:
    return NormalizedBox(
        max(first.left, second.left),
        max(first.top, second.top),
        min(first.right, second.right),
        min(first.bottom, second.bottom),
    )
