"""Augmentation that extends a mask beyond the ends of its word (DiffSTE's Appendix B.2).

A model trained only on tight masks repeats letters to fill a loose one.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import cv2
import numpy as np

from stedit.config.schema import InputsConfig, PhaseConfig
from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.conditioning import Edit, lay_out_text
from stedit.imaging.foreground import find_foreground
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.window import Window, compute_homography, get_image_size, transform_points

_STRIP_COLUMNS = 64
_STRIP_ROWS = 24
_MARGIN_COLUMNS = 2
"""The strip columns left free before the first obstacle."""


def stretch_mask(
    image: Pixels,
    edit: Edit,
    other_polygons: Sequence[Points],
    rng: Random,
    inputs: InputsConfig,
    phase: PhaseConfig,
) -> Edit:
    """Return `edit` with each end of its region extended by a random length.

    An extension is at most `phase.stretch / 2` of the region's length, and stops before
    `other_polygons`, the border of `image` and any foreground strokes.
    """
    region = edit.region
    foreground = find_foreground(image, region)
    max_left = rng.uniform(0, phase.stretch / 2)
    max_right = rng.uniform(0, phase.stretch / 2)
    if foreground.is_blank:
        return edit  # There is no reference contrast for detecting unlabelled text.
    left_strip = NormalizedBox(0, 0, -max_left, 1).get_corners(region.quad)
    right_strip = NormalizedBox(1, 0, 1 + max_right, 1).get_corners(region.quad)
    contrast = foreground.contrast
    left = max_left * _compute_free_fraction(image, left_strip, other_polygons, contrast)
    right = max_right * _compute_free_fraction(image, right_strip, other_polygons, contrast)
    if left + right == 0:
        return edit
    extended_box = NormalizedBox(-left, 0, 1 + right, 1)
    extended_quad = extended_box.get_corners(region.quad)
    extended_region = _extend_region(region, extended_quad, get_image_size(image))
    if not (phase.prompts.glyph and inputs.is_aligned):
        return replace(edit, region=extended_region)
    rendered_text, text_box = lay_out_text(image, edit, inputs, phase.prompts)
    return replace(
        edit,
        region=extended_region,
        glyph=rendered_text,
        text_box=text_box.relative_to_box(extended_box),
    )


def _compute_free_fraction(
    image: Pixels, strip: Points, other_polygons: Sequence[Points], contrast: float
) -> float:
    """Return the fraction of the quad `strip`, from the word outwards, before the first obstacle.

    Obstacles are the image border, `other_polygons`, and pixels that differ from the background by
    more than a third of `contrast`.
    """
    if np.hypot(*(strip[1] - strip[0])) < 2:
        return 0
    grid = get_box_corners(0, 0, _STRIP_COLUMNS, _STRIP_ROWS)
    column_ends = np.linspace(grid[[0, 3]], grid[[1, 2]], _STRIP_COLUMNS).reshape(-1, 2)
    edge_points = transform_points(compute_homography(grid, strip), column_ends)
    is_outside = (edge_points < 0) | (edge_points > get_image_size(image))
    is_blocked = is_outside.reshape(_STRIP_COLUMNS, -1).max(1)
    if is_blocked[0]:
        return 0
    box = Box.from_points(strip, get_image_size(image), pad=2)
    occupied = np.zeros((*box.size[::-1], 3), np.uint8)
    for polygon in other_polygons:
        cv2.fillPoly(occupied, [np.round(polygon - box[:2]).astype(np.int32)], (255, 255, 255))
    window = Window(compute_homography(grid, strip - box[:2]), (_STRIP_COLUMNS, _STRIP_ROWS))
    strip_pixels = window.render_view(image[box.slices]).astype(np.float32)
    background_color = np.median(strip_pixels[:, :2], axis=(0, 1))
    is_foreground = np.linalg.norm(strip_pixels - background_color, axis=2) > contrast / 3
    is_blocked |= window.render_view(occupied).any((0, 2)) | is_foreground.any(0)
    if not is_blocked.any():
        return 1
    return max(int(is_blocked.argmax()) - _MARGIN_COLUMNS, 0) / _STRIP_COLUMNS


def _extend_region(region: Region, quad: Points, image_size: tuple[int, int]) -> Region:
    """Return `region` extended to `quad`. Curved text keeps its mask, plus the two end segments."""
    bounds = Box.from_points(np.vstack([quad, np.reshape(region.bounds, (2, 2))]), image_size)
    mask = region.crop_mask(bounds).view(np.uint8)
    old_quad = region.quad
    for end_quad in (
        [quad[0], old_quad[0], old_quad[3], quad[3]],
        [old_quad[1], quad[1], quad[2], old_quad[2]],
    ):
        outline = np.round(16 * (np.array(end_quad) - bounds[:2] - 0.5)).astype(np.int32)
        cv2.fillConvexPoly(mask, outline, 1, shift=4)
    return Region(quad, bounds, mask.view(bool))
