"""The region of an edit: the mask of editable pixels, and the quadrilateral around the text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from stedit.errors import InputError
from stedit.imaging.arrays import Mask, Points
from stedit.languages import is_stackable, split_graphemes

MIN_SIDE = 4
MAX_POINTS = 10_000
_MAX_OPPOSITE_SIDE_RATIO = 2.0
# The height-to-width ratios above which text runs vertically: rotated, or stacked upright.
_VERTICAL_RATIO = 1.8
_STACKED_VERTICAL_RATIO = 1.2


class Box(NamedTuple):
    """An axis-aligned rectangle of pixels; `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_points(cls, points: Points, size: tuple[int, int], pad: int = 0) -> Box:
        """Return the bounds of `points` plus `pad` pixels, clipped to `size` (width, height)."""
        low = np.clip(np.floor(points.min(0)) - pad, 0, size)
        high = np.clip(np.ceil(points.max(0)) + pad, 0, size)
        return cls(int(low[0]), int(low[1]), int(high[0]), int(high[1]))

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)


def get_box_corners(left: float, top: float, right: float, bottom: float) -> Points:
    """Return the box's corners, shape (4, 2), clockwise from the top left."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)


@dataclass(frozen=True, eq=False)
class Region:
    """Part of one image. Build it with `from_box`, `from_polygon` or `from_mask`."""

    quad: Points
    """Four corners, clockwise from the text's top left."""
    bounds: Box
    mask: Mask
    """The pixels inside `bounds` that may change."""

    @classmethod
    def from_box(cls, box: ArrayLike, size: tuple[int, int]) -> Region:
        """Return the region of `box` (x0, y0, x1, y1) in an image of `size` (width, height)."""
        numbers = np.asarray(box, np.float64)
        if numbers.shape != (4,):
            raise InputError(f"box must be four numbers (x0,y0,x1,y1), got {numbers.size}")
        left, top, right, bottom = numbers
        if not (left < right and top < bottom):
            raise InputError(
                f"box {left:g},{top:g},{right:g},{bottom:g} is empty: "
                "it must be x0,y0,x1,y1 with x0 < x1 and y0 < y1, not x,y,width,height"
            )
        return cls.from_polygon(np.clip(get_box_corners(left, top, right, bottom), 0, size), size)

    @classmethod
    def from_polygon(cls, polygon: ArrayLike, size: tuple[int, int]) -> Region:
        """Return the region of the pixels entirely inside `polygon`, in an image of `size`."""
        numbers = np.asarray(polygon, np.float64)
        if numbers.size % 2 or not 6 <= numbers.size <= 2 * MAX_POINTS:
            raise InputError(
                f"polygon must be 3 to {MAX_POINTS} x,y points, got {numbers.size} numbers"
            )
        if not np.isfinite(numbers).all():
            raise InputError(
                "the region has a coordinate that is not a finite number: "
                f"{numbers[~np.isfinite(numbers)][0]}"
            )
        points = numbers.reshape(-1, 2)
        if (points[0] == points[-1]).all():
            points = points[:-1]
        bounds = Box.from_points(points, size)
        if 0 in bounds.size:
            raise InputError(f"the region covers no pixel of the {size[0]}×{size[1]} image")
        return cls._create_validated(_fit_quad(points), bounds, _rasterize_polygon(points, bounds))

    @classmethod
    def from_mask(cls, mask: Mask) -> Region:
        """Return the region of the true pixels of `mask`, which has the image's size."""
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        if width == 0:
            raise InputError("the mask is empty: paint the area to edit in white")
        bounds = Box(left, top, left + width, top + height)
        region_mask = mask[bounds.slices].astype(bool)
        contours, _ = cv2.findContours(
            region_mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        _validate_mask_layout(mask, contours)
        pixel_corners = np.concatenate(contours) + get_box_corners(left, top, left + 1, top + 1)
        quad = _fit_quad(pixel_corners.reshape(-1, 2), hull=True)
        return cls._create_validated(quad, bounds, region_mask)

    @classmethod
    def _create_validated(cls, quad: Points, bounds: Box, region_mask: Mask) -> Region:
        region = cls(quad, bounds, region_mask)
        if min(*region.extent, *bounds.size) < MIN_SIDE or not region_mask.any():
            width, height = np.minimum(region.extent, bounds.size)
            raise InputError(
                f"the region is {width:.3g}×{height:.3g} pixels, too small to contain text: "
                f"coordinates are in pixels, and each side needs at least {MIN_SIDE}"
            )
        return region

    @property
    def extent(self) -> tuple[float, float]:
        """Return the length along the text and the height across it, in pixels."""
        top, right, bottom, left = _compute_side_lengths(self.quad)
        return (top + bottom) / 2, (left + right) / 2

    @property
    def aspect(self) -> float:
        length, height = self.extent
        return length / height

    @property
    def is_vertical(self) -> bool:
        dx, dy = np.abs(self.quad[1] - self.quad[0])
        return bool(dy > dx)

    def orient_for_text(self, text: str) -> Region:
        """Return the region, rotated to read downward if it is tall and `text` has 2+ graphemes."""
        min_ratio = _STACKED_VERTICAL_RATIO if is_stackable(text) else _VERTICAL_RATIO
        if self.aspect < 1 / min_ratio and len(split_graphemes(text)) > 1:
            return self.rotate(1)
        return self

    def rotate(self, quarter_turns: int) -> Region:
        """Return the same pixels, for text rotated clockwise by `quarter_turns` × 90 degrees."""
        return replace(self, quad=np.roll(self.quad, -quarter_turns, axis=0))

    def relative_to_box(self, box: Box) -> Region:
        """Return this region in the coordinates of the crop `box`."""
        bounds = np.subtract(self.bounds, box[:2] * 2).tolist()
        return Region(self.quad - box[:2], Box(*bounds), self.mask)

    def get_subregion(self, quad: Points, cell: Points) -> Region | None:
        """Return the subregion inside the convex polygon `cell`, with the corners `quad`.

        Return None if it is empty. Adjacent cells leave no gap.
        """
        low, high = np.clip([cell.min(0) - 1, cell.max(0) + 2], self.bounds[:2], self.bounds[2:])
        box = Box(*map(int, (*low, *high)))
        if 0 in box.size:
            return None
        cell_mask = np.zeros(box.size[::-1], np.uint8)
        vertices = np.round(16 * (cell - box[:2] - 0.5)).astype(np.int32)
        cv2.fillConvexPoly(cell_mask, vertices, 1, shift=4)
        region_mask = self.crop_mask(box) & (cell_mask > 0)
        return Region(quad, box, region_mask) if region_mask.any() else None

    def crop_mask(self, box: Box) -> Mask:
        """Return the region's mask in the crop `box`, which must overlap `bounds`."""
        width, height = box.size
        mask = np.zeros((height, width), bool)
        top_left = np.maximum(box, self.bounds)[:2]
        bottom_right = np.minimum(box, self.bounds)[2:]
        intersection = np.array([top_left, bottom_right])
        target_box = Box(*(intersection - box[:2]).ravel())
        source_box = Box(*(intersection - self.bounds[:2]).ravel())
        mask[target_box.slices] = self.mask[source_box.slices]
        return mask


def _validate_mask_layout(mask: Mask, contours: Sequence[NDArray[Any]]) -> None:
    """Raise `InputError` if `mask` appears inverted or its components are far apart.

    A mask may mark lines, words or letters separately if they are close together.
    """
    edges = (mask[0], mask[-1], mask[:, 0], mask[:, -1])
    if all(edge.all() for edge in edges) and 0.5 < mask.mean() < 0.999:
        raise InputError(
            "the mask is white around a black area: invert it, so that white is edited"
        )
    hull_areas = [cv2.contourArea(cv2.convexHull(contour)) for contour in contours]
    overall_area = cv2.contourArea(cv2.convexHull(np.concatenate(contours)))
    if sum(hull_areas) < 0.3 * overall_area:
        raise InputError(
            f"the mask marks {len(contours)} areas that lie far apart: make one edit for each"
        )


def _compute_side_lengths(quad: Points) -> list[float]:
    corners = quad.tolist()
    return [math.dist(corners[index], corners[(index + 1) % 4]) for index in range(4)]


def _fit_quad(points: Points, hull: bool = False) -> Points:
    """Return four corners around `points`, clockwise from the top left.

    A perspective quadrilateral is preserved unless `hull` is set. Any other shape gets its
    minimum-area rectangle.
    """
    quad = points
    if hull or not _is_perspective_quad(points):
        quad = cv2.boxPoints(cv2.minAreaRect(points.astype(np.float32))).astype(np.float64)
    if cv2.contourArea(quad.astype(np.float32), oriented=True) < 0:
        quad = quad[::-1]
    # The top edge is the one that points most to the right, whichever corner came first.
    edges = quad[[1, 2, 3, 0]] - quad
    directions = edges - edges[[2, 3, 0, 1]]
    first_index = int(np.abs(np.arctan2(directions[:, 1], directions[:, 0])).argmin())
    return quad[(np.arange(4) + first_index) % 4]


def _is_perspective_quad(points: Points) -> bool:
    if len(points) != 4 or not cv2.isContourConvex(points.astype(np.float32)):
        return False
    sides = _compute_side_lengths(points)
    return all(sides[index] < _MAX_OPPOSITE_SIDE_RATIO * sides[index - 2] for index in range(4))


def _rasterize_polygon(points: Points, bounds: Box) -> Mask:
    """Return the mask over `bounds` of the pixels entirely inside the polygon `points`.

    The even-odd rule is applied along both edges of every pixel row. OpenCV and Pillow also fill
    pixels that the outline only touches, and those must not change.
    """
    epsilon = 1e-4
    width, height = bounds.size
    x0, y0 = points.T
    x1, y1 = np.roll(points, -1, axis=0).T
    rows = np.arange(bounds.top, bounds.bottom)
    y = np.concatenate([rows + epsilon, rows + 1 - epsilon])[:, None]
    crosses = (y0 < y) != (y1 < y)
    x = np.where(crosses, x0 + (y - y0) * (x1 - x0) / np.where(y0 == y1, 1, y1 - y0), np.inf)
    x.sort(axis=1)
    columns = np.arange(bounds.left, bounds.right, dtype=np.float32)
    inside = np.zeros((2 * height, width), bool)
    for index in range(0, int(crosses.sum(1).max()), 2):
        span_start = x[:, [index]] - epsilon
        span_end = x[:, [index + 1]] + epsilon
        inside |= (columns >= span_start) & (columns + 1 <= span_end)
    return inside[:height] & inside[height:]
