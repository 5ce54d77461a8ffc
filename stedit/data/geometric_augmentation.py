"""Random rotation, scale and perspective. No output pixel is sampled outside its input image."""

import math
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from stedit.config.schema import InputsConfig
from stedit.data.sample import Label, Sample, StyleImage
from stedit.errors import InputError
from stedit.imaging.arrays import Matrix, Pixels, Points
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.window import (
    Window,
    compute_homography,
    get_image_size,
    resample_image,
    transform_points,
)
from stedit.imaging.working_crop import get_context_box

_MAX_ROTATION_RADIANS = math.radians(6)
_MAX_AXIS_SCALE = 1.15
_MAX_CORNER_SHIFT = 0.04
"""The largest displacement of a corner for perspective, as a fraction of the shorter side."""
_MAX_CROP_FRACTION = 0.1
"""The most that each side of the whole view loses, which enlarges the text for the model."""
_MAX_PADDING = 0.08
"""The most that each side of a window's region grows, as a fraction of its shorter side."""
_MAX_AREA_RATIO = 1.4
"""The largest area of a window's region, relative to that of the transformed label."""
_CONTEXT_MARGINS = {"window": 1.25, "crop": 2.0}
"""The surroundings that each view needs with a stretched mask, in region lengths."""
_UNIT_SQUARE = get_box_corners(0, 0, 1, 1)


class _Distortion(NamedTuple):
    """Random parameters that are independent of an image's size."""

    linear: Matrix
    """The rotation and scale, shape (2, 2)."""
    corner_shifts: Points
    """Shape (4, 2), in fractions of the image's shorter side."""
    side_fractions: Points
    """For the left, top, right and bottom: the fraction of the maximum crop or padding."""

    @classmethod
    def sample(cls, rng: Random, strength: float) -> _Distortion:
        angle = _MAX_ROTATION_RADIANS * rng.uniform(-strength, strength)
        cosine = math.cos(angle)
        sine = math.sin(angle)
        # Scales are at least 1, so that small text loses no resolution.
        scales = [_MAX_AXIS_SCALE ** rng.uniform(0, strength) for _ in range(2)]
        shifts = [_MAX_CORNER_SHIFT * rng.uniform(-strength, strength) for _ in range(8)]
        return cls(
            np.array([[cosine, -sine], [sine, cosine]]) * scales,
            np.reshape(shifts, (4, 2)),
            np.array([rng.uniform(0, strength) for _ in range(4)]),
        )


@dataclass(frozen=True, eq=False)
class _Warp:
    """A homography for one image, the size of its output, and the text's new outline."""

    matrix: Matrix
    size: tuple[int, int]
    polygon: Points
    interpolation: int

    def warp_image(self, image: Pixels) -> Pixels:
        return resample_image(image, np.linalg.inv(self.matrix), self.size, self.interpolation)

    def map_points(self, points: Points) -> Points:
        return transform_points(self.matrix, points)


def transform_geometry(
    sample: Sample, rng: Random, strength: float, inputs: InputsConfig
) -> Sample | None:
    """Return `sample` with one random distortion applied to all of its images and polygons.

    The images are cropped to the area that has pixels, and except for the whole view also to the
    edited label's surroundings. Return None if that label would be cut or change its orientation.
    """
    distortion = _Distortion.sample(rng, strength)
    label, *other_labels = sample.labels
    warp = _plan_warp(sample.source, label.polygon, distortion, inputs)
    if warp is None:
        return None
    style = sample.style
    if style:
        style_warp = _plan_warp(style.image, style.polygon, distortion, inputs)
        if style_warp is None:
            return None
        style = StyleImage(style_warp.warp_image(style.image), style_warp.polygon)
    warped = replace(
        sample,
        source=warp.warp_image(sample.source),
        target=None if sample.target is None else warp.warp_image(sample.target),
        style=style,
        encoded_source=None,
    )
    edited_label = _transform_edited_label(label, sample, warped, warp)
    if edited_label is None:
        return None
    return replace(warped, labels=(edited_label, *_transform_other_labels(other_labels, warp)))


def _plan_warp(
    image: Pixels, polygon: Points, distortion: _Distortion, inputs: InputsConfig
) -> _Warp | None:
    """Return the warp of `image`, or None if its output would not cover the text at `polygon`."""
    image_size = get_image_size(image)
    region = Region.from_polygon(polygon, image_size)
    frame = Box(0, 0, *image_size)
    if inputs.view != "whole":
        frame = get_context_box(region, image_size, _CONTEXT_MARGINS[inputs.view])
    corners = get_box_corners(*frame)
    center = region.quad.mean(0)
    shifted = corners + distortion.corner_shifts * np.ptp(corners, axis=0).min()
    moved_corners = (shifted - center) @ distortion.linear.T + center
    matrix = compute_homography(corners, moved_corners)
    new_polygon = transform_points(matrix, polygon)
    required_points = new_polygon
    if inputs.view == "window":
        quad = transform_points(matrix, region.quad)
        if len(polygon) == 4:
            quad = _enclose_in_quad(new_polygon, region, distortion)
            if _compute_area(quad) > _MAX_AREA_RATIO * _compute_area(new_polygon):
                return None
            new_polygon = quad
        window = Window.from_region(replace(region, quad=quad), inputs.size, inputs.margin)
        required_points = transform_points(window.to_image, get_box_corners(0, 0, *inputs.size))
    # The inner two coordinates on each axis bound a rectangle inside the moved corners.
    _, low, high, _ = np.sort(moved_corners, axis=0)
    low = np.ceil(low)
    high = np.floor(high)
    slack = np.array([required_points.min(0) - low, high - required_points.max(0)])
    if not (slack >= 0).all():
        return None
    if inputs.view == "whole":
        crop = _MAX_CROP_FRACTION * distortion.side_fractions.reshape(2, 2) * (high - low)
        low_crop, high_crop = np.floor(np.minimum(crop, slack))
        low += low_crop
        high -= high_crop
    matrix[:2] -= np.outer(low, matrix[2])
    width, height = (high - low).astype(int).tolist()
    # Only the other views magnify the image, and so need the slower, sharper interpolation.
    interpolation = cv2.INTER_LINEAR if inputs.view == "whole" else cv2.INTER_CUBIC
    return _Warp(matrix, (width, height), new_polygon - low, interpolation)


def _enclose_in_quad(points: Points, region: Region, distortion: _Distortion) -> Points:
    """Return a padded quad around `points` that has the orientation of `region`.

    The window view rectifies its region, so it would undo a distortion that also moved the quad.
    """
    padding_pixels = _MAX_PADDING * min(region.extent) * distortion.side_fractions
    offsets = (-1, -1, 1, 1) * padding_pixels / np.tile(region.extent, 2)
    box = np.add(_compute_normalized_bounds(points, region.quad), offsets)
    return NormalizedBox(*box).get_corners(region.quad)


def _transform_edited_label(
    label: Label, sample: Sample, warped: Sample, warp: _Warp
) -> Label | None:
    """Return `label` of `sample` as a label of `warped`, or None if its region is not usable."""
    new_label = replace(label, polygon=warp.polygon)
    old_quad = sample.get_region(label).quad
    try:
        new_quad = warped.get_region(new_label).quad
    except InputError:
        return None
    moved_bounds = _compute_normalized_bounds(warp.map_points(old_quad[:1]), new_quad)
    if max(moved_bounds) > 0.5:  # The text would be read from another corner.
        return None
    if label.line is None:
        return new_label
    text_corners = warp.map_points(label.line.get_corners(old_quad))
    return replace(new_label, line=_compute_normalized_bounds(text_corners, new_quad))


def _transform_other_labels(labels: list[Label], warp: _Warp) -> list[Label]:
    """Return those of `labels` that overlap the output of `warp`, in its coordinates."""
    # The test is in input coordinates: a distant polygon may cross the homography's horizon.
    visible = transform_points(np.linalg.inv(warp.matrix), get_box_corners(0, 0, *warp.size))
    return [
        replace(label, polygon=warp.map_points(label.polygon))
        for label in labels
        if (label.polygon.max(0) > visible.min(0)).all()
        and (label.polygon.min(0) < visible.max(0)).all()
    ]


def _compute_normalized_bounds(points: Points, quad: Points) -> NormalizedBox:
    """Return the bounds of `points` in fractions of `quad`."""
    normalized = transform_points(compute_homography(quad, _UNIT_SQUARE), points)
    return NormalizedBox(*normalized.min(0).tolist(), *normalized.max(0).tolist())


def _compute_area(polygon: Points) -> float:
    return cv2.contourArea(polygon.astype(np.float32))
