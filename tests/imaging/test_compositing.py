import cv2
import numpy as np

from stedit.imaging.compositing import composite_patch
from stedit.imaging.conditioning import Edit, StyleReference
from stedit.imaging.redaction import redact_region
from stedit.imaging.region import Box, Region
from stedit.imaging.window import Window, get_image_size
from stedit.metrics.image_quality import compute_foreground_color_error
from tests.support import BLUE, YELLOW, render_sign


def run_compositing(image, region, generated):
    """Return `image` with `generated` composited into `region` as if it were the model output."""
    window = Window.from_region(region, (192, 48), (8, 4))
    scene = window.render_view(generated).astype(np.float32)
    redaction = redact_region(image, region)
    style = StyleReference(redaction.placeholder, region, has_same_background=True)
    result = redaction.erased
    composite_patch(result, Edit(region, "new", style=style), window, scene, 0, keeps_style=True)
    return result


def test_pixels_outside_irregular_mask_are_unchanged():
    image, other = np.random.default_rng(0).integers(0, 256, (2, 60, 200, 3), np.uint8)
    mask = np.random.default_rng(1).random((60, 200)) < 0.8
    result = run_compositing(image, Region.from_mask(mask), other)
    assert (result[~mask] == image[~mask]).all() and (result[mask] != image[mask]).mean() > 0.9


def test_constant_color_offset_is_removed():
    image, box = render_sign("")
    result = run_compositing(image, Region.from_box(box, get_image_size(image)), image + 10)
    assert np.abs(result.astype(int) - image).max() <= 2


def test_old_text_does_not_remain_at_edge_of_tight_box():
    image, box = render_sign("HELM", height=160, pad=0)
    result = run_compositing(
        image, Region.from_box(box, get_image_size(image)), render_sign("", height=160)[0]
    )
    assert np.abs(result[Box(*box).slices] - np.array(BLUE)).max() < 25


def test_upscaled_text_is_sharpened():
    image, box = render_sign(height=240, pad=20)
    region = Region.from_box(box, get_image_size(image))
    window = Window.from_region(region, (192, 48), (8, 4))

    def count_midtones(pixels):
        return ((pixels[..., 0] > 80) & (pixels[..., 0] < 190)).sum()

    projected = window.project_to_image(window.render_view(image), region.bounds)
    assert count_midtones(run_compositing(image, region, image)) < count_midtones(projected) / 2


def test_source_noise_level_is_preserved():
    smooth, box = render_sign("")
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 5, smooth.shape[:2]), (0, 0), 0.5)
    image = (smooth + noise[..., None]).round().astype(np.uint8)
    result = run_compositing(image, Region.from_box(box, get_image_size(image)), smooth)
    assert 0.7 < result[Box(*box).slices][..., 2].std() / noise.std() < 1.3


def test_background_texture_is_preserved_between_new_letters():
    (old, box), new = render_sign("I        I"), render_sign("H        H")[0]
    texture = cv2.resize(np.random.default_rng(0).normal(0, 8, (44, 117)), get_image_size(old))
    image = (old + texture[..., None]).clip(0, 255).astype(np.uint8)
    result = run_compositing(image, Region.from_box(box, get_image_size(image)), new)
    between = np.s_[box[1] : box[3], 160:192, 2]
    assert 0.7 < result[between].std() / image[between].std() < 1.3


def test_faint_shadow_on_smooth_background_is_removed_with_text():
    (old, box), new = render_sign("Marketing", pad=7), render_sign("WHOMEVER")[0]
    letters = cv2.dilate(((old != BLUE) | (new != BLUE)).any(2).view(np.uint8), np.ones((5, 5)))
    shadow = np.roll((old != BLUE).any(2), (6, 6), (0, 1)) & (old == BLUE).all(2)
    image = old - 16 * shadow[..., None].astype(np.uint8)
    noisy = (new + np.random.default_rng(0).normal(0, 2, new.shape)).clip(0, 255).astype(np.uint8)
    result = run_compositing(image, Region.from_box(box, get_image_size(image)), noisy)
    assert np.abs(result[shadow & (letters == 0)].mean(0) - BLUE).max() < 6


def test_low_contrast_strokes_are_restored_to_source_color():
    image, box = render_sign()
    region = Region.from_box(box, get_image_size(image))
    low_contrast = render_sign(
        "Quiet", foreground=tuple((3 * a + b) // 4 for a, b in zip(YELLOW, BLUE, strict=True))
    )[0]
    assert compute_foreground_color_error(image, low_contrast, region) > 60
    assert (
        compute_foreground_color_error(image, run_compositing(image, region, low_contrast), region)
        < 20
    )
