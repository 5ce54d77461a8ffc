"""The training loss: the denoising objective, and the terms of loss plug-ins."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import mse_loss, smooth_l1_loss

from stedit.config.plugins import call_plugin
from stedit.config.schema import ObjectiveConfig, Phase, Recipe
from stedit.data.sampler import derive_seeds
from stedit.errors import RunError
from stedit.models.batch_encoder import Condition
from stedit.models.denoiser import Denoiser
from stedit.models.flow_matching import interpolate_bridge, interpolate_flow, sample_timestep
from stedit.models.pixel_decoder import PixelDecoder
from stedit.training.batches import COLOR_COLUMN

type Model = Callable[[Tensor, Tensor, Condition], Tensor]
"""A denoiser, or the DeepSpeed engine that wraps it."""

DENOISING_TERM = "denoising"
_SMOOTH_L1_BETA = 0.02


class _ForwardPass(NamedTuple):
    """The tensors of one forward pass. All but `t` have shape (batch, tokens, channels)."""

    t: Tensor
    latent: Tensor
    output: Tensor
    expected: Tensor


@dataclass(frozen=True)
class LossInputs:
    """The argument of a loss plug-in, for one micro-batch on the training device.

    Pixels are decoded on first access, once for all plug-ins.
    """

    predicted: Tensor
    """The model's estimate of `target` from this timestep. It has a gradient."""
    target: Tensor
    """The target's latents, shape (batch, tokens, channels)."""
    t: Tensor
    """The timesteps, shape (batch,): 0 is the target, and 1 is noise or a bridge's source."""
    step: int
    """The number of completed steps."""
    extra: Mapping[str, Any]
    """The recipe's `extra` section."""
    _batch: Mapping[str, Tensor]
    _decoder: PixelDecoder

    @cached_property
    def predicted_pixels(self) -> Tensor:
        """Return `predicted` as RGB from 0 to 1, shape (batch, 3, height, width), with gradient."""
        return self._decode_pixels(self.predicted)

    @cached_property
    def target_pixels(self) -> Tensor:
        """Return `target` decoded like `predicted_pixels`."""
        return self._decode_pixels(self.target)

    @cached_property
    def mask(self) -> Tensor:
        """Return 1 in the text region and 0 outside it, shape (batch, 1, height, width)."""
        return self._decoder.unpack_mask(self._batch["mask"])[:, None].float()

    def _decode_pixels(self, tokens: Tensor) -> Tensor:
        pixels = self._decoder.decode_pixels(tokens, self._batch[COLOR_COLUMN])
        return rearrange(pixels / 255, "b h w rgb -> b rgb h w")


class LossFunction:
    """The loss of one phase of `recipe`. Loss plug-ins need a `decoder`."""

    def __init__(self, recipe: Recipe, phase: Phase, decoder: PixelDecoder | None = None) -> None:
        self._recipe = recipe
        self._objective = recipe.get_phase_config(phase).objective
        self._decoder = decoder
        specs = recipe.plugins.losses
        names = [spec.partition(":")[2] for spec in specs]
        is_ambiguous = len({DENOISING_TERM, *names}) <= len(names)
        self.term_names = [DENOISING_TERM, *(specs if is_ambiguous else names)]

    def compute_terms(
        self, model: Model, batch: dict[str, Tensor], denoiser: Denoiser, step: int
    ) -> Tensor:
        """Return each of `term_names` for each sample, shape (terms, batch)."""
        forward_pass = _run_forward_pass(model, batch, self._objective, denoiser)
        terms = [_compute_denoising_losses(forward_pass, batch["mask"], self._objective)]
        if self._recipe.plugins.losses:
            assert self._decoder
            t, latent, output, _ = forward_pass
            predicted = denoiser.convert_to_clean(output, latent, t)
            target = batch["target"].float()
            inputs = LossInputs(
                predicted, target, t, step, self._recipe.extra, batch, self._decoder
            )
            terms += [_compute_plugin_term(spec, inputs) for spec in self._recipe.plugins.losses]
        return torch.stack(terms)


def compute_sample_losses(
    model: Model, batch: dict[str, Tensor], objective: ObjectiveConfig, denoiser: Denoiser
) -> Tensor:
    """Return the per-sample denoising loss, shape (batch,).

    `model` calls `denoiser`. `batch` holds the numeric `Columns` and the output of
    `sample_randomness`.
    """
    forward_pass = _run_forward_pass(model, batch, objective, denoiser)
    return _compute_denoising_losses(forward_pass, batch["mask"], objective)


def sample_randomness(
    target: Tensor, objective: ObjectiveConfig, seed: int, step: int, batch_indices: Iterable[int]
) -> dict[str, Tensor]:
    """Sample `t`, shape (batch,), and `noise`, shape (batch, tokens, channels) like `target`.

    Each sample has its own generator, so its values do not depend on the number of workers.
    """
    timesteps = []
    noises = []
    for batch_index in batch_indices:
        generator = torch.Generator().manual_seed(derive_seeds(seed, step, batch_index).noise)
        timesteps.append(sample_timestep(objective, generator))
        noises.append(torch.randn(target.shape[1:], generator=generator))
    return {
        "t": torch.stack(timesteps).to(target.device),
        "noise": torch.stack(noises).to(target.device),
    }


def _run_forward_pass(
    model: Model, batch: dict[str, Tensor], objective: ObjectiveConfig, denoiser: Denoiser
) -> _ForwardPass:
    target = batch["target"].float()
    noise = batch["noise"]
    t = denoiser.compute_flow_time(batch["t"])
    if objective.kind == "flow":
        point = interpolate_flow(target, noise, t)
    else:
        point = interpolate_bridge(target, batch["source"].float(), noise, t, objective.path_noise)
    condition = Condition(*(batch[name] for name in Condition._fields))
    output = model(point.latent, t, condition)
    expected = {"clean": target, "noise": noise, "velocity": point.velocity}[denoiser.prediction]
    return _ForwardPass(t, point.latent, output, expected)


def _compute_denoising_losses(
    forward_pass: _ForwardPass, mask: Tensor, objective: ObjectiveConfig
) -> Tensor:
    """Return the mean error of each sample. `mask` has shape (batch, tokens, pixels per token)."""
    _, _, output, expected = forward_pass
    if objective.loss == "absolute":
        errors = smooth_l1_loss(output, expected, reduction="none", beta=_SMOOTH_L1_BETA)
    else:
        errors = mse_loss(output, expected, reduction="none")
    if objective.region_weight != 1:
        weights = 1 + (objective.region_weight - 1) * mask.float().mean(2, keepdim=True)
        # Weights that average 1 keep the scale of the loss, and so the learning rate's meaning.
        errors = errors * weights / weights.mean(1, keepdim=True)
    return errors.mean((1, 2))


def _compute_plugin_term(spec: str, inputs: LossInputs) -> Tensor:
    term = call_plugin(spec, inputs)
    if not isinstance(term, Tensor) or term.shape not in ((), inputs.t.shape):
        actual = f"shape {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise RunError(
            f"loss plug-in {spec} must return a scalar tensor or one of shape "
            f"{list(inputs.t.shape)}, with a value for each sample; got {actual}"
        )
    return term.float().expand_as(inputs.t)
