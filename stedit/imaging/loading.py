"""Conversion between image files, Pillow images and RGB arrays."""

import io
import os
import struct
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stedit.errors import InputError
from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.region import Box

type ImageLike = str | Path | io.BytesIO | Image.Image | Pixels
MAX_PIXELS = 120_000_000
MAX_SIDE = 30_000
# An allowlist: for EPS, Pillow would run Ghostscript on an untrusted file.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF", "BMP", "PPM", "JPEG2000")
_PRESERVED_MODES = ("RGB", "RGBA", "L", "LA", "I;16", "CMYK")
_MAX_GRAY_FRACTION = 0.3
# `open_image` enforces its own limit, `MAX_PIXELS`.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(
    image: ImageLike, name: str | None = None, single_frame: bool = False
) -> Image.Image:
    """Return `image` with its EXIF orientation applied; coordinates refer to this orientation.

    Raise `InputError` if it is invalid or, with `single_frame`, if a file has several frames or
    pages. `name` identifies the file in error messages.
    """
    if isinstance(image, np.ndarray):
        has_valid_shape = image.size and image.ndim > 1 and image.shape[2:] in ((), (3,), (4,))
        if not has_valid_shape or image.dtype not in (np.uint8, bool):
            raise InputError(
                "an image array must be uint8 with shape (height, width[, 3 or 4]), "
                f"not {image.dtype} {image.shape}"
            )
        return Image.fromarray(image)
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    if not isinstance(image, str | os.PathLike) and not hasattr(image, "read"):
        raise InputError(
            f"image must be a path, a Pillow image or an array, not {type(image).__name__}"
        )
    if not name:
        is_buffer = isinstance(image, io.BytesIO)
        name = str(getattr(image, "name", "the image") if is_buffer else image)
    try:
        with Image.open(image, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS or max(opened.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            # A phone's JPEG may hold a depth or gain map as a second frame.
            if single_frame and opened.format != "MPO" and getattr(opened, "is_animated", False):
                raise ValueError(
                    "has several frames or pages: save the one to edit as a separate file"
                )
            return ImageOps.exif_transpose(opened)
    except UnidentifiedImageError:
        raise InputError(f"{name}: not an image in {', '.join(_FORMATS)} format") from None
    except Image.DecompressionBombError:
        raise InputError(
            f"{name}: image exceeds the limit of {MAX_PIXELS // 10**6} megapixels "
            f"or {MAX_SIDE} pixels on a side"
        ) from None
    except TypeError, struct.error:
        raise InputError(f"{name}: its EXIF data is corrupt") from None
    except (OSError, SyntaxError, ValueError, RuntimeError, EOFError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def count_pixels(data: bytes) -> int:
    """Return the pixel count in an image file's header; 0 if unreadable or above `MAX_PIXELS`."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as opened:
            pixel_count = opened.width * opened.height
    except Exception:
        return 0
    return pixel_count if pixel_count <= MAX_PIXELS else 0


def to_rgb(image: Image.Image) -> Pixels:
    """Return `image` as a uint8 array of shape (height, width, 3), without alpha."""
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(
            f"the image has 32-bit pixels (mode {image.mode}): "
            "save it with 8 or 16 bits per channel"
        )
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def open_mask(mask: ImageLike, size: tuple[int, int]) -> Mask:
    """Return a boolean array that is true where `mask` is white. Transparent pixels are black.

    Raise `InputError` unless the mask has `size` (width, height) and is approximately binary.
    """
    image = open_image(mask)
    if image.size != size:
        raise InputError(
            f"the mask is {image.width}×{image.height} pixels, but the image is {size[0]}×{size[1]}"
        )
    if image.mode in ("1", "L"):
        levels = np.asarray(image.convert("L"))
    else:
        levels = np.maximum.reduce(cv2.split(to_rgb(image)))
    name = mask if isinstance(mask, str | Path) else "the mask"
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        levels = np.minimum(levels, alpha)
        if not levels.any() and alpha.min() < alpha.max():
            raise InputError(
                f"{name} has only black and transparent pixels, so the region is ambiguous: "
                "paint the area to edit in white"
            )
    # Thresholds are relative: labeling tools store masks as 0 and 1, or in a dark palette color.
    max_level = int(levels.max())
    if (
        np.mean((levels > max_level // 5) & (levels < max_level - max_level // 5))
        > _MAX_GRAY_FRACTION
    ):
        raise InputError(f"{name} is not a binary mask: use white to edit and black to keep")
    return levels > max_level // 2


def copy_as_editable(image: Image.Image) -> Image.Image:
    """Return a copy of `image` that `put_pixels` can modify.

    The mode is preserved if possible. Palette images, other modes and images with a transparent
    color key become L or RGB, with alpha if they have transparency.
    """
    if image.mode.startswith("I;16"):
        image_16_bit = Image.fromarray(np.asarray(image).astype(np.uint16))
        image_16_bit.info = dict(image.info)
        return image_16_bit
    if image.mode in _PRESERVED_MODES and "transparency" not in image.info:
        return image.copy()
    base_mode = "L" if image.mode in ("1", "L") else "RGB"
    return image.convert(f"{base_mode}A" if image.has_transparency_data else base_mode)


def put_pixels(
    image: Image.Image, box: Box, edited: Pixels, changed: Mask, alpha: Pixels | None = None
) -> None:
    """Overwrite every channel of the `changed` pixels of `box` with RGB `edited`, in place.

    `image` is a result of `copy_as_editable`. The pixels' alpha is preserved if `alpha` is None,
    which is safe only where it is constant.
    """
    original = image.crop(box)
    patch = Image.fromarray(edited)
    if image.mode == "I;16":
        gray = np.asarray(patch.convert("L"), np.uint16) * 257
        image.paste(Image.fromarray(np.where(changed, gray, np.asarray(original))), box)
        return
    if image.mode == "CMYK":
        patch = _convert_to_cmyk(edited, original)
    else:
        patch = patch.convert(image.mode)
    if image.mode.endswith("A"):
        patch.putalpha(original.getchannel("A") if alpha is None else Image.fromarray(alpha))
    image.paste(patch, box, Image.fromarray(changed))


def _convert_to_cmyk(pixels: Pixels, reference: Image.Image) -> Image.Image:
    """Return RGB `pixels` as CMYK, with the gray component replacement ratio of `reference`.

    Pillow's own conversion leaves the K channel at 0.
    """
    total_black = np.asarray(reference)[..., 3].sum()
    total_gray = int((255 - to_rgb(reference).max(2)).sum())
    k_ratio = total_black / max(total_gray, 1)
    black = min(k_ratio, 1) * (255 - pixels.max(2, keepdims=True))
    # The lower bound on the divisor avoids amplifying noise near black.
    cmy = (255 - black - pixels) * (255 / np.maximum(255 - black, 64))
    cmyk = np.dstack([cmy, black]).round().clip(0, 255).astype(np.uint8)
    return Image.frombytes("CMYK", reference.size, cmyk.tobytes())


def encode_png(pixels: Pixels) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def decode_rgb(data: bytes | Pixels) -> Pixels:
    """Decode an image that stedit encoded into an RGB array. Use `open_image` for user files."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise InputError(f"a stored image cannot be decoded ({len(data)} bytes)")
    return pixels
