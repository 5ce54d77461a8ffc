"""Typefaces for synthetic scenes: bundled fonts and Noto's, varied in weight and slant."""

import functools
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.fonts import get_cjk_font, has_glyphs, load_font
from stedit.imaging.foreground import find_runs
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.region import Region
from stedit.imaging.text_rendering import RenderedText, needs_shaping, render_text
from stedit.languages import Script


class _FontSpec(NamedTuple):
    """A font's sampling weight, italic variant, and range of `Typeface.weight`."""

    sampling_weight: float
    italic: str
    min_stroke_weight: int
    max_stroke_weight: int


# The sampling weights approximate real signs: mostly sans serif, and often bold.
_FONTS = {
    "DejaVuSans": _FontSpec(8, "DejaVuSans-Oblique", -2, 2),
    "DejaVuSans-Bold": _FontSpec(6, "DejaVuSans-BoldOblique", -2, 1),
    "DejaVuSansMono": _FontSpec(0.5, "DejaVuSansMono-Oblique", -1, 2),
    "DejaVuSansMono-Bold": _FontSpec(0.5, "DejaVuSansMono-BoldOblique", -2, 1),
    "DejaVuSerif": _FontSpec(2, "DejaVuSerif-Italic", -1, 1),
    "DejaVuSerif-Bold": _FontSpec(1, "DejaVuSerif-BoldItalic", -1, 1),
    "STIXGeneral": _FontSpec(2, "STIXGeneralItalic", 0, 1),
    "STIXGeneralBol": _FontSpec(1.5, "STIXGeneralBolIta", 0, 1),
}
_STEM_SCALE_RANGE = (0.7, 1.3)
_DEFAULT_SLANT_PROBABILITY = 0.05
_CELL_WIDTH = 40
_CELL_GAP = 3
_FAMILY_WEIGHTS = {
    "arabic": {"DejaVuSans": 6, "NotoSansArabic": 2, "NotoNaskhArabic": 1},
    "bengali": {"NotoSansBengali": 6, "NotoSerifBengali": 1},
    "devanagari": {"NotoSansDevanagari": 6, "NotoSerifDevanagari": 1},
    "thai": {"NotoSansThai": 6, "NotoLoopedThai": 1, "NotoSerifThai": 1},
    "han": {"NotoSansCJK": 6, "NotoSerifCJK": 1},
    "hangul": {"NotoSansCJK": 6, "NotoSerifCJK": 1},
}


@dataclass(frozen=True)
class Typeface:
    """A font with a stroke weight adjustment and a shear."""

    font: str
    weight: int
    """Pixels added to each stroke as rendered; negative for lighter."""
    shear: float
    """The rightward offset of a line's top edge, as a fraction of its height."""
    language: str
    vertical: bool

    @classmethod
    def sample(
        cls,
        rng: Random,
        script: Script = "latin",
        language: str = "en",
        vertical: bool = False,
        slant_probability: float = _DEFAULT_SLANT_PROBABILITY,
    ) -> Typeface:
        """Sample a typeface for `script`.

        `slant_probability` is the probability of italics or a shear, for Latin script only.
        """
        # The recognizers of the other scripts often cannot read slanted text.
        if script != "latin":
            slant_probability = _DEFAULT_SLANT_PROBABILITY
        is_slanted = rng.random() < slant_probability and not vertical
        shear = rng.uniform(0.12, 0.38)  # Always sampled: later values depend on the RNG's state.
        if not is_slanted:
            shear = 0.0
        if families := _FAMILY_WEIGHTS.get(script):
            family = rng.choices(list(families), list(families.values()))[0]
            font = f"{family}-{rng.choice(['Regular', 'Bold'])}".replace("VuSans-Regular", "VuSans")
            if "CJK" in font:
                font = get_cjk_font(font, language)
            return cls(font, rng.randint(0, 1), shear, language, vertical)
        font = rng.choices(list(_FONTS), [spec.sampling_weight for spec in _FONTS.values()])[0]
        font_spec = _FONTS[font]
        italic_probability = 0.15 if "Sans" in font else 0.6
        if is_slanted and rng.random() < italic_probability:
            font = font_spec.italic
            shear = 0.0
        weight = rng.randint(font_spec.min_stroke_weight, font_spec.max_stroke_weight)
        return cls(font, weight, shear, language, vertical)

    def compute_sheared_corners(self, text_box: NormalizedBox, region: Region) -> Points:
        """Return the image corners of `text_box` after the shear, kept inside `region`."""
        shift = self.shear / 2 * (text_box.bottom - text_box.top) / region.aspect
        left = max(text_box.left, shift)
        right = min(text_box.right, 1 - shift)
        top_box, bottom_box = (
            NormalizedBox(left + offset, text_box.top, right + offset, text_box.bottom)
            for offset in (shift, -shift)
        )
        return np.vstack(
            [top_box.get_corners(region.quad)[:2], bottom_box.get_corners(region.quad)[2:]]
        )

    def render_text(self, text: str) -> Pixels:
        """Render `text` as a coverage bitmap, with the font's own spacing."""
        return self._apply_weight(
            render_text(text, self.font, self.language, self.vertical).coverage
        )

    def render_aligned_text(self, text: str, guide: RenderedText, guide_font: str) -> Pixels:
        """Render `text` with each letter at its position in `guide`, rendered in `guide_font`.

        A small model cannot predict another font's spacing, and would learn a blurred average of
        all fonts.
        """
        has_all_glyphs = has_glyphs(self.font, text) and has_glyphs(guide_font, text)
        if self.vertical or needs_shaping(text) or not has_all_glyphs:
            return cv2.resize(
                self.render_text(text), guide.coverage.shape[::-1], interpolation=cv2.INTER_AREA
            )
        rendered = render_text(text, self.font)
        columns = np.interp(
            np.arange(guide.coverage.shape[1]) + 0.5,
            _compute_letter_boundaries(text, guide_font, guide),
            _compute_letter_boundaries(text, self.font, rendered),
        )
        grid = np.meshgrid(columns - 0.5, np.arange(rendered.coverage.shape[0]))
        x, y = (axis.astype(np.float32) for axis in grid)
        return self._apply_weight(cv2.remap(rendered.coverage, x, y, cv2.INTER_LINEAR))

    def _apply_weight(self, bitmap: Pixels) -> Pixels:
        """Dilate or erode the strokes of `bitmap` by `self.weight` pixels."""
        amount = abs(self.weight)
        padded = cv2.copyMakeBorder(bitmap, 0, amount, 0, amount, cv2.BORDER_CONSTANT)
        kernel = np.ones((amount + 1, amount + 1), np.uint8)
        if self.weight >= 0:
            return cv2.dilate(padded, kernel, anchor=(amount, amount))
        return cv2.erode(padded, kernel, anchor=(0, 0))[: -2 * amount, : -2 * amount]


def render_monospaced_text(text: str, font: str) -> RenderedText:
    """Render `text` monospaced: each letter is centered in its cell, and narrowed if necessary."""
    cells = [_render_cell(letter, font) for letter in text]
    baseline = max(cell.baseline for cell in cells)
    descent = max(len(cell.coverage) - cell.baseline for cell in cells)
    paddings = [
        ((baseline - cell_baseline, descent - len(bitmap) + cell_baseline), (0, 0))
        for bitmap, _, cell_baseline in cells
    ]
    bitmap = np.hstack(
        [np.pad(cell.coverage, pad) for cell, pad in zip(cells, paddings, strict=True)]
    )
    return RenderedText(bitmap, 0, baseline)


@functools.cache
def _render_cell(letter: str, font: str) -> RenderedText:
    bitmap, _, baseline = render_text(letter, font)
    width = min(bitmap.shape[1], _CELL_WIDTH - _CELL_GAP)
    bitmap = cv2.resize(bitmap, (width, len(bitmap)), interpolation=cv2.INTER_AREA)
    left = (_CELL_WIDTH - width) // 2
    return RenderedText(np.pad(bitmap, ((0, 0), (left, _CELL_WIDTH - width - left))), 0, baseline)


def match_stem_width(
    bitmap: Pixels, corners: Points, reference: Pixels, reference_corners: Points
) -> Pixels:
    """Dilate or erode `bitmap` horizontally to match the stem width of `reference`.

    The widths are compared after warping to `corners` and `reference_corners`, which stretch the
    two words differently. The change is limited to `_STEM_SCALE_RANGE`.
    """
    stem_width = _measure_stem_width(bitmap)
    scale = np.hypot(*(corners[1] - corners[0])) / bitmap.shape[1]
    reference_length = np.hypot(*(reference_corners[1] - reference_corners[0]))
    target_width = _measure_stem_width(reference) * reference_length / reference.shape[1]
    width_change = stem_width * (np.clip(target_width / scale / stem_width, *_STEM_SCALE_RANGE) - 1)
    radius, fraction = divmod(abs(width_change) / 2, 1)
    morph = cv2.dilate if width_change > 0 else cv2.erode
    inner, outer = (
        morph(bitmap, np.ones((1, 2 * int(radius) + extra), np.uint8)) for extra in (1, 3)
    )
    return cv2.addWeighted(inner, 1 - fraction, outer, fraction, 0)


def _measure_stem_width(bitmap: Pixels) -> float:
    """Return the median length in pixels of the horizontal foreground runs of `bitmap`."""
    runs = find_runs(bitmap > 127)
    return float(np.median(np.diff(runs))) if len(runs) else 1.0


def _compute_letter_boundaries(text: str, font: str, rendered: RenderedText) -> list[float]:
    """Return the x coordinates of the letter boundaries in `rendered`, including both ends."""
    advance_widths = [_get_advance_width(font, character) for character in text[:-1]]
    boundaries = np.cumsum(advance_widths) + rendered.origin
    return [0.0, *boundaries, rendered.coverage.shape[1]]


@functools.cache
def _get_advance_width(font: str, character: str) -> float:
    return load_font(font, False).getlength(character)
