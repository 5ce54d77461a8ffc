import pytest

from stedit.imaging.glyphs import NormalizedBox, fit_text_box, render_glyph_strip


def test_empty_text_renders_black_glyph_strip():
    assert not render_glyph_strip(None, (192, 48)).any()


@pytest.mark.parametrize("text_aspect", [0.2, 1, 4, 30])
def test_fitted_text_is_within_region_with_limited_stretch(text_aspect):
    left, top, right, bottom = fit_text_box(
        text_aspect, NormalizedBox(0.3, 0.1, 1.0, 0.9), region_aspect=4
    )
    assert 0 < left < right < 1 and 0 < top < bottom < 1
    assert 4 * (right - left) / (bottom - top) < 1.21 * text_aspect
