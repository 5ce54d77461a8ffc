"""The sampler's inputs, and sampling with classifier-free guidance."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stedit.imaging.arrays import Pixels
from stedit.models.batch_encoder import BatchEncoder, Condition
from stedit.models.denoiser import Velocity
from stedit.models.flow_matching import compute_latent_std, sample_latents
from stedit.models.model_card import ModelCard


class SamplerInputs(NamedTuple):
    start: Tensor
    """Unit noise, or for a bridge model the source's latents; shape (batch, tokens, channels)."""
    condition: Condition
    """With guidance, the conditional batch followed by the unconditional one."""


def encode_sampler_inputs(
    encoder: BatchEncoder, sources: Sequence[Pixels], card: ModelCard
) -> SamplerInputs:
    """Return the inputs for `encoder`'s batch. Only a bridge model uses the `sources` windows."""
    is_bridge = card.objective == "bridge"
    start = encoder.encode_scenes(sources) if is_bridge else encoder.sample_noise()
    condition = encoder.encode_condition()
    if card.sampler.guidance > 1:
        condition_pairs = zip(condition, encoder.drop_text(condition), strict=True)
        condition = Condition(*map(torch.cat, condition_pairs))
    return SamplerInputs(start, condition)


def run_sampler(
    predict_velocity: Velocity,
    inputs: SamplerInputs,
    timesteps: Tensor,
    card: ModelCard,
    device: str | torch.device,
) -> Tensor:
    """Return the generated latents on `device`, shape (batch, tokens, channels)."""
    start = inputs.start
    if card.objective == "flow":
        start = start * compute_latent_std(timesteps[0])
    condition = Condition(*(tensor.to(device) for tensor in inputs.condition))
    guidance = card.sampler.guidance

    def predict_guided_velocity(latent: Tensor, t: Tensor) -> Tensor:
        if guidance == 1:
            return predict_velocity(latent, t, condition)
        velocities = predict_velocity(latent.repeat(2, 1, 1), t.repeat(2), condition)
        conditional, unconditional = velocities.chunk(2)
        return torch.lerp(unconditional, conditional, guidance)

    return sample_latents(predict_guided_velocity, start.to(device), timesteps)
