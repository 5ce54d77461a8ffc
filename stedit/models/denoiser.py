"""The denoiser interface that training and inference use for every model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from stedit.config.schema import Precision, SamplerConfig
from stedit.models.batch_encoder import Condition
from stedit.models.flow_matching import get_schedule
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.spec import ModelSpec
from stedit.models.state_dict import DTYPES, Files, Weights

type Velocity = Callable[[Tensor, Tensor, Condition], Tensor]


class Denoiser(nn.Module, ABC):
    """A network whose `forward(latent, t, condition)` returns its `prediction`.

    `latent` and the output have shape (batch, tokens, channels); `t` has shape (batch,). The
    constructor takes a `ModelSpec`; the weights must be loaded afterwards.
    """

    model_spec: ModelSpec
    prediction: Literal["velocity", "clean", "noise"]
    muon_excluded_patterns: ClassVar[tuple[str, ...]]
    """Substrings of the names of the matrices that Adam optimizes instead of Muon."""

    @classmethod
    def create_empty(cls, model_spec: ModelSpec, device: str, precision: Precision) -> Self:
        """Return a denoiser with uninitialized weights on `device`."""
        with torch.device("meta"):
            denoiser = cls(model_spec)
        return denoiser.to(DTYPES[precision]).to_empty(device=device)

    @staticmethod
    @abstractmethod
    def create_initial_weights(model_spec: Any, seed: int) -> Weights: ...

    @staticmethod
    def restore_weights(model_spec: Any, stored_weights: Weights) -> Weights:
        """Yield all weights of a trained model, given the `stored_weights` from its files."""
        return stored_weights

    @staticmethod
    @abstractmethod
    def get_stored_name(parameter: str) -> str: ...

    @abstractmethod
    def serialize_files(self, weights: Weights) -> Files:
        """Serialize `weights`, in the order of `get_trainable_parameters`, to model files."""

    @abstractmethod
    def checkpoint_activations(self) -> None: ...

    @abstractmethod
    def _get_scheduler_timesteps(self, step_count: int) -> Tensor: ...

    def list_blocks(self) -> list[nn.Module]:
        """Return the repeated blocks, which can share a compilation."""
        return []

    def create_sampling_function(self, timesteps: Tensor, encoders: FrozenEncoders) -> Velocity:
        """Return a `velocity` function that is valid only at `timesteps`, shape (steps + 1,).

        The denoiser may be unusable afterwards.
        """
        return self.eval().predict_velocity

    def get_stored_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters, keyed by their names in the model files."""
        return {self.get_stored_name(name): weight for name, weight in self.named_parameters()}

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return those of `get_stored_parameters` that a trained model's files hold."""
        parameters = self.get_stored_parameters().items()
        return {name: parameter for name, parameter in parameters if parameter.requires_grad}

    def get_timesteps(self, sampler: SamplerConfig) -> Tensor:
        """Return the sampling timesteps, shape (steps + 1,), from the noisiest down to 0."""
        if sampler.shift is None:
            return self._get_scheduler_timesteps(sampler.steps)
        return self.compute_flow_time(get_schedule(sampler.steps, sampler.shift))

    def compute_flow_time(self, progress: Tensor) -> Tensor:
        """Map `progress` in [0, 1] on the network's own schedule to flow time t, elementwise.

        t is the noise fraction of the latent.
        """
        return progress

    def predict_velocity(self, latent: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the prediction as a flow velocity, shape (batch, tokens, channels)."""
        output: Tensor = self(latent, t, condition)
        t = t[:, None, None]
        if self.prediction == "velocity":
            return output
        if self.prediction == "clean":
            return (latent - output) / t
        return (output - latent) / (1 - t)

    def convert_to_clean(self, output: Tensor, latent: Tensor, t: Tensor) -> Tensor:
        """Return the target that the `output` of `forward(latent, t, ...)` implies."""
        t = t[:, None, None]
        if self.prediction == "clean":
            return output
        if self.prediction == "velocity":
            return latent - t * output
        return (latent - t * output) / (1 - t)
