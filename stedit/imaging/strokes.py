"""Width and slant of the strokes in a binary text mask."""

import cv2
import numpy as np

from stedit.imaging.arrays import Mask


def measure_stroke_width(text_mask: Mask) -> float:
    """Return twice the area over the perimeter, in pixels. `text_mask` must not be empty."""
    contours, _ = cv2.findContours(text_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    # Contours run through the edge pixels' centers, which makes thin strokes a little too short.
    perimeter = sum(cv2.arcLength(contour, True) + 4 for contour in contours)
    return 2 * int(text_mask.sum()) / perimeter


def measure_slant(text_mask: Mask) -> float:
    """Return the shear, in degrees, under which stroke edges align best with pixel columns."""
    rows, columns = np.nonzero(text_mask[:, 1:] != text_mask[:, :-1])
    center = len(text_mask) / 2
    angles = np.arange(-30, 31, 2)
    sheared = columns + (rows - center) * np.tan(np.radians(angles))[:, None] + center
    # Subpixel bins and smoothing, or the pixel grid would favor an angle of 0.
    bins = (4 * sheared).round().astype(int)
    kernel = np.hanning(11)
    sharpness = [np.square(np.convolve(np.bincount(x, minlength=8), kernel)).sum() for x in bins]
    return float(angles[np.argmax(sharpness)])
