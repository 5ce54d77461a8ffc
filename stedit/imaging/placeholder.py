"""Fixed letters in the old text's style, which a model sees instead of the old text."""

from typing import NamedTuple

import cv2
import numpy as np
from rapidfuzz.distance import Levenshtein

from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.background import BackgroundModel
from stedit.imaging.compositing import measure_edge_width
from stedit.imaging.glyphs import NormalizedBox, warp_to_quad
from stedit.imaging.region import Region, get_box_corners
from stedit.imaging.strokes import measure_slant, measure_stroke_width
from stedit.imaging.text_lines import TextLine
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import Window

PLACEHOLDER_TEXT = "HUNEDOLKBRIS"
_FONT = "DejaVuSans"
_LETTER_ASPECT = 0.68
_MAX_LETTER_COUNT = 120
_SUPERSAMPLING = 2
_MIN_ZOOM = 1.5
_VIEW_EDGE_WIDTH = 1.2
"""The width in pixels that a perfectly sharp edge has in the background model's view."""
_SLANT_STEP = 3
_MIN_SLANT = 5
_WEIGHT_STEP = 1.12
_STROKE_QUANTILES = np.array([0.02, 0.15, 0.35, 0.55, 0.75, 0.95])
_HALO_EDGES = np.array([0, 1.2, 2.4, 4, 6])
"""Bins of the distance from a stroke, in pixels of the background model's view."""


class TextStyle(NamedTuple):
    """The statistics that a placeholder takes from one line of old text.

    No value depends on a position within the line.
    """

    text_box: NormalizedBox
    stroke_width: float
    """In pixels of the background model's view."""
    slant: float
    """In degrees."""
    stroke_colors: Pixels
    """RGB at each of `_STROKE_QUANTILES`, from the strokes' edges to their centers."""
    halo_offsets: Pixels
    """RGB added to the background in each bin of `_HALO_EDGES`: blur, glow or an outline."""


def measure_text_style(
    background: BackgroundModel, text_line: TextLine, color: Pixels
) -> TextStyle | None:
    """Return the style of the strokes of about `color` in `text_line`, or None if it has none."""
    size = background.window.size
    left, top, right, bottom = np.multiply(text_line.bounds, size * 2).round().astype(int)
    area = np.s_[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2]
    view = background.view[area]
    polynomial = background.polynomial[area]
    residual = view - polynomial
    contrast = color - polynomial.mean((0, 1))
    level = residual @ (contrast / (contrast @ contrast + 1))
    text_mask = level > 0.55
    if not text_mask.any() or text_mask.all():
        return None

    distance = _compute_signed_distance(text_mask)
    # Depth separates an outline from its fill. The level orders the pixels of thin strokes.
    order = np.argsort((distance + 4 * level)[text_mask])
    colors = view[text_mask][order]
    bounds = np.clip(_STROKE_QUANTILES[:, None] + [-0.05, 0.05], 0, 1) * (len(colors) - 1)
    stroke_colors = [np.median(colors[int(low) : int(high) + 1], axis=0) for low, high in bounds]
    bins = np.digitize(-distance, _HALO_EDGES)
    halo_offsets = [
        np.median(residual[bins == index], axis=0) if (bins == index).any() else np.zeros(3)
        for index in range(1, len(_HALO_EDGES))
    ]
    weight_index = round(np.log(measure_stroke_width(text_mask)) / np.log(_WEIGHT_STEP))
    slant = measure_slant(text_mask)
    return TextStyle(
        text_box=text_line.bounds,
        stroke_width=_WEIGHT_STEP**weight_index,
        slant=0 if abs(slant) < _MIN_SLANT else _SLANT_STEP * round(slant / _SLANT_STEP),
        stroke_colors=np.round(stroke_colors),
        halo_offsets=np.round(halo_offsets),
    )


def measure_sharpness(image: Pixels, region: Region, window: Window) -> int:
    """Return how many times steeper the region's edges are than `window` can show; at least 1."""
    zoom = region.extent[1] / window.size[1]
    if zoom < _MIN_ZOOM:
        return 1
    gray = cv2.cvtColor(image[region.bounds.slices], cv2.COLOR_RGB2GRAY).astype(np.float32)
    width, _ = measure_edge_width(gray, region.mask)
    return max(1, round(_VIEW_EDGE_WIDTH * zoom / width))


def draw_placeholder(
    image: Pixels, region: Region, window: Window, style: TextStyle, sharpness: int
) -> None:
    """Draw placeholder letters inside `region`, in place. `style` was measured in `window`."""
    distance = window.project_to_image(
        _render_signed_distance(style, region, window), region.bounds
    )
    affected = region.mask & (distance > -_HALO_EDGES[-1])
    distance = distance[affected]
    if not (distance > 0).any():
        return
    crop = image[region.bounds.slices]
    halo_knots = [*(_HALO_EDGES[:-1] + _HALO_EDGES[1:]) / 2, _HALO_EDGES[-1]]
    stroke_knots = np.quantile(distance[distance > 0], _STROKE_QUANTILES)
    distance += np.clip((sharpness - 1) * distance, -_VIEW_EDGE_WIDTH, _VIEW_EDGE_WIDTH)
    halo = [np.interp(-distance, halo_knots, [*channel, 0]) for channel in style.halo_offsets.T]
    stroke = [np.interp(distance, stroke_knots, channel) for channel in style.stroke_colors.T]
    outside = crop[affected] + np.column_stack(halo)
    opacity = np.clip(distance + 0.5, 0, 1)[:, None]
    crop[affected] = np.clip(outside + opacity * (np.column_stack(stroke) - outside) + 0.5, 0, 255)


def is_placeholder(text: str) -> bool:
    """Return whether recognized `text` is placeholder letters, with up to a quarter misread."""
    expected = _get_placeholder_letters(len(text))
    return len(text) > 1 and Levenshtein.distance(text.upper(), expected) <= len(text) // 4


def _get_placeholder_letters(count: int) -> str:
    return (PLACEHOLDER_TEXT * (count // len(PLACEHOLDER_TEXT) + 1))[:count]


def _render_signed_distance(style: TextStyle, region: Region, window: Window) -> Pixels:
    """Return the signed distance to the placeholder's outline, as `window` sees it."""
    line_aspect = style.text_box.width / style.text_box.height * region.aspect
    width, height = np.multiply((style.text_box.width, style.text_box.height), window.size)
    # Heavy strokes need wide letters, or their counters would close.
    letter_count = min(line_aspect / _LETTER_ASPECT, width / style.stroke_width / 3.5)
    letters = _get_placeholder_letters(int(np.clip(round(letter_count), 2, _MAX_LETTER_COUNT)))
    corners = get_box_corners(*np.multiply(style.text_box, window.size * 2))
    shear = np.tan(np.radians(style.slant)) * height / 2
    corners[:, 0] += shear * np.array([1, 1, -1, -1])
    size = window.size[0] * _SUPERSAMPLING, window.size[1] * _SUPERSAMPLING
    text_mask = (
        warp_to_quad(render_text(letters, _FONT).coverage, corners * _SUPERSAMPLING, size) > 100
    )
    fine_distance = _compute_signed_distance(text_mask) / _SUPERSAMPLING
    distance: Pixels = cv2.resize(fine_distance, window.size, interpolation=cv2.INTER_AREA)
    for _ in range(2):
        if (distance > 0).any():
            excess = measure_stroke_width(distance > 0) - style.stroke_width
            distance -= min(0.6 * excess, 0.5 * float(np.median(distance[distance > 0])))
    return distance


def _compute_signed_distance(mask: Mask) -> Pixels:
    """Return the distance to the outline of `mask`, positive inside it."""
    inside = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)
    outside = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)
    return np.clip(np.where(mask, inside - 0.5, 0.5 - outside), -max(mask.shape), max(mask.shape))
