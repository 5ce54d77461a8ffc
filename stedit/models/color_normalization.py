"""A per-scene affine color transform, which decoding inverts exactly.

It gives low-contrast text the same weight in the loss as black on white, and it maps the
background-to-text color axis onto luma, where the DCT codec keeps its detail.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import ConditioningImages
from stedit.imaging.foreground import compute_foreground_axis

type _Array = NDArray[Any]
_MIN_DEVIATION = 4.0
_DEFAULT_SCALE = 100.0
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_GRAY_AXIS = np.ones(3) / np.sqrt(3)


class ColorNormalization(NamedTuple):
    matrix: _Array
    """Affine map, shape (3, 4), from RGB in [0, 255] to the codec's input range."""

    @classmethod
    def from_center_and_scale(
        cls, center: _Array, scale: float, rotation: _Array | None = None
    ) -> ColorNormalization:
        """Return the map `rotation @ (rgb - center) / scale`.

        `rotation` is orthogonal, shape (3, 3); `center` has shape (3,).
        """
        affine = np.column_stack([np.eye(3), -center]) / scale
        return cls(affine if rotation is None else rotation @ affine)

    @classmethod
    def from_images(cls, images: ConditioningImages) -> ColorNormalization:
        """Estimate the normalization from `images`.

        Without a style prompt it uses only the unmasked pixels, so that no style leaks to the
        model.
        """
        if images.style is None:
            context = images.masked[::2, ::4][~images.inpaint_mask[::2, ::4]]
            if not len(context):
                return PLAIN
            background = _compute_median_color(context)
            # Text on a light background is usually dark, and vice versa.
            sign = 1 if background @ _LUMA_WEIGHTS < 118 else -1
            return cls.from_center_and_scale(background, _DEFAULT_SCALE, np.eye(3) * sign)
        inpaint_mask = images.inpaint_mask[::2, ::3]
        if not inpaint_mask.any():
            return PLAIN
        axis = compute_foreground_axis(images.style)
        colors = images.style[::2, ::3][inpaint_mask]
        source_colors = images.source[::2, ::3][inpaint_mask]
        projections = source_colors @ axis
        center = _compute_median_color(source_colors[projections <= projections.mean() + 0.5])
        scale = 2 * (np.sqrt(np.square(colors - center).mean()) + _MIN_DEVIATION)
        return cls.from_center_and_scale(center, scale, _compute_gray_reflection(axis))

    @property
    def inverse_matrix(self) -> _Array:
        """Return the affine map, shape (3, 4), from the codec's range back to RGB."""
        return np.linalg.inv(np.vstack([self.matrix, [0, 0, 0, 1]]))[:3]

    def denormalize_pixels(self, normalized: Pixels) -> Pixels:
        """Map normalized pixels, shape (height, width, 3), back to the 0-255 RGB scale."""
        return cv2.transform(normalized, self.inverse_matrix)


PLAIN = ColorNormalization.from_center_and_scale(np.full(3, 127.5), 127.5)


def _compute_median_color(colors: Pixels) -> _Array:
    """Return the per-channel median, shape (3,), of `colors`, shape (pixels, 3)."""
    return np.sort(colors, axis=0, kind="stable")[len(colors) // 2].astype(np.float64)


def _compute_gray_reflection(axis: _Array) -> _Array:
    """Return an orthogonal (3, 3) matrix that maps the unit vector `axis` to `_GRAY_AXIS`."""
    sign = 1 if axis @ _GRAY_AXIS >= 0 else -1
    normal = sign * axis + _GRAY_AXIS
    return sign * (2 * np.outer(normal, normal) / (normal @ normal) - np.eye(3))
