"""Dewarping of curved text: a region is straightened along its centerline, and warped back."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from stedit.imaging.arrays import Mask, Pixels, Points
from stedit.imaging.region import Region, get_box_corners

_GRID_SIZE = 200
_MAX_CURVED_FILL_RATIO = 0.85
"""A region that fills a larger fraction of its quadrilateral counts as straight."""


@dataclass(frozen=True, eq=False)
class CurvedTextWarp:
    """The mapping between an image with curved text and its straightened version."""

    centerline: Points
    """Centerline points, one pixel apart from left to right, extrapolated past both ends."""
    quad: Points
    """The region's four corners in the straightened image."""
    half_height: int
    """Half the height of the straightened image, in pixels."""

    @classmethod
    def from_region(cls, region: Region) -> CurvedTextWarp | None:
        """Return the warp that straightens `region`, or None if it is not a curved band."""
        area = int(region.mask.sum())
        fill_ratio = area / math.prod(region.extent)
        if fill_ratio > _MAX_CURVED_FILL_RATIO:
            return None
        path = _fit_centerline(region.mask)
        if path is None:
            return None
        path += region.bounds[:2]
        half_height = math.ceil(area / len(path)) + 4
        offsets = np.arange(1, 6 * half_height)[:, None]
        left_extension = path[0] + offsets[::-1] * (path[0] - path[1])
        right_extension = path[-1] + offsets * (path[-1] - path[-2])
        centerline = np.vstack([left_extension, path, right_extension])
        stride = area // 20_000 + 1
        points = np.argwhere(region.mask)[::stride, ::-1] + 0.5 + region.bounds[:2]
        x, y = cls(centerline, region.quad, half_height).map_points(points).T
        (left, right), (top, bottom) = np.percentile([x, y], [0.1, 99.9], axis=1).T
        length = right - left
        height = bottom - top
        # A ragged block of lines has no centerline that straightens it.
        if area / (length * height) < max(0.7, 1.12 * fill_ratio) or length < 2.5 * height:
            return None
        return cls(centerline, get_box_corners(left, top, right, bottom), half_height)

    @property
    def _tangents(self) -> Points:
        gradients = np.gradient(self.centerline, axis=0)
        return gradients / np.linalg.norm(gradients, axis=1, keepdims=True)

    def map_points(self, points: Points) -> Points:
        """Map `points` from the original image to the straightened image."""
        from scipy.spatial import KDTree  # Slow to import, and few regions are curved.

        nearest = KDTree(self.centerline).query(points)[1]
        x, y = (points - self.centerline[nearest]).T
        dx, dy = self._tangents[nearest].T
        return np.column_stack(
            [nearest + 0.5 + x * dx + y * dy, self.half_height + y * dx - x * dy]
        )

    def straighten_image(self, pixels: Pixels) -> Pixels:
        """Resample `pixels` along the centerline, to shape (2 * reach, len(centre)[, channels])."""
        normals = self._tangents[:, ::-1] * [-1, 1]
        offsets = np.arange(-self.half_height, self.half_height)[:, None, None] + 0.5
        return _remap_pixels(pixels, self.centerline + offsets * normals)

    def create_inverse_warp(self, size: tuple[int, int]) -> Callable[[Pixels], Pixels]:
        """Return the inverse of `straighten_image`, for an image of `size` (width, height)."""
        step = max(1, self.half_height // 8)
        column_count, row_count = (math.ceil(side / step) for side in size)
        grid = step * (np.dstack(np.meshgrid(np.arange(column_count), np.arange(row_count))) + 0.5)
        grid_points = self.map_points(grid.reshape(-1, 2))
        coarse = grid_points.reshape(row_count, column_count, 2).astype(np.float32)
        coordinates = cv2.resize(coarse, None, fx=step, fy=step)[: size[1], : size[0]]
        return lambda pixels: _remap_pixels(pixels, coordinates)


def _remap_pixels(pixels: Pixels, coordinates: Pixels) -> Pixels:
    x, y = cv2.split((coordinates - 0.5).astype(np.float32))
    return cv2.remap(pixels, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _fit_centerline(mask: Mask) -> Points | None:
    """Return centerline points one pixel apart, or None if `mask` is not one elongated band.

    The points run from left to right and stop short of both ends.
    """
    from skimage.graph import MCP_Geometric  # Slow to import, and few regions are curved.

    scale = min(1.0, _GRID_SIZE / max(mask.shape))
    size = [max(1, round(side * scale)) for side in mask.shape[::-1]]
    coarse_mask = cv2.resize(255 * mask.view(np.uint8), size, interpolation=cv2.INTER_AREA) > 127
    if cv2.connectedComponents(coarse_mask.view(np.uint8))[0] != 2:
        return None
    cells = np.argwhere(coarse_mask)
    path_finder = MCP_Geometric(np.where(coarse_mask, 1.0, np.inf))
    distances = [np.zeros(len(cells))]
    for _ in range(3):  # The farthest cell from any cell is an endpoint of the band.
        farthest_cell = cells[distances[-1].argmax()]
        costs, _ = path_finder.find_costs([farthest_cell])
        distances.append(costs[coarse_mask])
    positions = (distances[-1] - distances[-2] + distances[-1].max()) / 2
    length = positions.max()
    thickness = len(cells) / max(length, 1)
    if length < 2.5 * thickness or thickness < 2:
        return None
    # Near an end, the cells at one distance cluster around a corner and do not span the band.
    is_interior = (positions > 0.7 * thickness) & (positions < length - 0.7 * thickness)
    points = (cells[is_interior, ::-1] + 0.5) * np.divide(mask.shape[::-1], size)
    degree = int(np.clip(length / thickness / 1.5, 2, 7))
    curves = [
        np.polynomial.Polynomial.fit(positions[is_interior], axis, degree) for axis in points.T
    ]
    path = np.column_stack([curve.linspace(_GRID_SIZE)[1] for curve in curves])
    if path[0, 0] > path[-1, 0]:
        path = path[::-1]
    arc_lengths = np.cumsum([0, *np.linalg.norm(np.diff(path, axis=0), axis=1)])
    if arc_lengths[-1] < 3:
        return None
    sample_positions = np.arange(arc_lengths[-1])
    return np.column_stack([np.interp(sample_positions, arc_lengths, axis) for axis in path.T])
