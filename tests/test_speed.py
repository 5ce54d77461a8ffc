"""Smoke tests of the speed benchmarks. Ratios are meaningless at this size and are not checked."""

import json
import subprocess
import sys

import pytest

from benchmarks.speed import baseline
from benchmarks.speed.bench import create_reduced_config
from stedit.models.flux.component_configs import FILL_DEV_CONFIG


@pytest.mark.parametrize(
    ("name", "row", "overrides"),
    [("edit", "few_step", []), ("train", "fast", ["train.batch_size=2"])],
)
@pytest.mark.slow
def test_stdout_is_json_with_the_ratio_of_the_two_times(name, row, overrides):
    command = [sys.executable, "-m", "benchmarks", name, "--json", "--heads=1", "--turns=1"]
    result = json.loads(subprocess.check_output([*command, f"--only={row}", *overrides]))
    [baseline_seconds], [stedit_seconds] = (
        result["rows"][row][side] for side in ("baseline", "ours")
    )
    assert result["ratios"] == {row: baseline_seconds / stedit_seconds}


def test_baseline_token_counts_match_textflux():
    # One token per 16×16 = 256 pixels of the image and its glyph strip, plus the text tokens.
    tokens = [
        x * (x + baseline.get_strip_height(x)) // 256 + baseline.TEXT_TOKENS for x in (512, 1024)
    ]
    assert tokens == [1696, 5248]


def test_reduced_model_preserves_encoder_flop_fraction():
    def get_encoder_fraction(config):
        encoders = config.vae.estimate_flops(512 * 592) + config.t5.estimate_flops(512)
        return encoders / config.transformer.estimate_flops(1696)

    assert create_reduced_config(19, 38, 24) == FILL_DEV_CONFIG
    assert get_encoder_fraction(create_reduced_config(1, 1, 12)) == pytest.approx(
        get_encoder_fraction(FILL_DEV_CONFIG), rel=0.35
    )
