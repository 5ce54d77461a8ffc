from random import Random

import numpy as np
import pytest

from stedit.config.loader import load_recipe
from stedit.data.mask_augmentation import stretch_mask
from stedit.data.synthetic.generation import generate_split_sample
from stedit.imaging.conditioning import build_conditioning_images, lay_out_text
from stedit.imaging.region import Box
from stedit.imaging.window import get_image_size

DIFFSTE = load_recipe("diffste", ["pretrain.stretch=2"])


def get_mask(region, image):
    return region.crop_mask(Box(0, 0, *get_image_size(image)))


@pytest.mark.parametrize("labelled", [True, False])
def test_mask_stretches_along_text_and_avoids_other_text(labelled):
    extent_ratios = []
    for index in range(80):
        scene = generate_split_sample(DIFFSTE, "singles", index)
        image, (target_label, *others) = scene.source, scene.labels
        polygons = [label.polygon for label in others] * labelled
        edit = scene.create_edit(target_label)
        stretched = stretch_mask(
            image, edit, polygons, Random(index), DIFFSTE.inputs, DIFFSTE.pretrain
        )
        before, after = get_mask(edit.region, image), get_mask(stretched.region, image)
        assert after[before].all()
        for label in others:
            quad = label.polygon if labelled else label.line.get_corners(label.polygon)
            other = get_mask(type(edit.region).from_polygon(quad, get_image_size(image)), image)
            assert (after & other).sum() <= 0.03 * other.sum()
        extent_ratios.append(np.divide(stretched.region.extent, edit.region.extent))
    length_ratios, height_ratios = np.transpose(extent_ratios)
    assert (
        length_ratios.min() >= 1
        and np.median(length_ratios) > 1.15
        and np.abs(height_ratios - 1).max() < 0.15
    )


def test_mask_stretch_preserves_glyph_position():
    recipe, stretched_count = load_recipe("nano", ["pretrain.stretch=0.3"]), 0
    settings = recipe.inputs, recipe.pretrain.prompts
    for index in range(20):
        scene = generate_split_sample(recipe, "singles", index)
        edit = scene.create_edit(scene.labels[0])
        stretched = stretch_mask(
            scene.source, edit, [], Random(index), recipe.inputs, recipe.pretrain
        )
        text_quads = [
            lay_out_text(scene.source, e, *settings)[1].get_corners(e.region.quad)
            for e in (edit, stretched)
        ]
        np.testing.assert_allclose(*text_quads, atol=0.01)
        assert build_conditioning_images(scene.source, stretched, *settings).glyph.any()
        stretched_count += stretched.region.aspect > edit.region.aspect
    assert stretched_count > 5
