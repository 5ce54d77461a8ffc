"""Loading of a record's image from embedded bytes or from candidate paths."""

import io
import posixpath
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image

from stedit.data.readers.records import ImageSource
from stedit.data.readers.statistics import CORRUPT_IMAGE, MISSING_IMAGE, WRONG_SIZE
from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.loading import open_image, to_rgb
from stedit.imaging.window import get_image_size
from stedit.storage.path import StoragePath


class UnusableImageError(Exception):
    """An image is missing, corrupt or of the wrong size. `reason` is the category to count."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True, eq=False)
class LoadedImage:
    pixels: Pixels
    """RGB, oriented as the labels assume, and downscaled to at most `max_side` pixels a side."""
    full_size: tuple[int, int]
    encoded_bytes: bytes | None
    """JPEG or PNG bytes that decode to exactly `pixels`, if available. They avoid a larger PNG."""


def load_dataset_image(
    image_source: ImageSource, max_side: int, expected_size: tuple[int, int] | None = None
) -> LoadedImage:
    """Decode `image_source`, and downscale it so that no side exceeds `max_side` pixels.

    `expected_size` is the (width, height) that the labels assume. Raise `UnusableImageError` if the
    image is missing or corrupt, or has that size neither with nor without its EXIF orientation.
    """
    if isinstance(image_source, bytes):
        name = "the embedded image"
        data = image_source
    else:
        name, data = _read_image_file(image_source)
    try:
        pixels = to_rgb(open_image(io.BytesIO(data), name))
    except InputError as error:
        raise UnusableImageError(CORRUPT_IMAGE, str(error)) from None
    with Image.open(io.BytesIO(data)) as stored:
        is_jpeg = stored.format in ("JPEG", "MPO")
        is_upright_rgb = (
            stored.mode == "RGB" and stored.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )
        can_reuse_file = is_upright_rgb and stored.format in ("JPEG", "PNG")
        if expected_size and expected_size != get_image_size(pixels):
            if expected_size != stored.size:
                message = (
                    f"the labels are for {expected_size[0]}×{expected_size[1]} pixels, but "
                    f"{name} has {stored.width}×{stored.height}"
                )
                raise UnusableImageError(WRONG_SIZE, message)
            pixels = to_rgb(stored)  # The labels ignore the EXIF orientation.
    full_size = get_image_size(pixels)
    if max(full_size) <= max_side:
        return LoadedImage(pixels, full_size, data if can_reuse_file else None)
    resized_size = [max(1, round(side * max_side / max(full_size))) for side in full_size]
    pixels = cv2.resize(pixels, resized_size, interpolation=cv2.INTER_AREA)
    if not is_jpeg:
        return LoadedImage(pixels, full_size, None)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0)
    return LoadedImage(np.asarray(Image.open(buffer)), full_size, buffer.getvalue())


def _read_image_file(candidates: tuple[StoragePath, ...]) -> tuple[str, bytes]:
    """Return the path and bytes of the first of `candidates` that exists, in any suffix case."""
    # Cameras and Windows treat .jpg and .JPG as the same suffix.
    for convert_case in (str, str.upper, str.lower):
        for candidate in candidates:
            stem, suffix = posixpath.splitext(candidate.name)
            file = candidate.parent / (stem + convert_case(suffix))
            # Any other error, such as a lost connection, must stop the job and not skip the image.
            try:
                if not file.is_local or file.is_file():
                    return str(file), file.read_bytes()
            except FileNotFoundError, NotADirectoryError:
                continue
            except PermissionError:
                if not file.is_local:
                    raise
                raise UnusableImageError(CORRUPT_IMAGE, f"{file}: permission denied") from None
    raise UnusableImageError(MISSING_IMAGE, f"image not found: {candidates[0]}")
