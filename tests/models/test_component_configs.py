"""Tests of parameter and FLOP formulas against the full-size classes on torch's meta device."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import T5Config, T5EncoderModel

from benchmarks.miniature import create_random_vae
from stedit.config.loader import load_recipe
from stedit.models.batch_encoder import Condition
from stedit.models.factory import create_empty_denoiser, get_denoiser_class
from stedit.models.flux.component_configs import FILL_DEV_CONFIG
from stedit.models.registry import get_model_spec


def load_model_spec(name):
    recipe = load_recipe(name)
    return get_model_spec(recipe.inputs, recipe.model)


def count_parameters(parameters):
    return sum(parameter.numel() for parameter in parameters)


def count_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["nano", "paper", "fast", "lora"])
def test_parameter_counts_match_denoiser(name):
    model_spec = load_model_spec(name)
    denoiser = create_empty_denoiser(model_spec, "meta", "bf16")
    assert count_parameters(denoiser.parameters()) == model_spec.size.parameter_count
    assert (
        count_parameters(p for p in denoiser.parameters() if p.requires_grad)
        == model_spec.size.trainable_count
    )


def test_flop_estimate_matches_counter_for_paper_recipe():
    model_spec = load_model_spec("paper")
    with torch.device("meta"):
        sizes = [(1, 1344, 64), (1, 1344, 256), (1, 512, 4096), (1, 768)]
        condition = Condition(*map(torch.empty, sizes))
        counted = count_flops(
            get_denoiser_class(model_spec)(model_spec), condition.latents, torch.empty(1), condition
        )
    assert model_spec.transformer.estimate_flops(model_spec.sequence_length) == pytest.approx(
        counted, rel=0.002
    )


def test_encoder_parameter_and_flop_estimates_match_real_classes():
    _, vae, t5 = FILL_DEV_CONFIG
    with torch.device("meta"):
        real_vae, real_t5 = create_random_vae(vae), T5EncoderModel(T5Config(**t5.model_dump()))
        vae_flops = count_flops(real_vae.encode, torch.empty(1, 3, 672, 512))
        t5_flops = count_flops(real_t5, torch.empty(1, 512, dtype=torch.long))
    assert vae.parameter_count == pytest.approx(count_parameters(real_vae.parameters()), rel=0.01)
    assert t5.parameter_count == pytest.approx(count_parameters(real_t5.parameters()), rel=0.001)
    # The paper recipe's canvas is 512×672 pixels, and its text has 512 tokens.
    assert vae.estimate_flops(672 * 512) == pytest.approx(vae_flops, rel=0.03)
    assert t5.estimate_flops(512) == pytest.approx(t5_flops, rel=0.001)
