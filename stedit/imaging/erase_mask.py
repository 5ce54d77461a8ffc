"""The mask of a region's discarded pixels. It never follows the outline of a letter."""

from collections.abc import Sequence

import cv2
import numpy as np

from stedit.imaging.arrays import Mask, Pixels, compute_rgb_norm
from stedit.imaging.background import BackgroundModel, view_region_mask
from stedit.imaging.region import Box, Region
from stedit.imaging.text_lines import TextLine

_VISIBLE_DISTANCE = 16.0
"""The RGB distance from the background above which a margin has content to preserve."""
_PADDING = 0.14
"""In text heights. It covers blur, outlines and shadows that are too faint to detect."""
_MIN_PADDING_PIXELS = 2


def compute_erase_mask(
    region: Region, text_lines: Sequence[TextLine], background: BackgroundModel
) -> Mask:
    """Return the mask over `region.bounds`: one rectangle around all text, and plain margins.

    Only texture and other objects outside the rectangle are preserved. If `text_lines` is empty,
    the text may be too faint to detect, so the mask is the whole region.
    """
    if not text_lines:
        return region.mask
    window = background.window
    residual = cv2.GaussianBlur(background.view - background.polynomial, (0, 0), 0.8)
    distance = compute_rgb_norm(residual)
    inside = view_region_mask(region, window.size)
    text_height = max(line.bounds.height for line in text_lines) * window.size[1]

    threshold = max(_VISIBLE_DISTANCE, 1.5 * background.texture_amplitude)
    text_box = _get_text_box(text_lines, residual, inside)
    text_box = _include_nearby_marks(text_box, (distance > threshold) & inside, inside)
    min_padding = _MIN_PADDING_PIXELS * window.size[1] / region.extent[1]
    padding = round(max(_PADDING * text_height, min_padding))
    margin = np.ones_like(inside)
    padded_box = Box.from_points(np.reshape(text_box, (2, 2)), window.size, padding)
    margin[padded_box.slices] = False

    content = (distance > _VISIBLE_DISTANCE) & margin
    kernel = np.ones((2 * padding + 1, 2 * padding + 1), np.uint8)
    preserved = cv2.dilate(255 * content.view(np.uint8), kernel) * margin
    return region.mask & (window.project_to_image(preserved, region.bounds) < 128)


def _get_text_box(text_lines: Sequence[TextLine], residual: Pixels, inside: Mask) -> Box:
    """Return the bounds of `text_lines` and of all pixel rows that many vertical edges cross.

    The edges make the box independent of which color `text_lines` took for the foreground.
    """
    size = inside.shape[::-1]
    corners = np.reshape([line.bounds for line in text_lines], (-1, 2)) * size
    box = Box.from_points(corners, size)
    gradient = compute_rgb_norm(residual[:, 2:] - residual[:, :-2]) * inside[:, 1:-1]
    edge_strength = np.square(gradient).mean(1)
    text_rows = np.flatnonzero(edge_strength >= 0.25 * edge_strength.max())
    top = min(box.top, int(text_rows[0]))
    bottom = max(box.bottom, int(text_rows[-1]) + 1)
    return box._replace(top=top, bottom=bottom)


def _include_nearby_marks(text_box: Box, foreground: Mask, inside: Mask) -> Box:
    """Grow `text_box` over each connected component of `foreground` that may be text.

    A component is another object only if it reaches the region's boundary, and either lies
    mostly above or below the text or is larger than a letter and mostly outside `text_box`.
    """
    component_count, labels, stats, centroids = cv2.connectedComponentsWithStats(
        foreground.view(np.uint8)
    )
    eroded = cv2.erode(inside.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=(0,))
    touches_boundary = np.bincount(labels[eroded == 0], minlength=component_count) > 0
    overlap = np.bincount(labels[text_box.slices].ravel(), minlength=component_count)
    mostly_outside = overlap < stats[:, cv2.CC_STAT_AREA] / 2
    is_off_line = (centroids[:, 1] < text_box.top) | (centroids[:, 1] > text_box.bottom)
    is_tall = stats[:, cv2.CC_STAT_HEIGHT] > 1.25 * text_box.size[1]
    is_text = ~(touches_boundary & mostly_outside & (is_off_line | is_tall))
    is_text[0] = False
    origins = stats[is_text, :2]
    corners = np.vstack([np.reshape(text_box, (2, 2)), origins, origins + stats[is_text, 2:4]])
    return Box.from_points(corners, inside.shape[::-1])
