"""Image encoding that preserves the color profile and XMP, lossless where the format allows."""

import io
import struct
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from stedit.errors import InputError

# Only formats that can hold XMP.
_FORMAT_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 1},
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True, "method": 1, "quality": 20},
    "TIFF": {},
    "AVIF": {"quality": 90},
}
LOSSY_FORMATS = ("JPEG", "AVIF")
PRESERVED_INFO_KEYS = ("icc_profile", "dpi", "gamma", "chromaticity", "srgb")
_TIFF_XMP_TAG = 700


def get_image_format(file: str | PurePath) -> str:
    """Return the Pillow format for the suffix of `file`; raise `InputError` if unsupported."""
    file_format = Image.registered_extensions().get(PurePath(file).suffix.lower(), "")
    if file_format not in _FORMAT_OPTIONS:
        raise InputError(
            f"{file}: unsupported file extension; use .png, .jpg, .webp, .tif or .avif"
        )
    return file_format


def _build_save_options(image: Image.Image, file_format: str) -> dict[str, Any]:
    """Return the options for `Image.save`. Pillow drops most of `image.info` by default."""
    info = image.info
    metadata = {key: info[key] for key in ("icc_profile", "dpi") if info.get(key)}
    options = _FORMAT_OPTIONS[file_format] | metadata
    xmp = info.get("xmp", b"")
    if file_format == "PNG":
        return options | {"pnginfo": _build_png_chunks(info, xmp)}
    if file_format == "TIFF":
        return options | {"tiffinfo": {_TIFF_XMP_TAG: xmp} if xmp else {}}
    return options | {"xmp": xmp}


def _build_png_chunks(info: dict[Any, Any], xmp: bytes) -> PngInfo:
    chunks = PngInfo()
    if xmp:
        chunks.add_itxt("XML:com.adobe.xmp", xmp.decode())
    if "srgb" in info:
        chunks.add(b"sRGB", bytes([info["srgb"]]))
    fixed_point_chunks = {
        b"gAMA": [info["gamma"]] if "gamma" in info else (),
        b"cHRM": info.get("chromaticity"),
    }
    for name, values in fixed_point_chunks.items():
        if values:
            chunks.add(name, b"".join(struct.pack(">I", round(1e5 * value)) for value in values))
    return chunks


def encode_image(image: Image.Image, file: str | PurePath, **options: Any) -> bytes:
    """Return `image` encoded in the format that the suffix of `file` selects.

    `options` override the default options for `Image.save`.
    """
    file_format = get_image_format(file)
    if image.mode == "CMYK" and file_format not in ("JPEG", "TIFF"):
        image = _convert_to_srgb(image)
    if image.mode == "I;16" and file_format not in ("PNG", "TIFF"):
        raise InputError(f"{file}: this format does not support a 16-bit image; use PNG or TIFF")
    buffer = io.BytesIO()
    try:
        save_options = _build_save_options(image, file_format) | options
        Image.Image.save(image, buffer, file_format, **save_options)
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {error}; save it as PNG") from None
    return buffer.getvalue()


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    converted = image.convert("RGB")
    if profile := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # Ignore a corrupt profile, as image viewers do.
            cmyk_profile = io.BytesIO(profile)
            srgb_profile = ImageCms.createProfile("sRGB")
            transformed = ImageCms.profileToProfile(
                image, cmyk_profile, srgb_profile, outputMode="RGB"
            )
            if transformed is not None:
                converted = transformed
    converted.info = image.info | {"icc_profile": None}
    return converted
