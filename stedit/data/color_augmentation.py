"""Random changes of brightness, contrast, saturation, hue and white balance."""

import math
from dataclasses import replace
from random import Random

import cv2
import numpy as np

from stedit.data.sample import Sample
from stedit.imaging.arrays import Matrix, Pixels, Points
from stedit.imaging.region import Box
from stedit.imaging.window import get_image_size

_MAX_GAIN = 1.4
"""The largest factor, and the inverse of the smallest, for brightness, contrast and saturation."""
_MAX_CHANNEL_GAIN = 1.1
_MAX_HUE_RADIANS = math.radians(30)
_MIN_CONTRAST_RATIO = 0.7
"""The fraction of the contrast that must remain in each segment of a text region."""
_SEGMENT_COUNT = 6
"""Clipping to 0-255 can erase one end of an unevenly lit word, so its segments are compared."""
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def transform_colors(sample: Sample, rng: Random, strength: float) -> Sample | None:
    """Return `sample` with one random affine color map applied to all of its images.

    Return None if that map would reduce the contrast of the edited text too much.
    """
    matrix = _sample_color_matrix(rng, strength)
    polygon = sample.labels[0].polygon
    regions = [(sample.source, polygon)]
    if sample.target is not None:
        regions.append((sample.target, polygon))
    if sample.style:
        regions.append((sample.style.image, sample.style.polygon))
    if not all(_preserves_contrast(matrix, *region) for region in regions):
        return None
    return replace(
        sample,
        source=cv2.transform(sample.source, matrix),
        target=None if sample.target is None else cv2.transform(sample.target, matrix),
        style=sample.style
        and replace(sample.style, image=cv2.transform(sample.style.image, matrix)),
        encoded_source=None,
    )


def _sample_color_matrix(rng: Random, strength: float) -> Matrix:
    """Return an affine map of RGB values, shape (3, 4). It is the identity at `strength` 0."""
    brightness, contrast, saturation = (
        _MAX_GAIN ** rng.uniform(-strength, strength) for _ in range(3)
    )
    channel_gains = [_MAX_CHANNEL_GAIN ** rng.uniform(-strength, strength) for _ in range(3)]
    hue_angle = _MAX_HUE_RADIANS * rng.uniform(-strength, strength)
    hue_rotation, _ = cv2.Rodrigues(np.full(3, hue_angle / math.sqrt(3)))  # Around the gray axis.
    to_gray = np.tile(_LUMA_WEIGHTS, (3, 1))
    linear = to_gray + saturation * (np.eye(3) - to_gray) @ hue_rotation
    offset = np.full(3, 128 * (1 - contrast))
    return brightness * np.diag(channel_gains) @ np.column_stack([contrast * linear, offset])


def _preserves_contrast(matrix: Matrix, image: Pixels, polygon: Points) -> bool:
    crop = image[Box.from_points(polygon, get_image_size(image)).slices]
    if not crop.size:
        return False
    long_axis = int(np.argmax(crop.shape[:2]))
    segments = np.array_split(crop, min(_SEGMENT_COUNT, crop.shape[long_axis]), long_axis)
    return all(
        _compute_contrast(cv2.transform(segment, matrix))
        >= _MIN_CONTRAST_RATIO * _compute_contrast(segment) - 1  # The tolerance is for rounding.
        for segment in segments
    )


def _compute_contrast(pixels: Pixels) -> float:
    """Return the RMS distance of `pixels` from their mean color."""
    _, deviations = cv2.meanStdDev(pixels)
    return float(np.linalg.norm(deviations))
