"""Example plug-ins: a loss term on edges, an augmentation and a callback.

From the checkout's root:

    PYTHONPATH=. stedit pretrain --recipe examples/edge_loss.yaml
    PYTHONPATH=. stedit sweep examples/edge_loss_sweep.yaml
"""

from collections.abc import Mapping
from dataclasses import replace
from random import Random
from typing import Any

import cv2
import torch

from stedit import LossInputs, Sample, StepEvent


def compute_edge_loss(inputs: LossInputs) -> torch.Tensor:
    """Return each sample's error in the image gradients within the text region, shape (batch,)."""
    error = inputs.predicted_pixels - inputs.target_pixels
    edge_error = sum(gradient.abs() for gradient in torch.gradient(error, dim=(2, 3)))
    region_error = (edge_error * inputs.mask).sum((1, 2, 3)) / inputs.mask.sum((1, 2, 3)).clamp(1)
    weight: float = inputs.extra.get("edge_weight", 0.1)
    return weight * region_error


def blur_sample(sample: Sample, rng: Random, extra: Mapping[str, Any]) -> Sample:
    """Blur some samples slightly. Only `rng` keeps the batches the same on any worker count."""
    if rng.random() >= extra.get("blur_probability", 0.1):
        return sample
    sigma = rng.uniform(0.5, 1)
    source = cv2.GaussianBlur(sample.source, (0, 0), sigma)
    target = None if sample.target is None else cv2.GaussianBlur(sample.target, (0, 0), sigma)
    return replace(sample, source=source, target=target)


def log_noise_loss_ratio(event: StepEvent) -> dict[str, float] | None:
    """Log how much harder the noisiest validation timestep is than the cleanest."""
    if event.validation is None:
        return None
    losses = event.validation.loss_by_timestep
    return {"noise_loss_ratio": losses["0.9"] / losses["0.1"]}
