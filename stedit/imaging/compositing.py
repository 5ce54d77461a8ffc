"""Compositing of a generated window into the image. Only pixels in the region change."""

import cv2
import numpy as np

from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.conditioning import Edit
from stedit.imaging.region import Box
from stedit.imaging.window import Window, get_image_size

_MAX_SHARPENING_GAIN = 6.0
_SOBEL_EDGE_WIDTH = 1.9
"""The width in pixels that the Sobel filter measures for an ideal step edge."""
_MAX_HALO_FRACTION = 0.3
_MAX_CONTRAST_GAIN = 1.5
_BACKGROUND_TOLERANCE = 14.0
"""The color difference, on the 0-255 scale, within which pixels count as the same background."""
_MAX_NOISE_GAIN = 4.0
_STROKE_THRESHOLD = 0.3
"""The fraction of the new text's contrast from which a difference counts as a stroke."""


def composite_patch(
    image: Pixels, edit: Edit, window: Window, generated: Pixels, seed: int, keeps_style: bool
) -> None:
    """Blend `generated`, an image in `window` coordinates, into the region of `image`, in place.

    The patch is matched to `image` in tone and grain; `seed` seeds the grain. `image` must hold no
    old text: see `redact_region`. With `keeps_style`, only the new strokes are composited, and they
    take the contrast and sharpness of `edit.style` if its `has_same_background` is set.
    """
    region = edit.region
    box = Box.from_points(np.reshape(region.bounds, (2, 2)), get_image_size(image), pad=1)
    original = image[box.slices].astype(np.float32)
    mask = region.crop_mask(box)
    text_height = region.extent[1]
    # The image border is not a seam, and the distance transform does not treat it as one.
    edge_distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
    edge_distance = np.minimum(edge_distance, text_height)

    patch = window.project_to_image(generated, box)
    if keeps_style and edit.style and edit.style.has_same_background:
        style_region = edit.style.region
        style_crop = edit.style.image[style_region.bounds.slices].astype(np.float32)
        patch = _match_strokes(patch, mask, style_crop, style_region.mask, text_height)
    patch += _compute_seam_offset(original - patch, edge_distance, text_height)
    stroke_mask = _compute_stroke_mask(original - patch, mask, text_height) if keeps_style else 1
    patch += generate_grain(patch, mask, measure_grain(original, mask), seed)
    # The edge is feathered, except where that would fade new strokes.
    mismatch = np.abs(original - patch).max(2) / _BACKGROUND_TOLERANCE - 1
    feather = edge_distance / (1 + text_height / 40)
    opacity = np.clip(np.maximum(feather, mismatch), 0, 1) * stroke_mask
    blended = cv2.blendLinear(patch, original, opacity, 1 - opacity)

    np.copyto(image[box.slices], np.clip(blended + 0.5, 0, 255), "unsafe", mask[..., None])


def _match_strokes(
    patch: Pixels, mask: Mask, style_crop: Pixels, style_mask: Mask, text_height: float
) -> Pixels:
    """Return `patch` with the stroke contrast and edge sharpness of `style_crop`.

    A window has a lower resolution than large text, so generated strokes have low contrast, blurred
    edges and halos. The correction is along the principal color axis of `patch`.
    """
    stride = max(1, mask.size // 20_000)
    colors = patch[mask][::stride]
    axis = np.linalg.eigh(np.cov(colors, rowvar=False, bias=True))[1][:, -1].astype(np.float32)
    intensity = patch @ axis
    style_intensity = style_crop @ axis
    patch_values = intensity[mask][::stride]
    style_values = style_intensity[style_mask][::stride]
    matched = _match_stroke_contrast(intensity, patch_values, style_values)
    matched = _clip_halos(matched, patch_values, style_values)
    style_edges = measure_edge_width(style_intensity, style_mask)
    matched = _match_edge_sharpness(matched, mask, style_edges, text_height)
    return patch + (matched - intensity)[..., None] * axis


def _match_stroke_contrast(intensity: Pixels, patch_values: Pixels, style_values: Pixels) -> Pixels:
    """Raise the contrast of stroke centers to that of `style_values`, and keep the background."""
    low, background, high = np.percentile(patch_values, [3, 50, 97]).tolist()
    is_text_high = high - background > background - low
    percentile = 97 if is_text_high else 3
    contrast = (high if is_text_high else low) - background
    if abs(contrast) < _BACKGROUND_TOLERANCE / 2:
        return intensity
    style_contrast = float(np.percentile(style_values, percentile)) - background
    gain = min(max(style_contrast / contrast, 1), _MAX_CONTRAST_GAIN)
    coverage = np.maximum((intensity - background) / contrast, 0)
    return intensity + (gain - 1) * contrast * coverage * np.minimum(coverage, 1)


def _clip_halos(intensity: Pixels, patch_values: Pixels, style_values: Pixels) -> Pixels:
    """Clip `intensity` to the range of `style_values` where `patch_values` slightly exceed it.

    An overshoot of `_MAX_HALO_FRACTION` of the patch's range or more is a new color, and is kept.
    """
    low, high = np.percentile(patch_values, [0.5, 99.5]).tolist()
    style_low, style_high = np.percentile(style_values, [0.5, 99.5]).tolist()
    max_overshoot = _MAX_HALO_FRACTION * (high - low)
    lower_bound = style_low if style_low - low < max_overshoot else -np.inf
    upper_bound = style_high if high - style_high < max_overshoot else np.inf
    return np.clip(intensity, lower_bound, upper_bound)


def _match_edge_sharpness(
    intensity: Pixels, mask: Mask, style_edges: tuple[float, float], text_height: float
) -> Pixels:
    """Sharpen `intensity` to match `style_edges`, a result of `measure_edge_width`."""
    width, contrast = measure_edge_width(intensity, mask)
    style_width, style_contrast = style_edges
    if width <= style_width or not 0.4 * style_contrast < contrast < 2.5 * style_contrast:
        return intensity  # Already sharp enough, or one of the two images has no text.
    radius = max(1, round(min(width + 0.5, text_height / 8)))
    kernel = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    low = cv2.blur(cv2.erode(intensity, kernel), kernel.shape)
    high = cv2.blur(cv2.dilate(intensity, kernel), kernel.shape)
    local_range = np.maximum(high - low, 1e-3)
    level = np.clip((intensity - low) / local_range, 0, 1)
    sharpened = np.clip(0.5 + (level - 0.5) * min(width / style_width, _MAX_SHARPENING_GAIN), 0, 1)
    stroke_weight = np.clip(4 * local_range / contrast - 1, 0, 1)
    return intensity + (sharpened - level) * local_range * stroke_weight


def measure_edge_width(intensity: Pixels, mask: Mask) -> tuple[float, float]:
    """Return the width in pixels and the contrast of the strong edges of `intensity` in `mask`."""
    gradient_x = cv2.Sobel(intensity, -1, 1, 0)
    gradient_y = cv2.Sobel(intensity, -1, 0, 1)
    gradient = cv2.magnitude(gradient_x, gradient_y)[mask] / 8
    low, high = np.percentile(intensity[mask], [2, 98])
    edge_gradients = gradient[gradient >= 0.3 * np.percentile(gradient, 99.5)]
    raw_width = float((high - low) / (np.percentile(edge_gradients, 75) + 1e-3))
    return max(raw_width**2 - _SOBEL_EDGE_WIDTH**2, 1) ** 0.5, float(high - low)


def _compute_seam_offset(difference: Pixels, edge_distance: Pixels, text_height: float) -> Pixels:
    """Return `difference` at the region's boundary, interpolated smoothly over the interior.

    Large differences get a low weight: they come from old or new letters that touch the boundary,
    not from a tone error.
    """
    boundary_mask = (edge_distance > 0) & (edge_distance <= 1 + text_height / 16)
    weight = boundary_mask * np.exp(-np.square(difference).sum(2) / (2 * _BACKGROUND_TOLERANCE**2))
    # The offset is smooth, so a coarse grid is accurate for any region size.
    scale = min(1.0, 32 / text_height)
    coarse_size = [max(1, round(side * scale)) for side in get_image_size(edge_distance)]
    weighted = np.dstack([difference * weight[..., None], weight]).astype(np.float32)
    coarse = cv2.resize(weighted, coarse_size, interpolation=cv2.INTER_AREA)
    near = cv2.GaussianBlur(coarse, (0, 0), text_height * scale / 12)
    far = cv2.GaussianBlur(coarse, (0, 0), text_height * scale / 2.5)
    blurred = near + 0.2 * far
    return cv2.resize(blurred[..., :3] / (blurred[..., 3:] + 2e-3), get_image_size(edge_distance))


def _compute_stroke_mask(difference: Pixels, mask: Mask, text_height: float) -> Pixels:
    """Return an opacity: 1 on and near new strokes, 0 where `difference` is background error."""
    scale = min(1.0, 48 / text_height)
    size = [max(1, round(side * scale)) for side in get_image_size(difference)]
    coarse = cv2.resize(difference, size, interpolation=cv2.INTER_AREA)
    coarse_mask = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    distance = np.linalg.norm(cv2.GaussianBlur(coarse, (0, 0), text_height * scale / 48), axis=2)
    radius = max(1, round(text_height * scale / 32))
    kernel = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    threshold = _STROKE_THRESHOLD * np.percentile(distance[coarse_mask > 0], 99)
    opacity = np.clip(2 * distance / (threshold + 1e-3) - 1, 0, 1).astype(np.float32)
    opacity = np.maximum(opacity, cv2.blur(cv2.dilate(opacity, kernel), kernel.shape))
    return cv2.resize(opacity, get_image_size(difference))


def generate_grain(patch: Pixels, mask: Mask, target_grain: float, seed: int) -> Pixels:
    """Return the noise that raises the `measure_grain` of `patch` to `target_grain`."""
    missing_grain = np.sqrt(max(target_grain**2 - measure_grain(patch, mask) ** 2, 0))
    white_noise = np.random.default_rng(seed).standard_normal(mask.shape, np.float32)
    noise = cv2.GaussianBlur(white_noise, (0, 0), 0.5)[..., None]
    # Cap the gain: dense small text leaves no background to measure, so grain is overestimated.
    return noise * min(missing_grain / (measure_grain(noise, mask) + 1e-6), _MAX_NOISE_GAIN)


def measure_grain(pixels: Pixels, mask: Mask) -> float:
    """Return the noise level in `mask`: the 25th percentile of a high-pass filter's magnitude.

    The filter does not respond to horizontal or vertical edges, and the percentile excludes others.
    """
    kernel = np.array([1, -2, 1], np.float32)
    response = np.abs(cv2.sepFilter2D(pixels.mean(2), -1, kernel, kernel))
    return float(np.percentile(response[mask], 25))
