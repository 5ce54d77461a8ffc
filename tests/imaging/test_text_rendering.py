"""Tests of text shaping, direction and font fallback."""

import cv2
import numpy as np
import pytest
from PIL import features

from stedit.errors import InputError
from stedit.imaging import fonts
from stedit.imaging.text_rendering import clean_text, render_text


def render_coverage(text, **options):
    return render_text(text, "DejaVuSans", **options).coverage


def count_components(text):
    return cv2.connectedComponents((render_coverage(text) > 100).view(np.uint8))[0] - 1


def find_text_column(text, coverage):
    """Return the pixel column at which `text` appears in the rendered `coverage`."""
    padded = np.pad(coverage, 30)
    match = cv2.matchTemplate(padded, render_coverage(text), cv2.TM_CCOEFF_NORMED)
    assert match.max() > 0.9
    return match.max(0).argmax() - 30


def test_arabic_letters_join():
    assert (count_components("محمل"), count_components("م ح م ل")) == (1, 4)


@pytest.mark.parametrize(("consonant", "syllable"), [("क", "कि"), ("ক", "কে")])
def test_a_vowel_sign_moves_before_its_consonant(consonant, syllable):
    assert find_text_column(consonant, render_coverage(syllable)) > 8


@pytest.mark.parametrize(("joined", "apart"), [("क्ष", "कष"), ("ক্ষ", "কষ")])
def test_consonants_form_conjunct_ligatures(joined, apart):
    assert render_coverage(joined).shape[1] < 0.75 * render_coverage(apart).shape[1]


def test_thai_tone_mark_stacks_above_the_vowel():
    assert (
        render_coverage("ที่").shape[0] > render_coverage("ที").shape[0] + 6
        and count_components("ที่") == 3
    )


@pytest.mark.parametrize(
    ("text", "left_to_right"),
    [
        ("سلام Tokyo بحر", ["بحر", "Tokyo", "سلام"]),
        ("سلام Tokyo 東京 بحر", ["بحر", "Tokyo", "東京", "سلام"]),
        ("Tokyo سلام بحر 東京", ["Tokyo", "بحر", "سلام", "東京"]),
        ("दिल्ली Tokyo กรุง", ["दिल्ली", "Tokyo", "กรุง"]),
    ],
)
def test_mixed_script_text_preserves_order_across_fonts(text, left_to_right):
    positions = [find_text_column(word, render_coverage(text)) for word in left_to_right]
    assert positions == sorted(positions)


def test_chinese_characters_use_regional_glyph_forms():
    regions = {"ja": "JP", "ko": "KR", "zh": "SC", "zh-Hant": "TC"}
    for language, region in regions.items():
        [font_run] = fonts.split_by_font("直", "DejaVuSans", language)
        assert fonts.load_font(font_run.font, False).getname()[0].endswith(region)
    assert not np.array_equal(
        render_coverage("直", language="ja"), render_coverage("直", language="zh")
    )


def test_vertical_text_keeps_characters_upright_and_rotates_long_vowel_mark():
    column = np.ascontiguousarray(np.rot90(render_coverage("東ー", vertical=True), -1))
    assert find_text_column("東", column[:60]) < 6
    rows, columns = np.nonzero(column[62:] > 100)
    assert np.ptp(rows) > 3 * np.ptp(columns)
    assert np.array_equal(render_coverage("Hotel", vertical=True), render_coverage("Hotel"))


@pytest.fixture
def _fresh_fonts():
    caches = (fonts._scan_installed_fonts, fonts.load_font)
    [cache.cache_clear() for cache in caches]
    yield
    [cache.cache_clear() for cache in caches]


@pytest.mark.usefixtures("_fresh_fonts")
def test_missing_font_or_shaper_error_names_package(monkeypatch):
    monkeypatch.setattr(fonts, "_FONT_DIRECTORIES", ())
    with pytest.raises(InputError, match=r"'漢' \(U\+6F22\).*fonts-noto-cjk"):
        render_coverage("a漢")
    monkeypatch.setattr(features, "check", lambda feature: False)
    with pytest.raises(InputError, match="libfribidi0"):
        render_coverage("سلام")
    assert render_coverage("Café Москва").any()


def test_clean_text_normalizes_unicode_and_whitespace():
    assert clean_text("\ufeff Cafe\u0301\u00a0 noir\r\n") == "Café noir"


@pytest.mark.parametrize(("text", "message"), [("a\nb", "several lines"), ("a" * 257, "limit")])
def test_multiline_or_overlong_text_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        clean_text(text)
