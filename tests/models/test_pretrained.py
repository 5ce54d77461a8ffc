"""Tests against diffusers' FluxFillPipeline, on a miniature of the real classes."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import FluxFillPipeline, FluxTransformer2DModel
from PIL import Image

from benchmarks.miniature import MINIATURE, create_random_pipeline
from stedit.imaging.conditioning import Edit, build_conditioning_images
from stedit.imaging.region import Region
from stedit.imaging.window import get_image_size
from stedit.inference.editor import Editor
from stedit.models import state_dict
from stedit.models.batch_encoder import BatchEncoder
from stedit.models.component_configs import VaeConfig
from stedit.models.factory import (
    create_initial_weights,
    load_denoiser,
    load_frozen_encoders,
    read_stored_weights,
)
from stedit.models.flux.denoiser import LORA_FILE
from stedit.models.model_card import ModelCard
from stedit.models.registry import get_model_spec
from stedit.storage.path import open_store
from stedit.training.engine import export_model
from tests.support import create_engine, load_small_recipe, render_sign, train_phase

IMAGE, BOX = render_sign()
FP32 = ["train.precision=fp32", "train.optimizer=adamw", "cooldown.objective.kind=flow"]


def create_untrained_editor(recipe):
    card = ModelCard.from_recipe(recipe, "cooldown")
    return Editor(card, create_initial_weights(card.model_spec, 0))


def create_encoder(card, seed=7):
    edit = Edit(Region.from_box(BOX, get_image_size(IMAGE)), "Quiet")
    conditioning = build_conditioning_images(IMAGE, edit, card.inputs, card.prompts)
    return BatchEncoder(
        [conditioning],
        [seed],
        card.inputs,
        load_frozen_encoders(get_model_spec(card.inputs, card.model), "cpu", "fp32"),
    ), conditioning


def run_editor(editor):
    encoder, conditioning = create_encoder(editor.card)
    return editor.denoise_latents(encoder, [conditioning.source])


def run_pipeline(pipeline, card, output_type="latent"):
    """Run `pipeline` with user-level inputs only: the canvas, its mask, two prompts and a seed."""
    conditioning = create_encoder(card)[1]
    canvas = np.vstack([conditioning.masked, conditioning.glyph, conditioning.style])
    mask = np.pad(
        conditioning.inpaint_mask, [(0, len(canvas) - len(conditioning.inpaint_mask)), (0, 0)]
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        prompt=card.model.task,
        prompt_2="Quiet",
        image=Image.fromarray(canvas),
        mask_image=Image.fromarray(mask),
        height=canvas.shape[0],
        width=canvas.shape[1],
        num_inference_steps=30,
        guidance_scale=30,
        max_sequence_length=card.model.text_tokens,
        generator=torch.Generator().manual_seed(7),
        output_type=output_type,
    ).images


def train_editor(recipe, dataset, directory):
    engine = create_engine(recipe)
    train_phase(engine, dataset, recipe, "cooldown")
    export_model(engine, ModelCard.from_recipe(recipe, "cooldown"), directory)
    return Editor.load(directory)


def test_latents_and_pixels_match_diffusers_pipeline(base):
    editor = create_untrained_editor(
        load_small_recipe("paper", base, *FP32, "model.text_tokens=512")
    )
    pipeline, latents = FluxFillPipeline.from_pretrained(base), run_editor(editor)
    difference = (latents - run_pipeline(pipeline, editor.card)).abs().max().item()
    print(f"largest difference: {difference:.1e}")
    assert difference < 1e-4
    [scene], [image] = (
        create_encoder(editor.card)[0].decode_scenes(latents),
        run_pipeline(pipeline, editor.card, "np"),
    )
    np.testing.assert_allclose(scene, 255 * image[: len(scene)], atol=0.05)


def test_vae_with_other_geometry_matches_diffusers_pipeline(tmp_path):
    vae = VaeConfig(block_out_channels=(8, 8, 8), layers_per_block=1, latent_channels=4)
    flux = MINIATURE.transformer.model_copy(update={"in_channels": 96, "out_channels": 16})
    pipeline = create_random_pipeline(MINIATURE._replace(transformer=flux, vae=vae))
    pipeline.save_pretrained(tmp_path)
    editor = create_untrained_editor(load_small_recipe("paper", tmp_path, *FP32))
    assert (run_editor(editor) - run_pipeline(pipeline, editor.card)).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["fast", "lora"])
@pytest.mark.parametrize(("training", "guidance"), [(True, 1.0), (False, 30.0)])
def test_widened_model_initially_matches_base(base, name, training, guidance):
    card = ModelCard.from_recipe(load_small_recipe(name, base, *FP32), "cooldown")
    model_spec, (encoder, _) = card.model_spec, create_encoder(card)
    denoiser = load_denoiser(
        model_spec, create_initial_weights(model_spec, 0), "cpu", "fp32"
    ).train(training)
    noise, t, condition = encoder.sample_noise(), torch.tensor([0.7]), encoder.encode_condition()
    assert condition.latents.shape[2] == 3 * 64 and condition.latents[..., 64:].std() > 0.01
    expected = FluxTransformer2DModel.from_pretrained(base, subfolder="transformer")(
        torch.cat([noise, condition.latents[..., :64], condition.mask], dim=2),
        condition.text,
        condition.text_2,
        timestep=t,
        img_ids=FluxFillPipeline._prepare_latent_image_ids(
            1, *model_spec.grid, "cpu", torch.float32
        ),
        txt_ids=torch.zeros(card.model.text_tokens, 3),
        guidance=torch.tensor([guidance]),
    ).sample
    torch.testing.assert_close(denoiser(noise, t, condition), expected, atol=1e-6, rtol=0)


def test_exported_canvas_model_matches_in_diffusers(
    base, process_group, dataset, store, monkeypatch
):
    monkeypatch.setattr(state_dict, "MAX_SHARD_BYTES", 200_000)
    recipe = load_small_recipe("paper", base, *FP32, "train.learning_rate=1e-3")
    editor = train_editor(recipe, dataset, store)
    assert len((store / "transformer").list_files()) > 4
    transformer = FluxTransformer2DModel.from_pretrained(store.path, subfolder="transformer")
    pipeline, latents = (
        FluxFillPipeline.from_pretrained(base, transformer=transformer),
        run_editor(editor),
    )
    assert (latents - run_pipeline(pipeline, editor.card)).abs().max() < 1e-4
    assert (latents - run_editor(create_untrained_editor(recipe))).abs().max() > 0.01


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_exported_lora_matches_in_diffusers(base, process_group, dataset, store, zero_stage):
    lora = ["model.lora_rank=4", "train.learning_rate=1e-2", f"train.zero_stage={zero_stage}"]
    editor = train_editor(load_small_recipe("paper", base, *FP32, *lora), dataset, store)
    assert [file.name for file in store.list_files()] == [LORA_FILE, "stedit.json"]
    pipeline, latents = FluxFillPipeline.from_pretrained(base), run_editor(editor)
    assert (latents - run_pipeline(pipeline, editor.card)).abs().max() > 0.01
    pipeline.load_lora_weights(store.path)
    assert (latents - run_pipeline(pipeline, editor.card)).abs().max() < 1e-4


@pytest.mark.parametrize("override", ["cooldown.objective.kind=bridge", "model.lora_rank=4"])
def test_documented_diffusers_example_runs(
    base, process_group, dataset, tmp_path, monkeypatch, override
):
    recipe = load_small_recipe("paper", base, *FP32, override, "sampler.steps=2")
    train_editor(recipe, dataset, open_store(tmp_path / ".stedit") / "runs/paper/model")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).resize((480, 240)).save("photo.jpg")
    page = (Path(__file__).parents[2] / "docs/inference.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [example] = [code for code in examples if "FluxFillPipeline" in code]
    exec(example.replace('"cuda"', '"cpu"'), {})
    with Image.open("edited.png") as edited:
        assert edited.size == recipe.inputs.size and np.asarray(edited).std() > 0


def test_channel_lora_widens_the_transformer_in_plain_diffusers(
    base, process_group, dataset, store
):
    editor = train_editor(
        load_small_recipe("lora", base, *FP32, "train.learning_rate=1e-2"), dataset, store
    )
    pipeline = FluxFillPipeline.from_pretrained(base)
    pipeline.load_lora_weights(store.path)
    model_spec, (encoder, _) = editor.card.model_spec, create_encoder(editor.card)
    denoiser = load_denoiser(model_spec, read_stored_weights(model_spec, store), "cpu", "fp32")
    arguments = encoder.sample_noise(), torch.tensor([0.7]), encoder.encode_condition()
    expected = denoiser(*arguments)
    assert denoiser.transformer.x_embedder.lora_A.default.weight[:, -64:].any()
    denoiser.transformer = pipeline.transformer
    torch.testing.assert_close(denoiser(*arguments), expected)
