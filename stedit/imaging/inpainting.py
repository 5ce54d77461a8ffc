"""Filling a mask from the pixels around it: interpolated color, and quilted texture.

No function here reads a pixel under the mask.
"""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stedit.imaging.arrays import Mask, Pixels, compute_rgb_norm
from stedit.imaging.window import get_image_size

_TOLERANCE_RANGE = (12.0, 30.0)
"""The bounds of the RGB distance within which a pixel counts as the same surface."""
_MAX_PATCH_BIAS = 0.7
"""The norm of a patch's mean over its RMS value. Above it, the patch is another surface."""
_COARSE_TEXT_HEIGHT = 24
_CANDIDATE_COUNT = 256
_MIN_CANDIDATE_COUNT = 8
_FEATURE_SIDE = 8
_MIN_PATCH_SIDE = 10
_MAX_PATCH_COUNT = 150
_MAX_ENERGY_RATIO = 2.0


def inpaint_region(
    image: Pixels, mask: Mask, prior: Pixels, text_contrast: float, text_height: float
) -> Pixels:
    """Return a float32 copy of `image` in which `mask` continues the surrounding background.

    `prior` is the expected background. Pixels that differ from it by more than half of
    `text_contrast` may be neighboring text, and are never copied.
    """
    unmasked = (~mask).view(np.uint8)
    residual = cv2.subtract(image, prior, mask=unmasked, dtype=cv2.CV_32F)
    distance = compute_rgb_norm(residual)
    tolerance = float(np.clip(text_contrast / 5, *_TOLERANCE_RANGE))
    weight = unmasked * np.exp(-0.5 * np.square(distance / tolerance))
    offset = _interpolate_weighted(residual, weight, text_height)
    detail = cv2.subtract(residual, offset, mask=unmasked)
    is_donor = ~mask & (distance < text_contrast / 2)
    fill = prior + offset + _quilt_texture(detail, mask, is_donor, text_contrast / 6, text_height)
    return cv2.copyTo(image.astype(np.float32), unmasked, fill)


def _interpolate_weighted(values: Pixels, weight: Pixels, text_height: float) -> Pixels:
    """Return the normalized convolution of `values`. It decays to 0 far from any `weight`."""
    scale = min(1.0, _COARSE_TEXT_HEIGHT / text_height)
    coarse_size = [max(1, round(side * scale)) for side in get_image_size(weight)]
    weighted = cv2.merge([*(channel * weight for channel in cv2.split(values)), weight])
    coarse = cv2.resize(weighted, coarse_size, interpolation=cv2.INTER_AREA)
    near = cv2.GaussianBlur(coarse, (0, 0), text_height * scale / 10)
    far = cv2.GaussianBlur(coarse, (0, 0), text_height * scale / 3)
    blurred = near + 0.1 * far
    return cv2.resize(blurred[..., :3] / (blurred[..., 3:] + 0.01), get_image_size(weight))


def _quilt_texture(
    detail: Pixels, mask: Mask, is_donor: Mask, max_rms: float, text_height: float
) -> Pixels:
    """Return `detail` with overlapping patches from `is_donor` copied over `mask`.

    Each patch is the candidate that best matches the pixels already known (Efros and Freeman).
    """
    rng = np.random.default_rng(0)
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    largest_side = max(0.6 * text_height, 1.5 * np.sqrt(width * height / _MAX_PATCH_COUNT))
    sides = {max(round(largest_side / divisor), _MIN_PATCH_SIDE) for divisor in (1, 2)}
    for side in sorted(sides, reverse=True):
        origins = _sample_patch_origins(detail, is_donor, side, max_rms, rng)
        if len(origins) >= _MIN_CANDIDATE_COUNT:
            break
    else:
        return np.zeros_like(detail)

    stride = max(1, side // _FEATURE_SIDE)
    gray = cv2.blur(detail @ np.ones(3, np.float32), (stride, stride))
    features = sliding_window_view(gray, (side, side))[..., ::stride, ::stride][*origins.T]
    features = features.reshape(len(origins), -1)
    if np.abs(features).max() < 1:
        return np.zeros_like(detail)  # A flat background has no texture to copy.
    squared_features = np.square(features)
    overlap = max(1, side // 3)
    ramp = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)) / (overlap / 2 + 1)
    feather = np.minimum(np.minimum.outer(ramp, ramp), 1).astype(np.float32)

    texture = np.pad(detail, ((side, side), (side, side), (0, 0)))
    guide = np.pad(gray * is_donor, side)
    known = np.pad(is_donor, side)
    padded_mask = np.pad(mask, side)
    for y in range(top + side - overlap, top + height + side, side - overlap):
        for x in range(left + side - overlap, left + width + side, side - overlap):
            target = np.s_[y : y + side, x : x + side]
            if not padded_mask[target].any():
                continue
            weights = known[target][::stride, ::stride].ravel().astype(np.float32)
            context = guide[target][::stride, ::stride].ravel() * weights
            cost = squared_features @ weights - 2 * features @ context
            donor_y, donor_x = origins[np.argpartition(cost, 2)[rng.integers(2)]]
            donor = np.s_[donor_y : donor_y + side, donor_x : donor_x + side]
            opacity = np.where(known[target], feather, 1) * padded_mask[target]
            texture[target] = cv2.blendLinear(detail[donor], texture[target], opacity, 1 - opacity)
            guide[target] += opacity * (gray[donor] - guide[target])
            known[target] |= padded_mask[target]
    return texture[side:-side, side:-side]


def _sample_patch_origins(
    detail: Pixels, is_donor: Mask, side: int, max_rms: float, rng: np.random.Generator
) -> Pixels:
    """Return the (y, x) of patches within `is_donor` that are about as smooth as the smoothest."""
    donor_fraction = cv2.blur(
        is_donor.astype(np.float32), (side, side), anchor=(0, 0), borderType=cv2.BORDER_CONSTANT
    )
    origins = np.argwhere(donor_fraction > 1 - 0.5 / side**2)
    if not len(origins):
        return origins
    origins = rng.choice(origins, min(len(origins), _CANDIDATE_COUNT), replace=False)
    stride = max(1, side // _FEATURE_SIDE)
    patches = sliding_window_view(detail, (side, side), (0, 1))[..., ::stride, ::stride][*origins.T]
    energy = 3 * np.square(patches).mean((1, 2, 3))
    bias = np.square(patches.mean((2, 3))).sum(1)
    # In a uniform texture all patches pass. On a plain surface, those with an edge do not.
    is_typical = energy <= min(_MAX_ENERGY_RATIO * np.percentile(energy, 20), max_rms**2) + 0.5
    return origins[is_typical & (bias <= _MAX_PATCH_BIAS**2 * energy + 1)]
