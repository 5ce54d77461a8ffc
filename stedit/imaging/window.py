"""The model's view of an image: a homography to a fixed size, and its inverse."""

from dataclasses import dataclass

import cv2
import numpy as np

from stedit.imaging.arrays import Mask, Matrix, Pixels, Points
from stedit.imaging.region import Box, Region, get_box_corners

MASK_FILL_VALUE = 128
_ANTIALIAS_STRIDE_THRESHOLD = 1.3


def get_image_size(image: Pixels) -> tuple[int, int]:
    """Return (width, height)."""
    return image.shape[1], image.shape[0]


def resize_image(image: Pixels, size: tuple[int, int]) -> Pixels:
    """Resize to `size` (width, height), by area averaging to downscale and bicubic to upscale."""
    is_downscale = size[0] * size[1] < image.shape[0] * image.shape[1]
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_CUBIC
    return cv2.resize(image, size, interpolation=interpolation)


def resize_to_fit(image: Pixels, max_size: tuple[int, int]) -> Pixels:
    """Resize `image` to the largest size within `max_size` that preserves its aspect ratio."""
    size = get_image_size(image)
    scale = np.divide(max_size, size).min()
    width, height = np.multiply(size, scale)
    return resize_image(image, (max(1, round(width)), max(1, round(height))))


def compute_homography(source: Points, target: Points) -> Matrix:
    """Return the homography that maps the four `source` points to the four `target` points."""
    return cv2.getPerspectiveTransform(source.astype(np.float32), target.astype(np.float32))


def transform_points(matrix: Matrix, points: Points) -> Points:
    """Apply the homography `matrix` to `points`, shape (N, 2)."""
    return cv2.perspectiveTransform(points[None], matrix)[0]


def resample_image(
    image: Pixels,
    to_image: Matrix,
    size: tuple[int, int],
    interpolation: int = cv2.INTER_CUBIC,
    border: int = cv2.BORDER_REPLICATE,
) -> Pixels:
    """Return an antialiased image of `size` whose point p samples `image` at `to_image` · p."""
    center_and_neighbors = np.array([[0.0, 0], [1, 0], [0, 1]]) + np.divide(size, 2)
    probe_points = transform_points(to_image, center_and_neighbors)
    stride = np.hypot(*(probe_points[1:] - probe_points[0]))
    if stride.max() > _ANTIALIAS_STRIDE_THRESHOLD:
        full_size = np.array(get_image_size(image))
        reduced_size = np.maximum(np.round(full_size / np.maximum(stride, 1)), 1).astype(int)
        image = cv2.resize(image, reduced_size.tolist(), interpolation=cv2.INTER_AREA)
        to_image = np.diag([*(reduced_size / full_size), 1]) @ to_image
    # Integer coordinates are pixel centers in OpenCV, but pixel corners in `Points`.
    centered = _create_translation(-0.5, -0.5) @ to_image @ _create_translation(0.5, 0.5)
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(image, centered, size, flags=flags, borderMode=border)


def _create_translation(x: float, y: float) -> Matrix:
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Window:
    """A view of `size` (width, height). `to_image` maps its coordinates to the image's."""

    to_image: Matrix
    size: tuple[int, int]

    @classmethod
    def from_region(
        cls, region: Region, size: tuple[int, int], margin: tuple[int, int] = (0, 0)
    ) -> Window:
        """Return the window in which the rectified `region` fills `size`, less `margin` (x, y)."""
        inner = get_box_corners(*margin, size[0] - margin[0], size[1] - margin[1])
        return cls(compute_homography(inner, region.quad), size)

    @classmethod
    def from_whole_image(cls, image_size: tuple[int, int], size: tuple[int, int]) -> Window:
        """Return the window that resizes the whole image to `size`."""
        image_corners = get_box_corners(0, 0, *image_size)
        return cls(compute_homography(get_box_corners(0, 0, *size), image_corners), size)

    @classmethod
    def from_region_crop(
        cls, region: Region, image_size: tuple[int, int], size: tuple[int, int]
    ) -> Window:
        """Return an axis-aligned, undistorted window around `region` and its surroundings.

        The window stays inside the image if possible.
        """
        low, high = np.reshape(region.bounds, (2, 2))
        window_size = np.array(size)
        min_scale = ((high - low) / size).max()
        max_scale = (image_size / window_size).min()
        extent = window_size * max(min(2 * min_scale, max_scale), min_scale)
        max_corner = image_size - extent
        centered_corner = (low + high - extent) / 2
        corner = np.clip(centered_corner, np.minimum(max_corner, 0), np.maximum(max_corner, 0))
        crop_corners = get_box_corners(*corner, *corner + extent)
        return cls(compute_homography(get_box_corners(0, 0, *size), crop_corners), size)

    def map_points(self, points: Points) -> Points:
        """Map `points` from image coordinates to window coordinates."""
        return transform_points(np.linalg.inv(self.to_image), points)

    def render_view(self, image: Pixels) -> Pixels:
        """Resample `image` into the window."""
        box, to_crop = self._get_source_crop(image)
        return resample_image(image[box.slices], to_crop, self.size)

    def render_masked_view(self, image: Pixels, region: Region) -> tuple[Pixels, Mask]:
        """Return the masked image of Eq. 1 and its inpainting mask, in window coordinates.

        Masking precedes resampling, so that no pixel of `region` leaks into the result.
        """
        box, to_crop = self._get_source_crop(image)
        rgba = cv2.cvtColor(image[box.slices], cv2.COLOR_RGB2RGBA)
        rgba = cv2.bitwise_and(rgba, rgba, mask=(~region.crop_mask(box)).view(np.uint8))
        resampled = resample_image(rgba, to_crop, self.size, cv2.INTER_LINEAR)
        inpaint_mask = resampled[..., 3] < 128
        masked = cv2.cvtColor(cv2.cvtColor(resampled, cv2.COLOR_mRGBA2RGBA), cv2.COLOR_RGBA2RGB)
        cv2.copyTo(np.full_like(masked, MASK_FILL_VALUE), inpaint_mask.view(np.uint8), masked)
        return masked, inpaint_mask

    def project_to_image(self, pixels: Pixels, box: Box) -> Pixels:
        """Resample `pixels` from window coordinates onto `box` of the image."""
        to_window = np.linalg.inv(self.to_image) @ _create_translation(box.left, box.top)
        return resample_image(pixels, to_window, box.size)

    def _get_source_crop(self, image: Pixels) -> tuple[Box, Matrix]:
        """Return the box of `image` that the window samples, and the homography into that box.

        Cropping first makes the cost of resampling independent of the image's size.
        """
        corners = transform_points(self.to_image, get_box_corners(0, 0, *self.size))
        box = Box.from_points(corners, get_image_size(image), pad=2)
        return box, _create_translation(-box.left, -box.top) @ self.to_image
