"""A low-order model of the background behind a region's text."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.polynomial.legendre import legvander

from stedit.imaging.arrays import Mask, Pixels, compute_rgb_norm
from stedit.imaging.foreground import Foreground, find_foreground
from stedit.imaging.region import Region
from stedit.imaging.text_lines import TextLine, get_subregion
from stedit.imaging.window import Window, get_image_size

_LINE_HEIGHT = 48
_MAX_VIEW_HEIGHT = 384
_MAX_VIEW_WIDTH = 1536
_MAX_SAMPLE_COUNT = 2000
_MAX_DEGREE = 5
_FIT_ITERATIONS = 4
_RIDGE_PENALTY = 2e-3
_OUTLIER_THRESHOLD = 3.0
"""The cutoff of the Tukey weights, as a multiple of the median residual."""


class BackgroundModel(NamedTuple):
    """A region's fitted background. Images are float32 RGB in the coordinates of `window`."""

    window: Window
    view: Pixels
    """The original pixels."""
    polynomial: Pixels
    """The fitted background: at most 18 coefficients per channel."""
    texture_amplitude: float
    """The 90th percentile of the RGB distance of background pixels from `polynomial`."""
    text_contrast: float
    """The 98th percentile of that distance over all pixels."""
    text_colors: list[Pixels]
    """The RGB color of each text line."""


def fit_background(
    image: Pixels, region: Region, text_lines: Sequence[TextLine]
) -> BackgroundModel:
    """Fit a polynomial to the pixels of `region` that are far from the strokes of `text_lines`."""
    line_fraction = max((line.zone.height for line in text_lines), default=1)
    height = min(round(_LINE_HEIGHT / line_fraction), _MAX_VIEW_HEIGHT)
    width = int(np.clip(height * region.aspect, _LINE_HEIGHT // 2, _MAX_VIEW_WIDTH))
    window = Window.from_region(region, (width, height))
    view = window.render_view(image).astype(np.float32)

    foregrounds = [
        find_foreground(image, get_subregion(region, line.zone) or region) for line in text_lines
    ]
    sample_mask = _find_background_pixels(region, text_lines, foregrounds, window)
    sample_indices = np.argwhere(sample_mask)
    stride = len(sample_indices) // _MAX_SAMPLE_COUNT + 1
    y, x = sample_indices[::stride].T
    x_degree = int(np.clip(region.aspect / 2, 2, _MAX_DEGREE))
    x_basis = legvander(np.linspace(-1, 1, width), x_degree)
    y_basis = legvander(np.linspace(-1, 1, height), 1 if len(text_lines) < 2 else 2)
    design = (y_basis[y, :, None] * x_basis[x, None]).reshape(len(x), -1)
    coefficients, amplitude = _fit_robust_regression(design, view[y, x])
    coefficients = coefficients.reshape(y_basis.shape[1], -1, 3)
    polynomial = np.tensordot(y_basis, x_basis @ coefficients, 1)
    polynomial = polynomial.astype(np.float32)
    contrast = float(np.percentile(compute_rgb_norm(view - polynomial), 98))
    if not text_lines:
        # Without text there is no contrast to separate texture from neighboring text by.
        contrast = max(contrast, 4 * amplitude)
    colors = [foreground.color for foreground in foregrounds]
    return BackgroundModel(window, view, polynomial, amplitude, round(contrast), colors)


def view_region_mask(region: Region, size: tuple[int, int]) -> Mask:
    """Return which pixels of the region's rectified view of `size` belong to the region."""
    padded = np.pad(255 * region.mask.view(np.uint8), 1)
    local = region.relative_to_box(region.bounds)
    shifted = Region(local.quad + 1, local.bounds, local.mask)
    return Window.from_region(shifted, size).render_view(padded) > 100


def _find_background_pixels(
    region: Region,
    text_lines: Sequence[TextLine],
    foregrounds: Sequence[Foreground],
    window: Window,
) -> Mask:
    """Return the half of the non-text pixels that is farthest from a stroke; never empty."""
    text_mask = np.zeros(window.size[::-1], np.uint8)
    for line, foreground in zip(text_lines, foregrounds, strict=True):
        left, top, right, bottom = np.multiply(line.zone, window.size * 2).round().astype(int)
        zone = text_mask[top:bottom, left:right]
        if zone.size:
            zone[:] = cv2.resize(foreground.mask.view(np.uint8), get_image_size(zone))
    candidates = view_region_mask(region, window.size) & (text_mask == 0)
    if not candidates.any():
        return np.ones_like(candidates)
    # The cap keeps the pixels between letters in the sample when the margins are wide.
    distance = np.minimum(cv2.distanceTransform(1 - text_mask, cv2.DIST_L2, 3), 8)
    return candidates & (distance >= np.median(distance[candidates]))


def _fit_robust_regression(design: Pixels, colors: Pixels) -> tuple[Pixels, float]:
    """Return the coefficients of a regression with Tukey weights, and its 90th-percentile residual.

    Column 0 of `design` is the constant term.
    """
    median_color = np.median(colors, axis=0)
    centered = colors - median_color
    penalty = np.diag([1e-6, *[_RIDGE_PENALTY] * (design.shape[1] - 1)]) * len(design)
    residuals = np.linalg.norm(centered, axis=1)
    for _ in range(_FIT_ITERATIONS):
        cutoff = _OUTLIER_THRESHOLD * (np.median(residuals) + 0.5)
        weighted = design.T * np.maximum(1 - (residuals / cutoff) ** 2, 0) ** 2
        coefficients = np.linalg.solve(weighted @ design + penalty, weighted @ centered)
        residuals = np.linalg.norm(centered - design @ coefficients, axis=1)
    coefficients[0] += median_color
    return coefficients, float(np.percentile(residuals, 90))
