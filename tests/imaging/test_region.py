from contextlib import nullcontext

import numpy as np
import pytest

from stedit.errors import InputError
from stedit.imaging.region import Box, Region, get_box_corners

SIZE = (100, 60)
FULL_IMAGE_BOX = Box(0, 0, *SIZE)
QUAD = np.array([[10.0, 12], [80, 5], [84, 30], [12, 40]])


def test_box_mask_is_exact_and_clipped_to_image():
    expected = np.zeros(SIZE[::-1], bool)
    expected[10:30, :50] = True
    assert (Region.from_box((-5, 10, 50, 30), SIZE).crop_mask(FULL_IMAGE_BOX) == expected).all()


def test_polygon_mask_contains_only_fully_covered_pixels():
    y, x = np.mgrid[: SIZE[1] + 1, : SIZE[0] + 1]
    corner_inside = np.ones(x.shape, bool)
    for (x0, y0), (x1, y1) in zip(QUAD, np.roll(QUAD, -1, 0), strict=True):
        corner_inside &= (x1 - x0) * (y - y0) >= (y1 - y0) * (x - x0)
    expected = np.lib.stride_tricks.sliding_window_view(corner_inside, (2, 2)).all((2, 3))
    assert (Region.from_polygon(QUAD, SIZE).crop_mask(FULL_IMAGE_BOX) == expected).all()


def test_concave_polygon_mask_excludes_its_notch():
    notched = [(0, 0), (30, 0), (30, 20), (50, 20), (50, 0), (90, 0), (90, 40), (0, 40)]
    mask = Region.from_polygon(notched, SIZE).crop_mask(FULL_IMAGE_BOX)
    assert mask.sum() == 90 * 40 - 20 * 20 and not mask[:20, 30:50].any()


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("direction", [1, -1])
def test_quad_is_upright_for_any_corner_order(shift, direction):
    assert (Region.from_polygon(np.roll(QUAD, shift, 0)[::direction], SIZE).quad == QUAD).all()


def test_quad_of_rectangular_mask_equals_its_box():
    mask = Region.from_box((10, 10, 70, 30), SIZE).crop_mask(FULL_IMAGE_BOX)
    np.testing.assert_allclose(
        Region.from_mask(mask).quad, get_box_corners(10, 10, 70, 30), atol=1e-3
    )


def test_tall_region_rotates_for_word_but_not_single_letter():
    tall = Region.from_box((0, 0, 10, 50), SIZE)
    assert (tall.orient_for_text("word").extent, tall.orient_for_text("I").extent) == (
        (50, 10),
        (10, 50),
    )


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((50, 10, 20, 30), "not x,y,width,height"),
        ((200, 0, 300, 20), "covers no pixel"),
        ((0.1, 0.2, 0.8, 0.5), "coordinates are in pixels"),
        ((0, 0, np.nan, 9), "empty"),
    ],
)
def test_invalid_box_raises_with_reason(box, message):
    with pytest.raises(InputError, match=message):
        Region.from_box(box, SIZE)


def test_empty_mask_and_degenerate_polygon_are_rejected():
    with pytest.raises(InputError, match="mask is empty"):
        Region.from_mask(np.zeros((9, 9), bool))
    with pytest.raises(InputError, match="too small"):
        Region.from_polygon([(0, 0), (20, 20), (40, 40)], SIZE)


@pytest.mark.parametrize(
    ("boxes", "invert", "message"),
    [
        ([(10, 10, 90, 30), (100, 10, 170, 30)], False, None),
        ([(left, 10, left + 8, 30) for left in range(10, 100, 12)], False, None),
        ([(0, 10, 30, 20), (270, 10, 300, 20)], False, "2 areas"),
        ([(10, 10, 90, 30)], True, "invert"),
    ],
)
def test_mask_must_mark_a_single_text_area(boxes, invert, message):
    mask = np.zeros((100, 300), bool)
    for box in boxes:
        mask[Box(*box).slices] = True
    with pytest.raises(InputError, match=message) if message else nullcontext():
        assert Region.from_mask(mask ^ invert).extent[1] == 20
