"""Editing where alpha varies: composite onto a backdrop, edit that, and derive a new alpha."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from stedit.imaging.arrays import Mask, Pixels, compute_rgb_norm
from stedit.imaging.background import fit_background
from stedit.imaging.erase_mask import compute_erase_mask
from stedit.imaging.loading import to_rgb
from stedit.imaging.redaction import Redaction, fill_background
from stedit.imaging.region import Region
from stedit.imaging.working_crop import WorkingCrop

_MIN_COVERAGE = 0.1
"""Smaller differences from the background are the model's noise, not strokes."""


class FlattenedImage(NamedTuple):
    """An image composited onto a uniform backdrop, and its original alpha."""

    rgb: Pixels
    alpha: Pixels | None
    """None if alpha is constant in the region, and so holds no text."""
    backdrop: int = 0
    """The gray level that `rgb` is composited onto."""

    def recover_color(self, edited: Pixels, alpha: Pixels) -> Pixels:
        """Return the color that composites to `edited` at `alpha`; the backdrop's at alpha 0."""
        gain = np.where(alpha > 0, 255 / np.maximum(alpha, 1), 0)[..., None]
        color = self.backdrop + (edited.astype(np.float32) - self.backdrop) * gain
        return np.clip(color + 0.5, 0, 255).astype(np.uint8)


def flatten_image(image: Image.Image, region: Region) -> FlattenedImage:
    """Composite `image` onto black or white, whichever gives `region` more contrast."""
    rgb = to_rgb(image)
    if not image.has_transparency_data:
        return FlattenedImage(rgb, None)
    alpha = np.asarray(image.getchannel("A"))
    region_alpha = alpha[region.bounds.slices][region.mask]
    if 0 < region_alpha.min() == region_alpha.max():
        return FlattenedImage(rgb, None)
    opacity = alpha.astype(np.float32) / 255
    candidates = []
    for level in (255, 0):
        composite = cv2.blendLinear(rgb, np.full_like(rgb, level), opacity, 1 - opacity)
        candidates.append(FlattenedImage(composite, alpha, level))

    def measure_region_variance(candidate: FlattenedImage) -> float:
        return candidate.rgb[region.bounds.slices][region.mask].var(0).sum()

    return max(candidates, key=measure_region_variance)


def compute_edited_alpha(
    alpha_crop: WorkingCrop, region: Region, original: Pixels, redaction: Redaction, edited: Pixels
) -> Pixels:
    """Return alpha with the old text erased, and the new strokes at the old text's opacity.

    `alpha_crop` holds alpha as gray RGB. The other arguments are in its coordinates, and
    `original` and `edited` are the flattened images. The result is mapped back with its `restore`.
    """
    old_alpha = alpha_crop.image
    text_lines = redaction.text_lines
    background = fit_background(old_alpha, region, text_lines)
    mask = redaction.mask.copy()
    mask[region.bounds.slices] |= compute_erase_mask(region, text_lines, background)
    erased_alpha = fill_background(old_alpha, region, mask, background, text_lines).astype(
        np.float32
    )

    is_old_stroke = _estimate_coverage(original, redaction.erased, mask) == 1
    text_alpha = np.median(old_alpha[is_old_stroke]) if text_lines and is_old_stroke.any() else 255
    coverage = _estimate_coverage(edited, redaction.erased, np.ones_like(mask))
    alpha = erased_alpha + coverage[..., None] * (np.round(text_alpha) - erased_alpha)
    return alpha_crop.restore((alpha + 0.5).astype(np.uint8), mask)[..., 0]


def _estimate_coverage(image: Pixels, background: Pixels, mask: Mask) -> Pixels:
    """Return the text's coverage from 0 to 1, where `image` is text on `background` in `mask`."""
    distance = compute_rgb_norm(image.astype(np.float32) - background) * mask
    if not distance.any():
        return distance
    stroke_distance = 0.9 * np.median(distance[distance > distance.max() / 2])
    return np.clip((distance / stroke_distance - _MIN_COVERAGE) / (1 - _MIN_COVERAGE), 0, 1)
