import numpy as np
import pytest

from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.overlay import write_text
from stedit.imaging.placeholder import is_placeholder
from stedit.imaging.redaction import redact_region
from stedit.imaging.region import Region
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import get_image_size
from stedit.metrics.style import measure_style
from tests.support import BLUE, YELLOW, evaluate_samples, generate_scenes, render_sign


@pytest.mark.parametrize("face", ["Regular", "Bold", "Italic"])
def test_placeholder_has_the_old_color_weight_and_slant(recognizer, face):
    blank = render_sign("")[0]
    region = Region.from_box((60, 40, 290, 92), get_image_size(blank))
    coverage = render_text("Harbour", f"NotoSans-{face}").coverage
    image = write_text(blank, region, coverage, NormalizedBox().get_corners(region.quad), YELLOW)
    placeholder = redact_region(image, region).placeholder
    expected, actual = measure_style(image, region), measure_style(placeholder, region)
    assert np.linalg.norm(actual.foreground_color - expected.foreground_color) < 15
    assert actual.stroke_width == pytest.approx(expected.stroke_width, rel=0.2)
    assert actual.slant == pytest.approx(expected.slant, abs=4)
    assert is_placeholder(recognizer.recognize_region(placeholder, region))


def test_an_object_in_the_margin_is_preserved():
    image, box = render_sign(pad=22)
    image = image.copy()
    image[: box[1] + 6] = (200, 200, 200)
    erased = redact_region(image, Region.from_box(box, get_image_size(image))).erased
    assert (erased[: box[1] + 6] == 200).all()
    assert np.abs(erased[box[1] + 6 :] - np.array(BLUE)).max() <= 2


def test_neighboring_text_is_not_copied_as_texture():
    word, box = render_sign()
    tile = word[box[1] : box[3], box[0] : box[2]]
    page = np.tile(tile, (3, 3, 1))
    width, height = get_image_size(tile)
    region = Region.from_box((width, height, 2 * width, 2 * height), get_image_size(page))
    erased = redact_region(page, region).erased
    assert np.abs(erased[region.bounds.slices] - np.array(BLUE)).max() <= 4


def test_copying_the_placeholder_counts_as_copying():
    def copy_placeholders(cases):
        return [redact_region(case.source, case.edits[0].region).placeholder for case in cases]

    assert evaluate_samples(copy_placeholders, generate_scenes("test", 12)).copy_rate > 0.7
