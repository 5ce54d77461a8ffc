"""Per-region and per-image evaluation outcomes, and pixel-level metrics."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator
from rapidfuzz.distance import Levenshtein
from skimage.metrics import structural_similarity

from stedit.imaging.arrays import Pixels
from stedit.imaging.region import Region
from stedit.languages import Script
from stedit.metrics.foreground import find_foreground_pair

MAX_PSNR = 100.0
_TEXT_METRICS = ("accuracy", "ceiling", "ned", "copy_rate")
_STYLE_METRICS = ("ink_error", "style_match", "color_match", "font_match", "psnr", "ssim")
REGION_METRICS = (*_TEXT_METRICS, *_STYLE_METRICS)


def _encode_features(features: NDArray[np.float32]) -> str:
    return b64encode(features.astype("<f4").tobytes()).decode()


def _decode_features(features: str | NDArray[np.float32]) -> NDArray[np.float32]:
    return np.frombuffer(b64decode(features), "<f4") if isinstance(features, str) else features


Features = Annotated[
    NDArray[np.float32], PlainValidator(_decode_features), PlainSerializer(_encode_features)
]
"""A feature vector, which a stored record holds as base64."""


@dataclass(frozen=True)
class RegionOutcome:
    """The metrics of one edited region. Those that do not apply are None."""

    language: str
    script: Script
    length: int
    polygon: list[float]
    """The corners of the region, as x, y, x, y, ..."""
    source_text: str
    target_text: str
    recognized_text: str | None
    """The recognized text, or None if the script has no recognizer."""
    is_copied: bool
    """Whether OCR reads the source text, or the editor's placeholder for it."""
    is_ground_truth_recognized: bool
    """Whether OCR is correct on the ground truth, or on the source image if there is none."""
    ink_error: float
    style_match: bool | None
    psnr: float | None
    ssim: float | None
    color_match: bool | None
    font_match: bool | None

    @property
    def metrics(self) -> dict[str, float]:
        """Return those of `REGION_METRICS` that were measured, by name."""
        values = {name: getattr(self, name) for name in _STYLE_METRICS}
        if self.recognized_text is not None:
            values |= {
                "accuracy": self.recognized_text == self.target_text,
                "ceiling": self.is_ground_truth_recognized,
                "ned": Levenshtein.normalized_similarity(self.recognized_text, self.target_text),
                "copy_rate": self.is_copied,
            }
        return {name: float(value) for name, value in values.items() if value is not None}


class PerceptualOutcome(NamedTuple):
    """The LPIPS distance and the Inception features of a ground truth and its prediction."""

    lpips: float
    true_features: Features
    features: Features


class ImageOutcome(NamedTuple):
    """The metrics of one image and its regions."""

    name: str
    regions: list[RegionOutcome]
    language: str
    """The most common language of the regions."""
    is_missing: bool
    """Whether the predictor returned no image."""
    perceptual: PerceptualOutcome | None


def compute_foreground_color_error(
    ground_truth: Pixels, edited: Pixels, region: Region, texts: tuple[str, str] = ("", "")
) -> float:
    """Return the RGB distance (0-255) between the text colors of `ground_truth` and `edited`.

    `texts` are their transcripts, which help to separate the text from its background.
    """
    expected, actual = find_foreground_pair(ground_truth, edited, region, texts)
    return float(np.linalg.norm(expected.color - actual.color))


def compute_psnr_ssim(ground_truth: Pixels, edited: Pixels, region: Region) -> tuple[float, float]:
    """Return PSNR and SSIM over the region's bounding box; unedited pixels would inflate both."""
    expected = ground_truth[region.bounds.slices]
    actual = edited[region.bounds.slices]
    window_size = min(7, (min(region.bounds.size) - 1) | 1)
    ssim = structural_similarity(
        expected, actual, win_size=window_size, channel_axis=2, data_range=255
    )
    return min(cv2.PSNR(expected, actual), MAX_PSNR), float(ssim)
