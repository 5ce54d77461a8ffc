from statistics import fmean

import pytest

from benchmarks.unseen_fonts import make_pair
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.overlay import write_text
from stedit.imaging.region import Region
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import get_image_size
from stedit.metrics.style import matches_style
from tests.support import YELLOW, generate_scenes, render_sign


def compute_match_rate(samples):
    return fmean(
        bool(matches_style(s.target, s.source, s.get_region(s.labels[0]))) for s in samples
    )


def test_another_word_in_the_same_font_matches():
    fonts = ["NotoSans-Regular", "NotoSerif-BoldItalic"]
    assert compute_match_rate([make_pair(n, font) for n in range(10) for font in fonts]) >= 0.9


@pytest.mark.parametrize("other", ["Bold", "Italic", "BoldItalic"])
def test_different_weight_or_slant_does_not_match(other):
    blank = render_sign("")[0]
    region = Region.from_box((60, 40, 290, 92), get_image_size(blank))
    regular, changed = (
        write_text(
            blank,
            region,
            render_text("Harbour", f"NotoSans-{face}").coverage,
            NormalizedBox().get_corners(region.quad),
            YELLOW,
        )
        for face in ("Regular", other)
    )
    assert matches_style(regular, changed, region) is False


def test_blank_ground_truth_is_unmeasured_and_blank_prediction_fails():
    (image, box), blank = render_sign(), render_sign("")[0]
    region = Region.from_box(box, get_image_size(image))
    assert matches_style(blank, image, region) is None
    assert matches_style(image, blank, region) is False


def test_the_two_words_of_a_synthetic_pair_share_their_style():
    assert compute_match_rate(generate_scenes("test", 60)) >= 0.8
