"""Reading of label files and resolution of their image paths, locally or on S3."""

import io
import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from stedit.errors import InputError
from stedit.storage.path import StoragePath

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif")


def get_stem(name: str) -> str:
    """Return `name` without its image suffix. Any other suffix is kept."""
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


@contextmanager
def open_text(file: StoragePath) -> Iterator[TextIO]:
    """Open `file` as UTF-8 with an optional BOM. Raise `InputError` if decoding fails."""
    try:
        with io.TextIOWrapper(file.open(), "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise InputError(
            f"{file}: not UTF-8 text; save it as UTF-8 (in Excel: CSV UTF-8)"
        ) from None


def read_numbered_lines(file: StoragePath) -> Iterator[tuple[str, str]]:
    """Yield the location ("FILE, line N") and stripped text of each non-blank line of `file`."""
    with open_text(file) as lines:
        for line_number, line in enumerate(lines, 1):
            # Concatenated files have a byte order mark in the middle.
            if text := line.lstrip("\ufeff").strip():
                yield f"{file}, line {line_number}", text


def load_json(file: StoragePath, expected_type: type = dict) -> Any:
    """Parse `file`. Raise `InputError` unless it is JSON of `expected_type`, dict or list."""
    with open_text(file) as text:
        try:
            value = json.load(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{file}: not valid JSON ({error})") from None
    if not isinstance(value, expected_type):
        expected = "object" if expected_type is dict else "list"
        raise InputError(f"{file}: expected one JSON {expected}; check --format")
    return value


def resolve_image_paths(name: str, *directories: StoragePath) -> tuple[StoragePath, ...]:
    """Return the candidate paths of the image `name`: itself if absolute, else in `directories`."""
    path = name.strip().replace("\\", "/")
    if not path:
        raise ValueError("the image path is empty")
    if path.startswith(("/", "s3://")):
        return (StoragePath.parse(path),)
    return tuple((directory / path).normalize() for directory in directories)
