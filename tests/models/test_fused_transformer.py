"""Tests of the fused FLUX transformer against diffusers, with every weight randomized."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stedit.imaging.conditioning import TextPrompt
from stedit.models.batch_encoder import Condition
from stedit.models.factory import create_empty_denoiser, load_frozen_encoders
from stedit.models.registry import get_model_spec
from stedit.models.state_dict import DTYPES
from tests.support import load_small_recipe

TIMESTEPS = torch.tensor([1.0, 0.5, 0.25])  # 1000 * t is exact in bf16.


def _compute_max_errors(recipe, batches, precision="fp32"):
    """Return the maximum relative errors against fp32 of the diffusers and fused models."""
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    denoiser, frozen_encoders = (
        create_empty_denoiser(model_spec, "cpu", "fp32").eval(),
        load_frozen_encoders(model_spec, "cpu", "fp32"),
    )
    torch.manual_seed(0)
    for weight in denoiser.requires_grad_(False).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.7)
    row_count, column_count = model_spec.grid
    widths, cases = (64, 64 + model_spec.prompt_channels, 256), []
    for batch in batches:
        latent, *image_conditions = (
            torch.randn(batch, row_count * column_count, width) for width in widths
        )
        condition = Condition(
            *image_conditions,
            *frozen_encoders.embed_prompts([TextPrompt(f"No. {n}") for n in range(batch)]),
        )
        cases += [(latent, t.expand(batch), condition) for t in TIMESTEPS]
    expected = [denoiser.predict_velocity(*case) for case in cases]

    def compute_error(velocity):
        return max(
            (velocity(*case) - reference).norm() / reference.norm()
            for case, reference in zip(cases, expected, strict=True)
        )

    return compute_error(denoiser.to(DTYPES[precision]).predict_velocity), compute_error(
        denoiser.create_sampling_function(TIMESTEPS, frozen_encoders)
    )


@pytest.mark.parametrize("name", ["paper", "fast", "lora"])
def test_fused_transformer_matches_diffusers(base, name):
    assert _compute_max_errors(load_small_recipe(name, base), batches=[1, 3])[1] < 1e-4


def test_fused_bf16_error_is_comparable_to_diffusers(base):
    diffusers_error, fused_error = _compute_max_errors(
        load_small_recipe("lora", base, "model.guidance=2"), [2], "bf16"
    )
    assert fused_error < 1.1 * diffusers_error < 0.1


@pytest.mark.slow
def test_compiled_graphs_are_shared_across_blocks_and_batch_sizes(base, monkeypatch):
    monkeypatch.setenv("STEDIT_COMPILE", "1")
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("aot_eager")
    with torch.compiler.set_stance(force_backend=compiler):
        assert _compute_max_errors(load_small_recipe("lora", base), batches=[1, 2, 3, 5])[1] < 1e-4
    assert compiler.frame_count == 4, "two kinds of block, for one edit and for several"
