"""The crop that one edit works on, downscaled if it is very large and straightened if curved."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from stedit.imaging.arrays import Mask, Pixels, Points
from stedit.imaging.dewarping import CurvedTextWarp
from stedit.imaging.region import Box, Region
from stedit.imaging.window import get_image_size, resize_image

_MAX_REGION_PIXELS = 2_000_000


@dataclass(frozen=True, eq=False)
class WorkingCrop:
    """An image and region to edit, and the function that undoes their resampling."""

    image: Pixels
    region: Region
    restore: Callable[[Pixels, Mask], Pixels] = lambda edited, erase_mask: edited
    """Map an edited copy of `photo` back to the crop. No old pixel remains under `erase_mask`."""

    @classmethod
    def from_region(cls, crop: Pixels, region: Region) -> WorkingCrop:
        """Return the working crop for `region`, which is in the coordinates of `crop`."""
        return cls(crop, region)._downscale_image()._straighten_text()

    def _downscale_image(self) -> WorkingCrop:
        """Downscale the crop if the region's bounds exceed `_MAX_REGION_PIXELS`.

        A model generates far fewer pixels for a region, so a higher resolution only costs time.
        """
        scale = math.sqrt(_MAX_REGION_PIXELS / math.prod(self.region.bounds.size))
        if scale >= 1:
            return self
        size = get_image_size(self.image)
        reduced_size = (math.ceil(scale * size[0]), math.ceil(scale * size[1]))
        downscaled = resize_image(self.image, reduced_size)
        quad = self.region.quad * np.divide(reduced_size, size)
        return self._apply_warp(
            downscaled,
            quad,
            lambda pixels: resize_image(pixels, reduced_size),
            lambda pixels: resize_image(pixels, size),
        )

    def _straighten_text(self) -> WorkingCrop:
        warp = CurvedTextWarp.from_region(self.region)
        if warp is None:
            return self
        size = get_image_size(self.image)
        straightened = warp.straighten_image(self.image)
        return self._apply_warp(
            straightened, warp.quad, warp.straighten_image, warp.create_inverse_warp(size)
        )

    def _apply_warp(
        self,
        image: Pixels,
        quad: Points,
        forward: Callable[[Pixels], Pixels],
        inverse: Callable[[Pixels], Pixels],
    ) -> WorkingCrop:
        """Return the crop for `image`, which is `forward(self.photo)`; `inverse` maps it back."""
        mask = self.region.crop_mask(Box(0, 0, *get_image_size(self.image)))
        warped_mask = forward(255 * mask.view(np.uint8)) > 32
        left, top, width, height = cv2.boundingRect(warped_mask.view(np.uint8))
        bounds = Box(left, top, left + width, top + height)

        def restore_image(edited: Pixels, erase_mask: Mask) -> Pixels:
            # Resampling twice blurs the background, so only changed pixels are mapped back. All of
            # `erase_mask` counts as changed: the outline of a difference would trace the old text.
            difference = np.maximum.reduce(cv2.split(cv2.absdiff(edited, image)))
            difference[erase_mask] = 255
            amplified = cv2.multiply(difference, np.full_like(difference, 64))
            change_mask = cv2.dilate(amplified, np.ones((5, 5)))
            opacity = inverse(cv2.blur(change_mask, (3, 3))).astype(np.float32) / 255
            blended = cv2.blendLinear(inverse(edited), self.image, opacity, 1 - opacity)
            return self.restore(blended, inverse(255 * erase_mask.view(np.uint8)) > 127)

        return WorkingCrop(image, Region(quad, bounds, warped_mask[bounds.slices]), restore_image)


def get_context_box(region: Region, size: tuple[int, int], margin: float = 0.5) -> Box:
    """Return the bounds of `region`, padded by `margin` times its longer side, within `size`.

    The default `margin` covers every window around the region or a part of it.
    """
    return Box.from_points(region.quad, size, pad=math.ceil(margin * max(region.extent)) + 4)
