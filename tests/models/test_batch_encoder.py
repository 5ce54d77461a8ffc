import numpy as np
import pytest
import torch
from diffusers import FluxFillPipeline

from stedit.config.loader import load_recipe
from stedit.config.schema import PromptsConfig
from stedit.imaging.conditioning import Edit, build_conditioning_images
from stedit.imaging.region import Box, Region
from stedit.imaging.window import get_image_size
from stedit.models.batch_encoder import BatchEncoder, pack_latents, unpack_latents
from stedit.models.factory import load_frozen_encoders
from stedit.models.registry import get_model_spec
from tests.support import render_sign

IMAGE, BOX = render_sign()


@pytest.fixture(params=["window channel", "window canvas", "whole channel", "whole canvas"])
def recipe(request):
    view, layout = request.param.split()
    height = 48 if view == "window" else 96
    overrides = [f"inputs.view={view}", f"inputs.layout={layout}", f"inputs.height={height}"]
    return load_recipe("nano", overrides)


def create_encoder(recipe, image=IMAGE, text="Quiet", glyph=True, style=True):
    edit = Edit(Region.from_box(BOX, get_image_size(image)), text)
    conditioning = build_conditioning_images(
        image, edit, recipe.inputs, PromptsConfig(glyph=glyph, style=style)
    )
    return BatchEncoder(
        [conditioning],
        [0],
        recipe.inputs,
        load_frozen_encoders(get_model_spec(recipe.inputs, recipe.model), "cpu", "fp32"),
    ), conditioning


def compare_conditions(first, second):
    pairs = zip(first[0].encode_condition(), second[0].encode_condition(), strict=True)
    return [torch.equal(a, b) for a, b in pairs]


def test_latent_packing_matches_flux_fill():
    latents = torch.randn(2, 16, 6, 24)
    assert torch.equal(pack_latents(latents), FluxFillPipeline._pack_latents(latents, 2, 16, 6, 24))
    assert torch.equal(unpack_latents(pack_latents(latents), 12), latents)


def test_image_round_trips_through_latents(recipe):
    encoder, conditioning = create_encoder(recipe)
    tokens = encoder.encode_scenes([conditioning.source])
    assert tokens.shape[1] == np.prod(get_model_spec(recipe.inputs, recipe.model).grid)
    assert np.abs(encoder.decode_scenes(tokens)[0] - conditioning.source).mean() < 10


def test_condition_mask_covers_inpaint_region_and_no_prompt_strip(recipe):
    encoder, conditioning = create_encoder(recipe)
    assert encoder.encode_condition().mask.sum() == conditioning.inpaint_mask.sum() > 0


def test_source_region_reaches_model_only_through_style_prompt(recipe):
    other = IMAGE.copy()
    other[Box(*BOX).slices] = np.random.default_rng(0).integers(0, 256, (*Box(*BOX).size[::-1], 3))
    assert all(
        compare_conditions(
            create_encoder(recipe, style=False), create_encoder(recipe, other, style=False)
        )
    )
    assert not all(compare_conditions(create_encoder(recipe), create_encoder(recipe, other)))


def test_disabling_glyph_removes_glyph_image_and_keeps_text_prompt(recipe):
    without_glyph = [create_encoder(recipe, text=text, glyph=False) for text in ("Quiet", "4072")]
    assert compare_conditions(*without_glyph) == [True, True, False, True]
    assert compare_conditions(create_encoder(recipe), create_encoder(recipe, text="4072")) == [
        False,
        True,
        False,
        True,
    ]
