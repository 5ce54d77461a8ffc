"""Font lookup, and font fallback for characters that a font does not cover."""

import functools
import importlib.util
import re
import unicodedata
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fontTools import unicodedata as scripts
from fontTools.ttLib import TTFont, TTLibError
from PIL import ImageFont, features

from stedit.errors import InputError
from stedit.languages import TRADITIONAL_CHINESE, split_graphemes

EM_PIXELS = 56
_INSTALL_ADVICE = (
    "install the Noto fonts with `make languages` (fonts-noto-core and fonts-noto-cjk on Debian)"
)
_FONT_DIRECTORIES = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "/Library/Fonts",
    "~/Library/Fonts",
    "~/.local/share/fonts",
    "~/.fonts",
)
_FALLBACK_FONTS = ("NotoSans-Regular", "NotoSansSymbols-Regular", "NotoSansSymbols2-Regular")
# Noto's CJK collections hold one face for each region's forms of the shared characters.
_CJK_FACE_INDICES = {"ja": 0, "ko": 1, "zh": 2, TRADITIONAL_CHINESE: 3}
_NEUTRAL_SCRIPTS = ("Zyyy", "Zinh")


class FontRun(NamedTuple):
    """A substring and the font that renders it."""

    text: str
    font: str


def get_cjk_font(family: str, language: str) -> str:
    """Return `family#N`, the collection's face for `language`; by default simplified Chinese."""
    return f"{family}#{_CJK_FACE_INDICES.get(language, _CJK_FACE_INDICES['zh'])}"


def resolve_font_path(font: str) -> Path:
    """Return the file of `font`, or raise `InputError`.

    `font` is a path or an installed file's stem, with `#N` for a face of a collection.
    """
    if path := _find_font_file(font):
        return path
    advice = f": {_INSTALL_ADVICE}" if font.startswith("Noto") else " such as DejaVuSans"
    raise InputError(f"font {font!r} is neither a font file nor an installed font{advice}")


def find_installed_font(name: str) -> str:
    """Return the installed font with a display name such as 'DejaVu Serif Bold'.

    `name` is never interpreted as a path. Raise `InputError` if no font matches.
    """
    fonts_by_key = {_normalize_font_name(font): font for font in list_installed_fonts()}
    if match := fonts_by_key.get(_normalize_font_name(name)):
        return match
    truncated_name = name[:80]
    similar_keys = get_close_matches(_normalize_font_name(truncated_name), fonts_by_key, 3, 0.3)
    nearest = ", ".join(fonts_by_key[key] for key in similar_keys) or "DejaVuSans"
    raise InputError(f"font {truncated_name!r} is not installed; the nearest are {nearest}")


def list_installed_fonts() -> list[str]:
    return sorted(_scan_installed_fonts())


def resolve_font_name(font: str) -> str:
    """Return `font` if it is a font file or an installed font; otherwise look up its display name.

    It accepts paths, so use it only for a font that a local user specifies.
    """
    return font if _find_font_file(font) else find_installed_font(font)


def _normalize_font_name(name: str) -> str:
    return re.sub(r"[\W_]|regular", "", name.lower()).replace("oblique", "italic")


@functools.cache
def load_font(font: str, shaped: bool) -> ImageFont.FreeTypeFont:
    """Load `font` at `EM_PIXELS`, with the Raqm layout engine if `shaped`."""
    if shaped and not features.check("raqm"):
        raise InputError(
            "this text needs shaping, for which Pillow requires FriBiDi: "
            "install it with `make languages` (libfribidi0 on Debian)"
        )
    # Use basic layout where it suffices, so that prompts are identical with and without FriBiDi.
    engine = ImageFont.Layout.RAQM if shaped else ImageFont.Layout.BASIC
    try:
        return ImageFont.truetype(
            resolve_font_path(font), EM_PIXELS, _parse_face_index(font), layout_engine=engine
        )
    except OSError as error:
        raise InputError(f"{font}: not a usable font file ({error})") from error


def has_glyphs(font: str, text: str) -> bool:
    """Return whether `font` covers `text`. Joiners and direction marks (Cf) need no glyph."""
    code_points = _load_code_points(font)
    return all(ord(c) in code_points or unicodedata.category(c) == "Cf" for c in text)


def split_by_font(text: str, font: str, language: str) -> list[FontRun]:
    """Split `text` into runs in logical order: `font` where it has the glyphs, otherwise Noto."""
    if has_glyphs(font, text):
        return [FontRun(text, font)]
    runs: list[FontRun] = []
    script_groups = groupby(split_graphemes(text), lambda grapheme: scripts.script(grapheme[0]))
    for script, graphemes in script_groups:
        word = "".join(graphemes)
        is_neutral = script in _NEUTRAL_SCRIPTS
        script_font = f"NotoSans{scripts.script_name(script, '').replace(' ', '')}-Regular"
        fallbacks = (script_font, get_cjk_font("NotoSansCJK-Regular", language), *_FALLBACK_FONTS)
        fonts = [runs[-1].font] if is_neutral and runs else []
        fonts += [font, *filter(_find_font_file, fallbacks)]
        # Letters join only within one font, so use one font for the whole word if possible.
        has_single_font = any(has_glyphs(candidate, word) for candidate in fonts)
        parts = [word] if has_single_font else split_graphemes(word)
        runs += [FontRun(part, _select_font(part, fonts)) for part in parts]
    return [
        FontRun("".join(run.text for run in group), name)
        for name, group in groupby(runs, lambda run: run.font)
    ]


def _select_font(text: str, fonts: list[str]) -> str:
    """Return the first of `fonts` that covers `text`, or raise `InputError`."""
    for font in fonts:
        if has_glyphs(font, text):
            return font
    code_points = " ".join(f"U+{ord(character):04X}" for character in text)
    has_noto = _find_font_file("NotoSans-Regular") and _find_font_file("NotoSansCJK-Regular")
    advice = "pass" if has_noto else f"{_INSTALL_ADVICE}, or pass"
    raise InputError(
        f"no font has a glyph for {text!r} ({code_points}): {advice} a font that covers it"
    )


def _find_font_file(font: str) -> Path | None:
    prefix, _, suffix = font.rpartition("#")
    name = prefix if suffix.isdecimal() else font
    file = Path(name).expanduser()
    return file if file.suffix and file.is_file() else _scan_installed_fonts().get(name)


def _parse_face_index(font: str) -> int:
    suffix = font.rpartition("#")[2]
    return int(suffix) if suffix.isdecimal() else 0


@functools.cache
def _scan_installed_fonts() -> dict[str, Path]:
    """Return the installed font files by stem.

    matplotlib's fonts override the system's, so that prompts are identical on every machine.
    """
    matplotlib = importlib.util.find_spec("matplotlib")  # Importing it costs half a second.
    assert matplotlib is not None and matplotlib.origin is not None
    directories = [
        *map(Path, _FONT_DIRECTORIES),
        Path(matplotlib.origin).parent / "mpl-data/fonts/ttf",
    ]
    return {
        path.stem: path
        for directory in directories
        for path in directory.expanduser().rglob("*.[ot]t[fc]")
    }


@functools.cache
def _load_code_points(font: str) -> frozenset[int]:
    path = resolve_font_path(font)
    try:
        with TTFont(path, fontNumber=_parse_face_index(font), lazy=True) as tables:
            return frozenset(tables.getBestCmap() or ())
    except TTLibError as error:
        raise InputError(f"{font}: not a usable font file ({error})") from error
