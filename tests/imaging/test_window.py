import numpy as np

from stedit.imaging.region import Region
from stedit.imaging.window import Window


def test_window_of_region_size_equals_crop():
    image = np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8)
    region = Region.from_box((20, 10, 84, 42), (100, 60))
    assert (Window.from_region(region, (64, 32)).render_view(image) == image[10:42, 20:84]).all()


def test_project_inverts_perspective_view():
    y, x = np.mgrid[:120, :200]
    image = np.dstack([x, 2 * y, x // 2 + y]).astype(np.uint8)
    region = Region.from_polygon([(30, 40), (170, 20), (160, 80), (35, 90)], (200, 120))
    window = Window.from_region(region, (192, 48), (8, 4))
    restored = window.project_to_image(window.render_view(image), region.bounds).astype(int)
    assert np.abs(restored - image[region.bounds.slices])[region.mask].max() <= 2


def test_downscaling_does_not_alias_fine_stripes():
    image = np.zeros((400, 1900, 3), np.uint8)
    image[:, ::2] = 255
    view = Window.from_region(
        Region.from_box((0, 0, 1900, 400), (1900, 400)), (192, 48)
    ).render_view(image)
    assert np.abs(view.astype(int) - 128).max() < 16
