from dataclasses import replace
from random import Random

import cv2
import numpy as np
import pytest

from stedit.config.loader import load_recipe
from stedit.data.augmentation import augment_sample
from stedit.data.sample import Label, Sample, StyleImage
from stedit.errors import RunError
from stedit.imaging.conditioning import build_conditioning_images
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.region import get_box_corners

SEEDS = range(12)
RECIPES = ["nano", "paper", "diffste"]
PLUGIN_SOURCE = """
from dataclasses import replace
from stedit import InputError

def add_offset(sample, rng, extra):
    return replace(sample, source=sample.source + extra["offset"])
def return_nothing(sample, rng, extra):
    pass
def return_floats(sample, rng, extra):
    return replace(sample, source=sample.source / 255)
def drop_labels(sample, rng, extra):
    return replace(sample, labels=())
def crop_source(sample, rng, extra):
    return replace(sample, source=sample.source[1:])
def raise_input_error(sample, rng, extra):
    raise InputError("no such texture")
"""


def create_pair(left=200, top=150):
    """Return a pair whose text box is red on the left and green on the right, on gray."""
    image = np.full((360, 640, 3), 120, np.uint8)
    image[top + 8 : top + 32, left + 16 : left + 80] = (220, 30, 30)
    image[top + 8 : top + 32, left + 80 : left + 144] = (30, 220, 30)
    image[top + 50 : top + 70, left : left + 60] = (30, 30, 220)
    polygon = get_box_corners(left, top, left + 160, top + 40)
    label = Label(polygon, "old", "new", "en", NormalizedBox(0.1, 0.2, 0.9, 0.8))
    neighbor = Label(get_box_corners(left, top + 50, left + 60, top + 70), "other", "other", "en")
    return Sample("pair", image, (label, neighbor), image.copy(), StyleImage(image.copy(), polygon))


def find_pixels(image, channel):
    """Return the centers, as (x, y), of the pixels in which `channel` is bright."""
    return np.argwhere(image[..., channel] > 190)[:, ::-1] + 0.5


def measure_coverage(points, polygon):
    """Return the fraction of `polygon`'s area that `points` cover; all must be inside it."""
    outline = polygon.astype(np.float32)
    hull = cv2.convexHull(points.astype(np.float32))[:, 0]
    assert min(cv2.pointPolygonTest(outline, point.tolist(), True) for point in hull) > -1
    return len(points) / cv2.contourArea(outline)


def test_sample_is_untouched_without_augmentation():
    sample = create_pair()
    assert augment_sample(sample, Random(0), load_recipe()) is sample


@pytest.mark.parametrize("name", RECIPES)
def test_images_get_one_transform_that_depends_only_on_the_seed(name):
    recipe = load_recipe(name, ["augment.color=1", "augment.geometry=1"])
    sample = create_pair()
    outputs = set()
    for seed in SEEDS:
        result = augment_sample(sample, Random(seed), recipe)
        assert np.array_equal(result.source, augment_sample(sample, Random(seed), recipe).source)
        assert np.array_equal(result.source, result.target)
        assert np.array_equal(result.source, result.style.image)
        assert np.array_equal(result.labels[0].polygon, result.style.polygon)
        outputs.add(result.source.tobytes())
    assert len(outputs) == len(SEEDS)
    assert np.array_equal(sample.source, create_pair().source)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("corner", [(200, 150), (14, 8), (470, 200)])
def test_polygons_follow_the_text_which_stays_whole_and_unflipped(name, corner):
    recipe = load_recipe(name, ["augment.geometry=1"])
    for seed in SEEDS:
        result = augment_sample(create_pair(*corner), Random(seed), recipe)
        label, neighbor = result.labels
        red, green, blue = (find_pixels(result.source, channel) for channel in range(3))
        text_box = label.line.get_corners(result.get_region(label).quad)
        assert measure_coverage(np.vstack([red, green]), text_box) > 0.55
        assert measure_coverage(blue, neighbor.polygon) > 0.6
        assert red[:, 0].mean() < green[:, 0].mean() and red[:, 1].mean() < blue[:, 1].mean()
        assert (label.polygon >= 0).all() and (label.polygon <= result.source.shape[1::-1]).all()


@pytest.mark.parametrize("name", RECIPES)
def test_no_pixel_comes_from_outside_the_image(name):
    """A replicated or constant border would extend the one-pixel frame into a solid area."""
    image = np.pad(np.zeros((118, 238, 3), np.uint8), [(1, 1), (1, 1), (0, 0)], constant_values=255)
    sample = Sample("frame", image, (Label(get_box_corners(70, 45, 170, 75), "a", "a", "en"),))
    recipe = load_recipe(name, ["augment.geometry=1"])
    for seed in SEEDS:
        result = augment_sample(sample, Random(seed), recipe)
        assert result is not sample and result.source[2:-2, 2:-2].max() < 64


def test_window_view_does_not_undo_the_geometry():
    recipe = load_recipe("nano", ["augment.geometry=1"])

    def render_view(sample):
        edit = sample.create_edit(sample.labels[0])
        prompts = recipe.pretrain.prompts
        return build_conditioning_images(sample.source, edit, recipe.inputs, prompts).source

    sample = create_pair()
    views = [render_view(augment_sample(sample, Random(seed), recipe)) for seed in SEEDS]
    height_differences = [
        find_pixels(view, 0)[:, 1].mean() - find_pixels(view, 1)[:, 1].mean() for view in views
    ]
    assert min(height_differences) < -1 and max(height_differences) > 1


def test_word_crop_has_no_surroundings_so_it_is_not_warped():
    label = Label(get_box_corners(0, 0, 640, 360), "a", "a", "en")
    sample = Sample("crop", create_pair().source, (label,))
    assert augment_sample(sample, Random(0), load_recipe("nano", ["augment.geometry=1"])) is sample


def test_clipping_does_not_erase_the_faint_end_of_a_word():
    image = np.full((40, 240, 3), 250, np.uint8)
    image[10:30, :160:2] = 20
    image[10:30, 160::2] = 215
    sample = Sample("faint", image, (Label(get_box_corners(0, 0, 240, 40), "a", "a", "en"),))
    recipe = load_recipe("nano", ["augment.color=1"])
    for seed in range(40):
        faint_end = augment_sample(sample, Random(seed), recipe).source[20, -2:].astype(int)
        assert np.linalg.norm(faint_end[0] - faint_end[1]) > 35


def test_color_that_an_instruction_names_is_preserved():
    sample = create_pair()
    sample = replace(sample, labels=(replace(sample.labels[0], color="red"),))
    assert augment_sample(sample, Random(0), load_recipe("nano", ["augment.color=1"])) is sample


@pytest.fixture
def apply_plugins(tmp_path, monkeypatch):
    (tmp_path / "my_augmentations.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def augment_pair(*functions):
        specs = ",".join(f"my_augmentations:{function}" for function in functions)
        recipe = load_recipe("nano", [f"plugins.augmentations={specs}", "extra.offset=3"])
        return augment_sample(create_pair(), Random(0), recipe)

    return augment_pair


def test_plugins_are_chained_and_get_their_settings(apply_plugins):
    assert apply_plugins("add_offset", "add_offset").source[0, 0].tolist() == [126] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("return_nothing", "expected a Sample, got None"),
        ("return_floats", "source must be uint8 .* got a float64 array"),
        ("drop_labels", "labels must be a tuple"),
        ("crop_source", "target has shape"),
        ("raise_input_error", "no such texture"),
        ("missing", "has no attribute 'missing'"),
    ],
)
def test_faulty_plugin_ends_the_run_with_its_name(apply_plugins, function, message):
    with pytest.raises(RunError, match=f"my_augmentations:{function} .*sample pair: .*{message}"):
        apply_plugins(function)
