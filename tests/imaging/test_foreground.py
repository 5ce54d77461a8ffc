import numpy as np
import pytest

from stedit.imaging.foreground import find_foreground, find_text_box
from stedit.imaging.region import Region
from stedit.imaging.window import get_image_size
from tests.support import BLUE, YELLOW, render_sign


@pytest.mark.parametrize(
    ("background", "text_color"), [(BLUE, YELLOW), (YELLOW, BLUE), ((220, 40, 40), (40, 150, 60))]
)
@pytest.mark.parametrize("pad", [0, 15])
def test_foreground_color_is_text_color(background, text_color, pad):
    image, box = render_sign("HARBOR", background, text_color, pad=pad)
    foreground = find_foreground(image, Region.from_box(box, get_image_size(image)))
    assert np.linalg.norm(foreground.color - text_color) < 12 and not foreground.is_blank


def test_region_without_text_is_blank():
    image, box = render_sign("")
    assert find_foreground(image, Region.from_box(box, get_image_size(image))).is_blank


def test_line_box_fits_text_in_loose_region():
    image, tight = render_sign("Harbour", pad=0)
    loose = np.add(tight, [-50, -4, 10, 14])
    expected = (np.reshape(tight, (2, 2)) - loose[:2]) / (loose[2:] - loose[:2])
    line_box = find_text_box(image, Region.from_box(loose, get_image_size(image)))
    np.testing.assert_allclose(line_box, expected.ravel(), atol=0.04)
