"""LPIPS and FID. They are computed only on request, because their weights must be downloaded."""

import functools
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from stedit.errors import InputError, RunError
from stedit.imaging.arrays import Pixels
from stedit.imaging.window import get_image_size, resize_image
from stedit.metrics.image_quality import PerceptualOutcome
from stedit.runs.results import Inception

try:
    from huggingface_hub import hf_hub_download
    from lpips import LPIPS
    from pytorch_fid.inception import InceptionV3
    from torchmetrics.image.fid import FrechetInceptionDistance
    from torchvision.models import inception_v3
except ImportError as error:
    raise InputError(
        f"FID and LPIPS need the perceptual extra: pip install '.[perceptual]' ({error})"
    ) from None

VGG = "timm/vgg16.tv_in1k"
"""The same weights as torchvision's VGG-16, which lpips would download from another host."""
INCEPTIONS: dict[Inception, str] = {
    "torchvision": "timm/inception_v3.tv_in1k",
    "pytorch-fid": "pytorch-fid's pt_inception-2015-12-05",
}
_LPIPS_SIDE_RANGE = (32, 512)


class PerceptualMetrics:
    """The LPIPS and Inception networks."""

    def __init__(self, vgg: Path, inception: Path | None) -> None:
        """Load torchvision weights from the safetensors files `vgg` and `inception`.

        If `inception` is None, pytorch-fid loads its own weights.
        """
        with warnings.catch_warnings(action="ignore"):  # lpips uses torchvision's old arguments.
            self._lpips = LPIPS(pretrained=False, net="vgg", pnet_rand=True, verbose=False).eval()
        # The package's own file, in a format too old for torch's safe loader.
        with (files("lpips") / "weights/v0.1/vgg.pth").open("rb") as file:
            self._lpips.load_state_dict(torch.load(file, "cpu", weights_only=False), strict=False)
        weights = load_file(vgg)
        names = self._lpips.net.state_dict()
        self._lpips.net.load_state_dict(
            {name: weights[f"features.{name.partition('.')[2]}"] for name in names}
        )
        network = InceptionV3() if inception is None else _TorchvisionInception(inception)
        self._inception = network.eval()

    @torch.inference_mode()
    def compare_images(self, ground_truth: Pixels, edited: Pixels) -> PerceptualOutcome:
        """Return the LPIPS distance and Inception features of `ground_truth` and `edited`.

        Both are RGB images of the same size.
        """
        size = np.array(get_image_size(ground_truth))
        min_side, max_side = _LPIPS_SIDE_RANGE
        scaled_size = np.maximum(size * min(1, max_side / size.max()), min_side)
        lpips_size = tuple(scaled_size.round().astype(int).tolist())
        images = [ground_truth, edited]
        resized = _stack_images([resize_image(image, lpips_size) for image in images])
        distance = self._lpips(resized[:1], resized[1:], normalize=True)
        feature_maps = self._inception(_stack_images(images))[0]
        true_features, features = feature_maps.flatten(1).cpu().numpy()
        return PerceptualOutcome(float(distance), true_features, features)


class _TorchvisionInception(nn.Module):
    """torchvision's Inception v3 with the interface of pytorch-fid's `InceptionV3`."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.network = inception_v3(aux_logits=False, init_weights=False)
        weights = load_file(file)
        self.network.load_state_dict({name: weights[name] for name in self.network.state_dict()})
        self.network.fc = nn.Identity()

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.network(2 * interpolate(images, (299, 299), mode="bilinear") - 1)]


@functools.cache
def load_perceptual_metrics(inception: Inception) -> PerceptualMetrics:
    """Download the weights and return the cached networks; raise `RunError` on failure."""

    def download_weights(repository: str) -> Path:
        return Path(hf_hub_download(repository, "model.safetensors"))

    try:
        inception_path = None
        if inception == "torchvision":
            inception_path = download_weights(INCEPTIONS[inception])
        return PerceptualMetrics(download_weights(VGG), inception_path)
    except Exception as error:  # Each download client raises its own exception types.
        raise RunError(f"cannot load {VGG} and {INCEPTIONS[inception]}: {error}") from error


class FrechetAccumulator:
    """The FID between ground-truth and predicted features, in memory that is bounded.

    Features are buffered until they are as many as their dimensions, and then added to the moments.
    """

    def __init__(self) -> None:
        self._buffer: list[PerceptualOutcome] = []
        self._metric: FrechetInceptionDistance | None = None

    def add_outcome(self, outcome: PerceptualOutcome) -> None:
        self._buffer.append(outcome)
        if 2 * len(self._buffer) >= len(outcome.features):
            self._metric = _update_moments(self._metric, self._stack_buffer())
            self._buffer.clear()

    def compute_distance(self) -> float:
        """Return the FID of the outcomes so far, of which there must be at least two."""
        metric = self._metric
        if metric is None:
            # Project onto the span of the samples: the distance is equal there, and much faster.
            features = self._stack_buffer()
            basis = np.linalg.qr(features.reshape(-1, features.shape[2]).T)[0]
            metric = _update_moments(None, features @ basis)
        elif self._buffer:
            _update_moments(metric, self._stack_buffer())
            self._buffer.clear()
        return max(float(metric.compute()), 0.0)

    def _stack_buffer(self) -> NDArray[np.float64]:
        pairs = [(outcome.true_features, outcome.features) for outcome in self._buffer]
        return np.array(pairs, np.float64)


def _update_moments(
    metric: FrechetInceptionDistance | None, features: NDArray[np.float64]
) -> FrechetInceptionDistance:
    """Add `features`, shape (images, 2, dimensions), to `metric` or to a new one, and return it."""
    if metric is None:
        identity = nn.Identity()
        identity.num_features = features.shape[2]
        metric = FrechetInceptionDistance(feature=identity)
    true_features, predicted_features = torch.from_numpy(features).unbind(1)
    metric.update(true_features, real=True)
    metric.update(predicted_features, real=False)
    return metric


def _stack_images(images: Sequence[Pixels]) -> Tensor:
    """Return `images` as a float tensor in [0, 1], shape (batch, 3, height, width)."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
