import pytest
import torch

from stedit.config.loader import load_recipe
from stedit.models.registry import get_model_spec
from stedit.training.throughput import StepMetrics, ThroughputMeter


@pytest.mark.parametrize(
    ("gpu", "peak_tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("Tesla T4", None)],
)
def test_mfu_equals_achieved_tflops_divided_by_peak_tflops(monkeypatch, gpu, peak_tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: gpu)
    recipe, tokens = load_recipe("paper"), 1856  # 1,344 image tokens and 512 text tokens.
    meter = ThroughputMeter(get_model_spec(recipe.inputs, recipe.model), recipe.train)
    meter.record_step_end(StepMetrics(1.0))
    log = meter.flush_step_log(1, 0.1)
    # FLUX applies 6.46e9 weights to each token, at 2 FLOPs each. Attention takes 4 × width ×
    # tokens² FLOPs in each of 57 blocks of width 3072.
    forward = 2 * 6.46e9 * tokens + 57 * 4 * 3072 * tokens**2
    # A training step costs 3 forward passes. 8e12 is 8 GPUs × 1e12 FLOPs per TFLOP.
    assert log.tflops == pytest.approx(3 * forward * log.samples_per_second / 8e12, rel=0.01)
    assert log.mfu == (peak_tflops and pytest.approx(log.tflops / peak_tflops))
