"""An exponential moving average (EMA) of the weights, sharded across ranks in fp32."""

from collections.abc import Sequence
from pathlib import Path

import torch

from stedit.config.schema import TrainConfig
from stedit.models.checkpoint_model import load_weight_slices
from stedit.models.denoiser import Denoiser
from stedit.training.weight_shards import Slices, get_slice_range, get_weight_slices


class WeightAverage:
    """This rank's slices of the average. They start as the weights of `denoiser`."""

    def __init__(self, denoiser: Denoiser, train: TrainConfig, device: torch.device) -> None:
        assert train.ema_decay
        self._denoiser = denoiser
        self._decay = train.ema_decay
        storage_device = device if train.offload == "none" else torch.device("cpu")
        self.slices: Slices = {
            name: weight.to(storage_device, torch.float32, copy=True)
            for name, weight in get_weight_slices(denoiser).items()
        }

    def update_average(self, step: int) -> None:
        """Blend in the weights after `step` steps.

        The decay ramps up, so that the initial weights do not dominate a short run's average.
        """
        decay = min(self._decay, step / (step + 9))
        for name, weight in get_weight_slices(self._denoiser).items():
            average = self.slices[name]
            average.lerp_(weight.to(average), 1 - decay)

    def load_average(self, files: Sequence[Path], is_resharded: bool) -> None:
        """Read this rank's own file, or if `is_resharded` the files of all earlier ranks."""
        for name, stored in load_weight_slices(files, self.slices):
            element_range = get_slice_range(len(stored)) if is_resharded else slice(None)
            self.slices[name].copy_(stored[element_range])
