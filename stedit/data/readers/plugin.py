"""A dataset reader that the user supplies as MODULE:FUNCTION."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import numpy as np
from pydantic import JsonValue

from stedit.config.plugins import compute_plugin_digest, load_plugin
from stedit.data.readers.files import resolve_image_paths
from stedit.data.readers.plugin_records import ImageLike, ImageRecord, TextRegion
from stedit.data.readers.records import (
    ILLEGIBLE,
    AnnotatedImage,
    Annotation,
    EditedTarget,
    ImageSource,
    infer_split_role,
    parse_box_points,
    parse_points,
    parse_text,
)
from stedit.data.readers.statistics import IngestStatistics
from stedit.errors import InputError, describe_error
from stedit.imaging.loading import encode_png, open_image, to_rgb
from stedit.languages import parse_language
from stedit.storage.path import StoragePath

_get_imported_digest = functools.cache(compute_plugin_digest)
"""Return a plug-in's digest as of its first use, when this process imported it."""


@dataclass(frozen=True)
class PluginReader:
    """A reader's spec, source hash and settings. Only `read_records` runs the user's code."""

    spec: str
    digest: str
    extra: Mapping[str, JsonValue]

    @classmethod
    def from_spec(cls, spec: str, extra: Mapping[str, JsonValue]) -> PluginReader:
        """Import `spec`. Raise `InputError` if that fails, or if the imported code is stale."""
        digest = compute_plugin_digest(spec)
        if digest != _get_imported_digest(spec):
            raise InputError(
                f"reader plug-in {spec} has changed since this process imported it: restart Python"
            )
        return cls(spec, digest, extra)

    def read_records(self, path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
        """Yield the plug-in's records for `path`, and count the malformed ones in `stats`."""
        directory = path.parent if path.is_file() else path
        for number, record in enumerate(self._call_plugin(path), 1):
            if not isinstance(record, ImageRecord):
                raise InputError(
                    f"reader plug-in {self.spec} must yield stedit.ImageRecord objects, but "
                    f"record {number} is a {type(record).__name__}"
                )
            name = _get_record_name(record, number, directory)
            location = f"{self.spec}, record {number} ({name})"
            with stats.catch_image_errors(location):
                yield _convert_record(record, name, location, directory, stats)

    def _call_plugin(self, path: StoragePath) -> Iterator[Any]:
        function = load_plugin(self.spec)
        try:
            yield from function(str(path), self.extra)
        except Exception as error:
            raise InputError(
                f"reader plug-in {self.spec} failed on {path}: {describe_error(error)}"
            ) from error


def _get_record_name(record: ImageRecord, number: int, directory: StoragePath) -> str:
    if record.name is not None:
        return str(record.name)
    if isinstance(record.image, str | PathLike):
        return str(fspath(record.image)).removeprefix(f"{directory}/")
    return f"{number:06d}"


def _convert_record(
    record: ImageRecord, name: str, location: str, directory: StoragePath, stats: IngestStatistics
) -> AnnotatedImage:
    """Return `record` in built-in types, so that workers can unpickle it without the plug-in."""
    if isinstance(record.regions, TextRegion):
        raise TypeError("regions must be a list of TextRegion objects")
    regions = list(record.regions)
    edited_target = None
    if record.edited_image is not None or record.edited_text is not None:
        if record.edited_image is None or record.edited_text is None or len(regions) != 1:
            raise ValueError("a pair needs edited_image, edited_text and exactly one region")
        edited_image = _convert_image(record.edited_image, directory)
        edited_target = EditedTarget(edited_image, parse_text(record.edited_text))
    image = _convert_image(record.image, directory)
    role = infer_split_role(record.split)
    annotations = []
    for number, region in enumerate(regions, 1):
        region_location = f"{location}, region {number}"
        with stats.catch_row_errors(region_location):
            annotations.append(_convert_region(region, region_location))
    return AnnotatedImage(
        name, location, image, tuple(annotations), edited_target=edited_target, role=role
    )


def _convert_region(region: TextRegion, location: str) -> Annotation:
    if not isinstance(region, TextRegion):
        raise TypeError(f"expected a TextRegion, got a {type(region).__name__}")
    points = None
    if region.polygon is not None:
        points = parse_points(np.ravel(region.polygon))
    elif region.box is not None:
        corners = np.ravel(region.box)
        if len(corners) != 4:
            raise ValueError(f"box must have four numbers (x0,y0,x1,y1), got {len(corners)}")
        points = parse_box_points(*parse_points(corners))
    text = parse_text(region.text)
    ignore_reason = ILLEGIBLE if text.strip() == "###" else None
    return Annotation(location, points, text, parse_language(region.language), ignore_reason)


def _convert_image(image: ImageLike, directory: StoragePath) -> ImageSource:
    if isinstance(image, str | PathLike):
        return resolve_image_paths(str(fspath(image)), directory)
    if isinstance(image, bytes):
        return bytes(image)
    try:
        return encode_png(to_rgb(open_image(image)))
    except OSError as error:  # Pillow decodes a file only now.
        raise ValueError(f"cannot decode the image: {error}") from None
