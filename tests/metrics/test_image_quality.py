import numpy as np
import pytest

from stedit.imaging.foreground import find_foreground
from stedit.imaging.region import Region
from stedit.imaging.window import get_image_size
from stedit.metrics.image_quality import compute_foreground_color_error, compute_psnr_ssim
from stedit.metrics.style import measure_style_change
from tests.support import BLUE, YELLOW, render_sign


def test_ink_error_is_text_color_distance_for_any_words():
    truth, box = render_sign("Market", foreground=(250, 200, 100))
    edited, _ = render_sign("Harbor", foreground=(220, 160, 100))
    assert compute_foreground_color_error(
        truth, edited, Region.from_box(box, get_image_size(truth))
    ) == pytest.approx(50, abs=4)


def render_cluttered_sign(text, background, foreground, yellow_width):
    """Return a sign whose border is blue, but yellow in the leftmost `yellow_width` columns."""
    image = render_sign(text, background, foreground)[0].copy()
    region = Region.from_box((90, 40, 262, 94), get_image_size(image))
    border = np.ones(image.shape[:2], bool)
    border[47:87, 100:252] = False
    image[border] = BLUE
    image[:, :yellow_width][border[:, :yellow_width]] = YELLOW
    return image, region


@pytest.mark.parametrize("texts", [("", ""), ("Market", "Harbor")])
def test_metrics_agree_on_the_foreground_in_an_ambiguous_region(texts):
    first, region = render_cluttered_sign("Market", BLUE, YELLOW, 185)
    second, _ = render_cluttered_sign("Harbor", BLUE, YELLOW, 160)
    colors = [find_foreground(image, region).color for image in (first, second)]
    assert np.linalg.norm(colors[0] - colors[1]) > 200
    assert "colour" not in str(measure_style_change(first, second, region, *texts))
    assert compute_foreground_color_error(first, second, region, texts) < 15
    assert compute_foreground_color_error(second, first, region, texts[::-1]) < 15


def test_inversion_inside_an_unchanged_border_has_a_large_ink_error():
    first, region = render_cluttered_sign("Market", BLUE, YELLOW, 160)
    second, _ = render_cluttered_sign("Harbor", YELLOW, BLUE, 185)
    assert compute_foreground_color_error(first, second, region, ("Market", "Harbor")) > 200


@pytest.mark.parametrize(
    ("background", "foreground"), [(YELLOW, BLUE), (BLUE, (255, 40, 40)), (BLUE, (0, 0, 0))]
)
def test_inverted_or_recolored_text_has_a_large_ink_error(background, foreground):
    truth, box = render_sign("Market")
    region, edited = Region.from_box(box, get_image_size(truth)), truth.copy()
    edited[region.bounds.slices] = render_sign("Harbor", background, foreground)[0][
        region.bounds.slices
    ]
    expected = np.linalg.norm(np.subtract(foreground, YELLOW))
    assert compute_foreground_color_error(truth, edited, region) == pytest.approx(expected, abs=15)
    assert "text's colour moved" in measure_style_change(truth, edited, region, "Market", "Harbor")


def test_psnr_and_ssim_use_only_the_region():
    truth, box = render_sign()
    region, edited = Region.from_box(box, get_image_size(truth)), np.zeros_like(truth)
    edited[region.bounds.slices] = truth[region.bounds.slices]
    assert compute_psnr_ssim(truth, edited, region) == (100, 1)
    psnr, ssim = compute_psnr_ssim(truth, truth - 10, region)
    assert psnr == pytest.approx(20 * np.log10(25.5)) and 0.9 < ssim < 1
