import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from stedit.models.flow_matching import (
    get_schedule,
    interpolate_bridge,
    interpolate_flow,
    sample_latents,
)

TARGET, SOURCE, NOISE = torch.randn(3, 2, 5, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("path", "start"),
    [
        (lambda t: interpolate_flow(TARGET, NOISE, t), NOISE),
        (lambda t: interpolate_bridge(TARGET, SOURCE, NOISE, t, 0), SOURCE),
        (lambda t: interpolate_bridge(TARGET, SOURCE, NOISE, t, 1), SOURCE),
    ],
)
def test_path_interpolates_from_start_to_target(path, start):
    torch.testing.assert_close(path(torch.ones(2)).latent, start)
    t = torch.tensor([0.0, 0.3])
    latent, velocity = path(t)
    torch.testing.assert_close(latent - t[:, None, None] * velocity, TARGET)


def test_bridge_matches_paper_with_reversed_time():
    sigma = 0.25
    point = interpolate_bridge(TARGET, SOURCE, NOISE, torch.full((2,), 1 - sigma), path_noise=0)
    torch.testing.assert_close(point.latent, (1 - sigma) * SOURCE + sigma * TARGET)
    torch.testing.assert_close(-point.velocity, TARGET - SOURCE)


def test_sampler_matches_flux_scheduler():
    def predict_velocity(latent, t):
        return latent.sin() + t[:, None, None]

    scheduler, expected = FlowMatchEulerDiscreteScheduler(shift=3.0), NOISE
    scheduler.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    for timestep in scheduler.timesteps:
        prediction = predict_velocity(expected, timestep.expand(2) / 1000)
        expected = scheduler.step(prediction, timestep, expected).prev_sample
    torch.testing.assert_close(
        sample_latents(predict_velocity, NOISE, get_schedule(4, 3)), expected
    )
