"""Tests against diffusers' UNet and inpainting pipeline, on a miniature of the real classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionInpaintPipeline, UNet2DConditionModel
from torch.utils.flop_counter import FlopCounterMode

from stedit import Editor, InputError
from stedit.config.loader import load_recipe
from stedit.imaging.conditioning import Edit, TextPrompt, build_conditioning_images
from stedit.imaging.region import Region
from stedit.imaging.window import get_image_size
from stedit.models.batch_encoder import BatchEncoder, Condition, pack_latents, unpack_latents
from stedit.models.diffste.attention import DualAttention
from stedit.models.diffste.component_configs import UNetConfig
from stedit.models.factory import (
    create_empty_denoiser,
    create_initial_weights,
    load_denoiser,
    load_frozen_encoders,
    read_stored_weights,
)
from stedit.models.model_card import ModelCard
from stedit.training.engine import export_model
from stedit.training.resolution import resolve_cooldown_spec, resolve_pretrain_spec
from tests.support import create_engine, get_small_diffste_overrides, render_sign, train_phase

IMAGE, BOX = render_sign()


def load_diffste_recipe(base, *overrides):
    return load_recipe(
        "diffste", [*get_small_diffste_overrides(base), "train.precision=fp32", *overrides]
    )


def create_encoder(card, prompt=None):
    edit = Edit(Region.from_box(BOX, get_image_size(IMAGE)), "QUIET")
    conditioning = build_conditioning_images(IMAGE, edit, card.inputs, card.prompts)
    conditioning = replace(conditioning, text_prompt=prompt or conditioning.text_prompt)
    return BatchEncoder(
        [conditioning], [7], card.inputs, load_frozen_encoders(card.model_spec, "cpu", "fp32")
    ), conditioning


def create_untrained_denoiser(recipe):
    card = ModelCard.from_recipe(recipe, "pretrain")
    return card, load_denoiser(
        card.model_spec, create_initial_weights(card.model_spec, 0), "cpu", "fp32"
    )


def test_latents_without_character_encoder_match_diffusers_pipeline(inpainting):
    card = ModelCard.from_recipe(
        load_diffste_recipe(inpainting, "model.characters=false"), "pretrain"
    )
    encoder, conditioning = create_encoder(card)
    actual = Editor(card, create_initial_weights(card.model_spec, 0)).denoise_latents(encoder, [])

    encoder, columns = create_encoder(card)[0], card.model_spec.grid[1]
    noise, masked = (
        unpack_latents(encoder.sample_noise(), columns),
        unpack_latents(encoder.encode_condition().latents, columns),
    )
    pipeline = StableDiffusionInpaintPipeline.from_pretrained(inpainting, variant="fp16")
    expected = pipeline(
        prompt='Write "QUIET"',
        image=torch.zeros(1, 3, 64, 64),
        mask_image=torch.tensor(conditioning.inpaint_mask)[None, None].float(),
        masked_image_latents=masked,
        latents=noise,
        num_inference_steps=30,
        guidance_scale=7.5,
        output_type="latent",
    ).images
    difference = ((actual - pack_latents(expected)).abs().max() / expected.abs().max()).item()
    print(f"largest difference, as a share of the largest latent: {difference:.1e}")
    assert difference < 1e-4


def test_each_cross_attention_averages_instruction_and_characters(inpainting):
    _, denoiser = create_untrained_denoiser(load_diffste_recipe(inpainting))
    reference_unet = UNet2DConditionModel.from_pretrained(inpainting / "unet", variant="fp16")
    names = [name for name, _ in reference_unet.named_modules() if name.endswith("attn2")]
    assert len(names) == 4
    for name in names:
        layer = denoiser.unet.get_submodule(name)
        assert isinstance(layer.processor, DualAttention) and layer.processor.characters.heads == 8
        hidden, instruction_states, character_states = (
            torch.randn(2, 5, n) for n in (layer.query_dim, 16, 32)
        )
        branch_outputs = (
            reference_unet.get_submodule(name)(hidden, instruction_states),
            layer.processor.characters(hidden, character_states),
        )
        torch.testing.assert_close(
            layer(hidden, (instruction_states, character_states)), sum(branch_outputs) / 2
        )


@pytest.mark.parametrize("characters", [True, False])
def test_character_order_affects_output_only_with_character_encoder(inpainting, characters):
    card, denoiser = create_untrained_denoiser(
        load_diffste_recipe(inpainting, f"model.characters={characters}")
    )
    encoders = [create_encoder(card, TextPrompt(text, "Write"))[0] for text in ("STOP", "POTS")]
    first, second = (
        denoiser(e.sample_noise(), torch.tensor([0.5]), e.encode_condition()) for e in encoders
    )
    assert torch.equal(first, second) != characters


def test_zero_stages_agree_and_export_loads_in_stedit_and_diffusers(
    inpainting, process_group, multi_word_dataset, store
):
    losses = []
    for overrides in (["train.zero_stage=3", "train.activation_checkpointing=true"], []):
        recipe = load_diffste_recipe(
            inpainting, "train.log_every=1", "train.learning_rate=1e-3", *overrides
        )
        losses.append(
            train_phase(engine := create_engine(recipe), multi_word_dataset, recipe, "pretrain")
        )
    np.testing.assert_allclose(*losses, rtol=1e-4)
    export_model(engine, card := ModelCard.from_recipe(recipe, "pretrain"), store)
    reference_unet = UNet2DConditionModel.from_pretrained(store.path, subfolder="unet")
    assert torch.equal(reference_unet.conv_in.weight, engine.module.unet.conv_in.weight)
    initial, loaded = dict(create_initial_weights(card.model_spec, 0)), Editor.load(store)
    stored = dict(read_stored_weights(card.model_spec, store))
    for name, weight in engine.module.get_stored_parameters().items():
        assert torch.equal(weight, stored[name])
        assert not torch.equal(weight, initial[name]), f"{name} did not train"
    assert loaded.edit(IMAGE, "Quiet!", box=BOX).tobytes() != IMAGE.tobytes()


def test_size_estimates_match_full_size_stable_diffusion(inpainting):
    recipe = load_diffste_recipe(inpainting, "inputs.width=256", "inputs.height=256")
    model_spec = ModelCard.from_recipe(recipe, "pretrain").model_spec
    with torch.device("meta"):
        config = UNet2DConditionModel(in_channels=9, cross_attention_dim=768).config
        vars(model_spec)["unet"] = UNetConfig.model_validate(dict(config))
    denoiser = create_empty_denoiser(model_spec, "meta", "fp32")
    tokens = [torch.empty(1, *size, device="meta") for size in [(256, 16), (256, 256), (77, 768)]]
    condition = Condition(*tokens, torch.empty(1, 17, dtype=torch.long, device="meta"))
    with FlopCounterMode(display=False) as counter:
        denoiser(condition.latents, torch.empty(1, device="meta"), condition)
    counted = sum(weight.numel() for weight in denoiser.parameters())
    assert model_spec.size.parameter_count == pytest.approx(counted, rel=0.01)
    assert model_spec.size.flops == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_nano_tokenizes_instruction_into_subwords():
    card = ModelCard.from_recipe(load_recipe("diffste-nano"), "pretrain")
    [subwords], [characters] = create_encoder(card, TextPrompt("HARBOR", "HARBOR"))[
        0
    ].encode_condition()[2:]
    assert subwords.count_nonzero() <= 3 and characters.tolist() == [8, 1, 18, 2, 15, 18, 0]


@pytest.mark.slow
def test_nano_loss_decreases_with_muon(process_group, multi_word_dataset):
    recipe = load_recipe(
        "diffste-nano", ["train.steps=40", "train.batch_size=8", "train.log_every=10"]
    )
    losses = train_phase(create_engine(recipe), multi_word_dataset, recipe, "pretrain")
    assert losses[-1] < 0.85 * losses[0]


def test_unsupported_settings_are_rejected_before_training(base, store, dataset, models):
    with pytest.raises(InputError, match=r"unet/config\.json is missing"):
        resolve_pretrain_spec(store, load_diffste_recipe(base), None)
    with pytest.raises(InputError, match=r"cannot render most texts.*not in this model's alphabet"):
        resolve_pretrain_spec(
            store, load_recipe("diffste-nano", [f"data.dataset={dataset.directory}"]), None
        )
    with pytest.raises(InputError, match=r"data\.words is incompatible.*limit is 6"):
        resolve_pretrain_spec(store, load_recipe("diffste-nano", ["data.words.longest=7"]), None)
    with pytest.raises(InputError, match="differ in model family"):
        resolve_cooldown_spec(store, "diffste-nano", (), None, str(models["pretrain"]))
    with pytest.raises(InputError, match=r"does not support prompts\.glyph"):
        load_recipe("diffste-nano", ["pretrain.prompts.glyph=true"])
