"""Editing without a model: classical inpainting, then rendered text in one color."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.conditioning import Edit
from stedit.imaging.foreground import find_foreground, find_text_box
from stedit.imaging.glyphs import fit_text_box, warp_to_quad
from stedit.imaging.region import Box, Region
from stedit.imaging.window import Window, get_image_size

_INPAINT_HEIGHT = 48


def overlay_text(image: Pixels, edit: Edit, color: ArrayLike | None = None) -> Pixels:
    """Return a copy of `image` with `edit.text` in RGB `color`; by default the old text's color."""
    region = edit.region
    rendered_text = edit.render_glyphs("DejaVuSans", region.is_vertical)
    erased = erase_text(image, region)
    if rendered_text is None:
        return erased
    text_box = fit_text_box(rendered_text.aspect, find_text_box(image, region), region.aspect)
    corners = text_box.get_corners(region.quad)
    text_color = find_foreground(image, region).color if color is None else color
    return write_text(erased, region, rendered_text.coverage, corners, text_color)


def erase_text(image: Pixels, region: Region) -> Pixels:
    """Return a copy of `image` with the strokes in `region` inpainted by Telea's method."""
    coverage = find_foreground(image, region).mask
    window = Window.from_region(region, get_image_size(coverage))
    # The kernel is wide enough to cover the blur and the halo around each stroke.
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))
    stroke_mask = cv2.dilate(coverage.view(np.uint8), kernel)
    box = Box.from_points(np.reshape(region.bounds, (2, 2)), get_image_size(image), pad=3)
    crop = image[box.slices]
    inpaint_mask = (window.project_to_image(255 * stroke_mask, box) > 64) & region.crop_mask(box)
    # Downscale first: inpainting is slow on large text, and its result is smooth.
    scale = min(1.0, _INPAINT_HEIGHT / region.extent[1])
    coarse_size = [max(1, round(side * scale)) for side in box.size]
    coarse_crop = cv2.resize(crop, coarse_size, interpolation=cv2.INTER_AREA)
    coarse_mask = cv2.resize(
        255 * inpaint_mask.view(np.uint8), coarse_size, interpolation=cv2.INTER_AREA
    )
    filled = cv2.resize(cv2.inpaint(coarse_crop, coarse_mask, 3, cv2.INPAINT_TELEA), box.size)
    erased = image.copy()
    np.copyto(erased[box.slices], filled, where=inpaint_mask[..., None])
    return erased


def write_text(
    image: Pixels,
    region: Region,
    glyph_image: Pixels,
    corners: Points,
    color: ArrayLike,
    blur_sigma: float = 0.0,
) -> Pixels:
    """Return a copy of `image` with `glyph_image` warped onto `corners`, clipped to `region`.

    `glyph_image` is coverage on a 0-255 scale, `color` is RGB, and `blur_sigma` is in pixels.
    """
    box = region.bounds
    warped = warp_to_quad(glyph_image, corners - box[:2], box.size)
    coverage: Pixels = warped.astype(np.float32) / 255
    if blur_sigma:
        coverage = cv2.GaussianBlur(coverage, (0, 0), blur_sigma)
    result = image.copy()
    background = image[box.slices].astype(np.float32)
    opacity = (coverage * region.mask)[..., None]
    result[box.slices] = background + (np.asarray(color) - background) * opacity + 0.5
    return result
