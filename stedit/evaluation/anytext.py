"""The preprocessing of AnyText-benchmark, which Table 2 of the paper uses."""

from dataclasses import replace

import cv2
import numpy as np

from stedit.data.sample import Sample
from stedit.errors import InputError
from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.region import MIN_SIDE, Region, get_box_corners
from stedit.imaging.window import Window, get_image_size, resize_image
from stedit.ocr.recognizers import CROP_HEIGHT

RECOGNIZER = "damo/cv_convnextTiny_ocr-recognition-general_damo"
_IMAGE_SIZE = (512, 512)
_MAX_LINES = 20
_MAX_CHARACTERS = 20
_VERTICAL_RATIO = 1.2
_MAX_CROP_WIDTH = 320


def limit_labels(sample: Sample) -> Sample:
    """Return `sample` at 512×512 with its first 20 lines, each truncated to 20 characters."""
    scale = np.divide(_IMAGE_SIZE, get_image_size(sample.source))
    labels = []
    for label in sample.labels[:_MAX_LINES]:
        text = label.source_text[:_MAX_CHARACTERS].strip()
        polygon = _ensure_min_size(label.polygon * scale)
        labels.append(replace(label, polygon=polygon, source_text=text, target_text=text))
    return Sample(sample.id, resize_image(sample.source, _IMAGE_SIZE), tuple(labels))


def crop_benchmark_line(image: Pixels, region: Region) -> Pixels:
    """Return the region's minimum-area rectangle, 48 pixels high and at most 320 wide.

    A tall rectangle is rotated counterclockwise.
    """
    corners = cv2.boxPoints(cv2.minAreaRect(region.quad.astype(np.float32)))
    rectangle = Region.from_polygon(corners, get_image_size(image))
    if 1 / rectangle.aspect > _VERTICAL_RATIO:
        rectangle = replace(rectangle, quad=np.roll(rectangle.quad, -1, axis=0))
    width = min(int(np.ceil(CROP_HEIGHT * rectangle.aspect)), _MAX_CROP_WIDTH)
    return Window.from_region(rectangle, (width, CROP_HEIGHT)).render_view(image)


def _ensure_min_size(polygon: Points) -> Points:
    """Return `polygon`, or a box with sides of at least `MIN_SIDE` if it is not a valid region.

    A line that resizing made too thin to edit still counts in the benchmark.
    """
    try:
        Region.from_polygon(polygon, _IMAGE_SIZE)
    except InputError:
        low = np.clip(polygon.min(0), 0, _IMAGE_SIZE[0] - MIN_SIDE).astype(int)
        high = np.clip(np.ceil(polygon.max(0)), low + MIN_SIDE, _IMAGE_SIZE[0])
        return get_box_corners(*low, *high)
    return polygon
