"""The public records that a dataset reader plug-in yields."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike

from numpy.typing import ArrayLike
from PIL import Image

from stedit.imaging.arrays import Pixels

type ImageLike = str | PathLike[str] | bytes | Image.Image | Pixels
"""A path or s3:// URI, an image file's bytes, a Pillow image, or a uint8 RGB array.

A relative path starts from the source directory, or from the directory of the source file.
"""


@dataclass(frozen=True, eq=False)
class TextRegion:
    """One line of text. Without `polygon` and `box`, it is the whole image or a pair's change."""

    text: str
    """The transcription, or `###` to ignore the region."""
    _: KW_ONLY
    polygon: ArrayLike | None = None
    """The outline in pixels, as (x, y) points or as x, y, x, y, …."""
    box: ArrayLike | None = None
    """x0, y0, x1, y1 in pixels."""
    language: str | None = None


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """An image with all of its text regions, or a pair with its one region."""

    image: ImageLike
    regions: Sequence[TextRegion]
    _: KW_ONLY
    name: str | None = None
    """The sample's ID. Defaults to the image's path, or else to the record's number."""
    split: str | None = None
    """`train`, or `test` to hold the image out. None leaves the choice to `prepare`."""
    edited_image: ImageLike | None = None
    edited_text: str | None = None
