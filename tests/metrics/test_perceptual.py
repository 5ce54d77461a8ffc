"""Tests of the real backbones with random weights, so that nothing is downloaded."""

import numpy as np
import pytest
import torch
from pytorch_fid import inception as pytorch_fid
from safetensors.torch import save_file
from scipy.linalg import sqrtm
from torchvision.models import inception_v3, vgg16

from stedit.metrics.image_quality import PerceptualOutcome
from stedit.metrics.perceptual import FrechetAccumulator, PerceptualMetrics
from tests.support import render_sign


@pytest.mark.parametrize("images", [10, 24, 200])
def test_fid_is_the_frechet_distance_with_fewer_or_more_images_than_features(images):
    real, generated = np.random.default_rng(0).normal([[[0]], [[0.5]]], 1, (2, images, 48))
    covariances = np.cov(real.T), np.cov(generated.T)
    expected = np.square(real.mean(0) - generated.mean(0)).sum()
    expected += np.trace(sum(covariances) - 2 * sqrtm(covariances[0] @ covariances[1]).real)
    accumulator = FrechetAccumulator()
    for pair in zip(real, generated, strict=True):
        accumulator.add_outcome(PerceptualOutcome(0, *pair))
    assert accumulator.compute_distance() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_backbones_load_weights_and_distinguish_images(tmp_path, monkeypatch):
    torch.manual_seed(0)
    save_file(vgg16().features.state_dict(prefix="features."), tmp_path / "vgg")
    save_file(inception_v3(init_weights=False).state_dict(), tmp_path / "inception")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / pytorch_fid.FID_WEIGHTS_URL.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(
        inception_v3(num_classes=1008, aux_logits=False, init_weights=False).state_dict(), cached
    )

    market, harbor = render_sign("Market", height=8)[0], render_sign("Harbor", height=8)[0]
    for inception in (tmp_path / "inception", None):
        perceptual = PerceptualMetrics(tmp_path / "vgg", inception)
        same, other = (
            perceptual.compare_images(market, market),
            perceptual.compare_images(market, harbor),
        )
        assert same.lpips == 0 < other.lpips
        # Inception v3's pooled output has 2048 features.
        assert other.features.shape == (2048,) and (other.features != other.true_features).any()
