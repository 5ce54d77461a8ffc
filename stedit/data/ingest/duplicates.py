"""Near-duplicate image detection that tolerates resizing and recompression.

A 256-bit perceptual hash finds candidate pairs in near-linear time, and a comparison of thumbnails
confirms them.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stedit.imaging.arrays import Pixels

HASH_BYTES = 32
_THUMBNAIL_SIZE = 48
_MAX_HAMMING_DISTANCE = 64
_MAX_GRAY_DIFFERENCE = 20


class Thumbnail(NamedTuple):
    """A 48×48 grayscale copy of an image."""

    pixels: Pixels
    is_low_resolution: bool
    """Whether the image was so small (a word crop, for example) that resampling artifacts show."""


def create_thumbnail(image: Pixels) -> Thumbnail:
    gray = Image.fromarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    resized = gray.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BICUBIC)
    return Thumbnail(np.asarray(resized), min(gray.size) < 2 * _THUMBNAIL_SIZE)


def compute_perceptual_hash(thumbnail: Thumbnail) -> NDArray[np.uint8]:
    """Return 256 packed bits: whether each of 16×16 low DCT coefficients exceeds their median."""
    coefficients = cv2.dct(thumbnail.pixels.astype(np.float32))[1:17, 1:17]
    return np.packbits(coefficients > np.median(coefficients))


def are_near_duplicates(first: Thumbnail, second: Thumbnail) -> bool:
    """Return whether `first` and `second` differ by no more than a tolerance at every pixel.

    The difference is blurred, and the tolerance is based on `_MAX_GRAY_DIFFERENCE`.
    One changed large word on a plain sign is enough to exceed the tolerance.
    """
    sigma = 0.6
    tolerance = _MAX_GRAY_DIFFERENCE
    if first.is_low_resolution or second.is_low_resolution:
        sigma = 1.0
        tolerance = max(tolerance, int(np.ptp(first.pixels)) // 5)
    difference = cv2.GaussianBlur(first.pixels.astype(np.float32) - second.pixels, (0, 0), sigma)
    return bool(np.abs(difference).max() <= tolerance)


def find_similar_hashes(
    queries: NDArray[np.uint8], references: NDArray[np.uint8]
) -> set[tuple[int, int]]:
    """Return (query index, reference index) pairs within `_MAX_HAMMING_DISTANCE` bits.

    `queries` and `references` have shape (count, `HASH_BYTES`). Hashes are split into 16 bands of
    16 bits. For each band, a query is paired with the nearest reference that has the same band
    value.
    """
    pairs: set[tuple[int, int]] = set()
    references, original_indices = np.unique(references, axis=0, return_index=True)
    for query_band, reference_band in zip(
        queries.view(np.uint16).T, references.view(np.uint16).T, strict=True
    ):
        order = np.argsort(reference_band)
        cursor = np.searchsorted(reference_band[order], query_band, "left")
        end = np.searchsorted(reference_band[order], query_band, "right")
        nearest = np.full(len(queries), -1)
        min_distances = np.full(len(queries), _MAX_HAMMING_DISTANCE + 1)
        active = np.flatnonzero(cursor < end)
        while len(active):
            candidates = order[cursor[active]]
            differing_bits = (queries[active] ^ references[candidates]).view(np.uint64)
            distances = np.bitwise_count(differing_bits).sum(1)
            is_closer = distances < min_distances[active]
            nearest[active[is_closer]] = candidates[is_closer]
            min_distances[active[is_closer]] = distances[is_closer]
            cursor[active] += 1
            active = active[cursor[active] < end[active]]
        matched = np.flatnonzero(nearest >= 0)
        reference_indices = original_indices[nearest[matched]]
        pairs.update(zip(matched.tolist(), reference_indices.tolist(), strict=True))
    return pairs
