"""Type aliases for the NumPy arrays that stedit uses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# OpenCV's stubs erase dtypes, so these names document them and do not enforce them.
type Pixels = NDArray[Any]
"""Height × width [× channels] on a 0-255 scale, RGB; uint8 unless a function says otherwise."""
type Mask = NDArray[Any]
"""Height × width, bool."""
type Points = NDArray[Any]
"""N × 2 as (x, y). Pixel (i, j) covers the square from (i, j) to (i + 1, j + 1)."""
type Matrix = NDArray[Any]
"""A 3 × 3 homography on `Points`."""


def compute_rgb_norm(pixels: Pixels) -> Pixels:
    """Return the Euclidean norm over the last axis, several times faster than `np.linalg.norm`."""
    return np.sqrt(np.square(pixels) @ np.ones(pixels.shape[-1], np.float32))
