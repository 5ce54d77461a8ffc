"""The paper's two objectives and the sampler. As in FLUX, t runs from 1 (start) to 0 (target)."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stedit.config.schema import ObjectiveConfig


class PathPoint(NamedTuple):
    """The latent z_t and its target velocity, each of shape (batch, tokens, channels)."""

    latent: Tensor
    velocity: Tensor


def interpolate_flow(target: Tensor, noise: Tensor, t: Tensor) -> PathPoint:
    """Return the point at `t` on the rectified flow from `noise` to `target` (Eq. 2).

    `target` and `noise` have shape (batch, tokens, channels); `t` has shape (batch,).
    """
    return PathPoint(torch.lerp(target, noise, t[:, None, None]), noise - target)


def interpolate_bridge(
    target: Tensor, source: Tensor, noise: Tensor, t: Tensor, path_noise: float
) -> PathPoint:
    """Return the point at `t` on the path from `source` to `target` (Eq. 3 and 4, t = 1 - σ).

    Shapes are as in `interpolate_flow`. On the paper's straight path, the model can infer the
    velocity from the latent for any t < 1. `path_noise` prevents that; the velocity still leads
    from the latent straight to the target.
    """
    t = t[:, None, None]
    velocity = source - target + path_noise * (1 - t) * noise
    return PathPoint(target + t * velocity, velocity)


def compute_latent_std(t: Tensor) -> Tensor:
    """Return sqrt(t² + (1 - t)²) elementwise, the standard deviation of the flow's z_t.

    Dividing z_t by it gives the DDPM path, on which Euler steps equal DDIM steps.
    """
    return torch.hypot(t, 1 - t)


def sample_timestep(objective: ObjectiveConfig, generator: torch.Generator) -> Tensor:
    """Sample a scalar training timestep from the uniform or the logit-normal distribution."""
    if objective.time == "uniform":
        return torch.rand((), generator=generator)
    normal = torch.randn((), generator=generator)
    return torch.sigmoid(objective.time_mean + objective.time_std * normal)


def get_schedule(step_count: int, shift: float) -> Tensor:
    """Return FLUX's shifted timesteps from 1 down to 0, shape (steps + 1,)."""
    uniform = torch.linspace(1, 0, step_count + 1)
    return shift * uniform / (1 + (shift - 1) * uniform)


def sample_latents(
    velocity: Callable[[Tensor, Tensor], Tensor], start: Tensor, timesteps: Tensor
) -> Tensor:
    """Integrate `velocity` with Euler steps over `timesteps`, shape (steps + 1,).

    `start` and the result have shape (batch, tokens, channels).
    """
    latent = start
    for t, next_t in pairwise(timesteps.to(start.device)):
        latent = latent + (next_t - t) * velocity(latent, t.expand(len(latent)))
    return latent
