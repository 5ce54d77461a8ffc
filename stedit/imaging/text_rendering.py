"""Rendering of one line of text, with shaping, bidirectional ordering and font fallback."""

import unicodedata
from typing import Literal, NamedTuple

import numpy as np
import regex
from PIL import Image, ImageDraw

from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.fonts import (
    EM_PIXELS,
    FontRun,
    get_cjk_font,
    has_glyphs,
    load_font,
    split_by_font,
)
from stedit.languages import detect_language, is_stackable

MAX_CHARACTERS = 256
_BASELINE_Y = 2 * EM_PIXELS
_SIMPLE_SCRIPTS = r"\p{Latin}\p{Greek}\p{Cyrillic}\p{Han}\p{Hiragana}\p{Katakana}가-힣\p{Common}"
_NEEDS_SHAPING = regex.compile(rf"[\p{{M}}\p{{Cf}}]|[^{_SIMPLE_SCRIPTS}]")
_RTL_CLASSES = r"\p{bc=R}\p{bc=AL}"
_LTR_CLASSES = r"\p{bc=L}"
_STARTS_RTL = regex.compile(f"[^{_LTR_CLASSES}]*[{_RTL_CLASSES}]")

_Direction = Literal["ltr", "rtl"]


class InvisibleTextError(InputError):
    """Raised for a text that renders no pixels. `args[0]` is the text."""

    def __str__(self) -> str:
        return f"the text {self.args[0]!r} has no visible character"


class RenderedText(NamedTuple):
    """A grayscale image of one line of text, with its origin and baseline."""

    coverage: Pixels
    """Coverage from 0 to 255, cropped to the glyphs but never to less than the cap height."""
    origin: int
    """The column index of the text origin."""
    baseline: int
    """The row index of the baseline."""

    @property
    def aspect(self) -> float:
        return self.coverage.shape[1] / self.coverage.shape[0]


def clean_text(text: str) -> str:
    """Return `text` as one NFC line, so that equivalent encodings give the same prompt.

    Raise `InputError` if it has several lines or more than `MAX_CHARACTERS` characters.
    """
    lines = clean_lines(text, MAX_CHARACTERS)
    if len(lines) > 1:
        raise InputError(f"the text {text!r} has several lines; expected one")
    return "".join(lines)


def clean_lines(text: str, max_characters: int) -> list[str]:
    """Return the non-blank lines of `text` in NFC, with whitespace collapsed.

    Raise `InputError` if `text` is longer than `max_characters`.
    """
    if len(text) > max_characters:
        raise InputError(f"the text has {len(text)} characters; the limit is {max_characters}")
    lines = unicodedata.normalize("NFC", text.replace("\ufeff", "")).splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()]


def is_right_to_left(text: str) -> bool:
    return bool(_STARTS_RTL.match(text))


def needs_shaping(text: str) -> bool:
    return bool(_NEEDS_SHAPING.search(text))


def is_visible(text: str) -> bool:
    return bool(regex.search(r"[^\p{Z}\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}\u2800]", text))


def check_drawable(text: str, font: str, language: str | None = None) -> None:
    """Raise the `InputError` that `render_text` would raise, without rendering."""
    if not is_visible(text):
        raise InvisibleTextError(text)
    runs = split_by_font(text, font, language or detect_language(text))
    boxes = [load_font(run.font, needs_shaping(text)).getbbox(run.text) for run in runs]
    # A font may map a character, such as U+FFFC, to an empty glyph.
    if all(top == bottom for _, top, _, bottom in boxes):
        raise InvisibleTextError(text)


def renders_blank(text: str, font: str, language: str | None = None) -> bool:
    """Return whether `text` is not empty, but draws nothing."""
    try:
        check_drawable(text, font, language)
    except InputError as error:
        return bool(text) and isinstance(error, InvisibleTextError)
    return False


def render_text(
    text: str, font: str, language: str | None = None, vertical: bool = False
) -> RenderedText:
    """Render `text` in `font` at `EM_PIXELS`, with fallback fonts for missing glyphs.

    With `vertical`, stackable text is rendered by `render_column` if one font covers it.
    """
    language = language or detect_language(text)
    if vertical and is_stackable(text):
        for candidate in (font, get_cjk_font("NotoSansCJK-Regular", language)):
            if has_glyphs(candidate, text):
                return render_column(text, candidate)
    shaped = needs_shaping(text)
    runs = [
        (run.text, load_font(run.font, shaped), direction if shaped else None)
        for run, direction in _split_in_visual_order(text, font, language)
    ]
    lengths = [face.getlength(run_text, direction=direction) for run_text, face, direction in runs]
    canvas = Image.new("L", (int(sum(lengths)) + 2 * EM_PIXELS, 3 * EM_PIXELS))
    draw = ImageDraw.Draw(canvas)
    pen_x = float(EM_PIXELS)
    for (run_text, face, direction), length in zip(runs, lengths, strict=True):
        draw.text((pen_x, _BASELINE_Y), run_text, 255, face, "ls", direction=direction)
        pen_x += length
    left, top, right, bottom = _get_text_bounds(canvas, text)
    cap_top = _BASELINE_Y + int(load_font(font, False).getbbox("H", anchor="ls")[1])
    top = min(top, cap_top)
    crop = canvas.crop((left, top, right, max(bottom, _BASELINE_Y)))
    return RenderedText(np.asarray(crop), EM_PIXELS - left, _BASELINE_Y - top)


def render_column(text: str, font: str) -> RenderedText:
    """Render `text` as a column of upright characters.

    The result is rotated 90 degrees counterclockwise, to match a rectified vertical region.
    """
    face = load_font(font, True)
    length = int(face.getlength(text, direction="ttb"))
    canvas = Image.new("L", (3 * EM_PIXELS, length + _BASELINE_Y))
    draw = ImageDraw.Draw(canvas)
    draw.text((1.5 * EM_PIXELS, EM_PIXELS), text, 255, face, "mt", direction="ttb")
    left, top, right, bottom = _get_text_bounds(canvas, text)
    crop = canvas.crop((min(left, EM_PIXELS + 6), top, max(right, 2 * EM_PIXELS - 6), bottom))
    return RenderedText(np.asarray(crop.rotate(90, expand=True)), EM_PIXELS - top, crop.width)


def _get_text_bounds(canvas: Image.Image, text: str) -> tuple[int, int, int, int]:
    if box := canvas.getbbox():
        return box
    raise InvisibleTextError(text)


def _split_in_visual_order(text: str, font: str, language: str) -> list[tuple[FontRun, _Direction]]:
    """Return the font runs of `text` and their directions, from left to right.

    Pillow applies bidirectional ordering only within one font.
    """
    is_rtl = is_right_to_left(text)
    directions: tuple[_Direction, _Direction] = ("rtl", "ltr") if is_rtl else ("ltr", "rtl")
    if has_glyphs(font, text):
        return [(FontRun(text, font), directions[0])]
    forward, reverse = (_RTL_CLASSES, _LTR_CLASSES) if is_rtl else (_LTR_CLASSES, _RTL_CLASSES)
    # An embedded span has the opposite direction, and includes the digits and neutrals within it.
    embedded_pattern = rf"([{reverse}](?:[^{forward}]*[{reverse}\d\p{{M}}])?)"
    spans = []
    for index, span in enumerate(regex.split(embedded_pattern, text)):
        direction = directions[index % 2]
        runs = [(run, direction) for run in split_by_font(span, font, language) if run.text]
        spans.append(runs[::-1] if direction == "rtl" else runs)
    if is_rtl:
        spans.reverse()
    return [run for span in spans for run in span]
