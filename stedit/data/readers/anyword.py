"""AnyWord-3M and AnyText-benchmark: one large JSON object, read as a stream."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

import ijson

from stedit.data.readers.discovery import (
    has_marker,
    list_matching_files,
    select_newest_versions,
    walk_directories,
)
from stedit.data.readers.files import resolve_image_paths
from stedit.data.readers.records import (
    WATERMARK,
    AnnotatedImage,
    Annotation,
    is_truthy_flag,
    parse_points,
    parse_text,
)
from stedit.data.readers.repeats import read_without_repeats
from stedit.data.readers.statistics import IngestStatistics
from stedit.errors import InputError
from stedit.storage.path import StoragePath

_GRID_SIZE = 512
_PROBED_RECORDS = 1000
_IMAGE_DIRECTORIES = ("imgs", "images")
_PUBLISHED_NAME = re.compile(r"(data|test1k)(_v\d.*)?\.json", re.IGNORECASE)


def read_anyword(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    files = [path] if path.is_file() else _find_label_files(path)
    read_file = partial(_read_file, stats=stats)
    for _, subset_files in groupby(files, lambda file: file.parent):
        yield from read_without_repeats(list(subset_files), read_file, stats)


def _find_label_files(root: StoragePath) -> list[StoragePath]:
    """Return the newest label files of every subset, without listing the image directories."""
    files: list[StoragePath] = []
    for directory in walk_directories(root, _IMAGE_DIRECTORIES):
        candidates = list_matching_files(directory, "*.json")
        files += select_newest_versions(filter(_is_label_file, candidates))
        has_labels = any(f"{directory}/".startswith(f"{file.parent}/") for file in files)
        if not has_labels and (directory / "imgs").exists():
            raise InputError(
                f"{directory}: has imgs/ but no *.json file with a data_list; download this "
                "subset's labels, or pass the other subsets as separate paths"
            )
    if not files:
        raise InputError(f"{root}: contains no *.json file with a data_list; check --format")
    # AnyText-benchmark is often extracted inside AnyWord-3M, and must not become training data.
    if any(file.name.lower().startswith("data") for file in files):
        return [file for file in files if not file.name.lower().startswith("test1k")]
    return files


def _is_label_file(file: StoragePath) -> bool:
    return bool(_PUBLISHED_NAME.fullmatch(file.name)) or has_marker(file, '"data_list"')


def _read_file(file: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    records = _parse_records(file, stats)
    first_records = list(islice(records, _PROBED_RECORDS))
    # AnyText's coordinates refer to the image resized to 512×512. Other tools write this format
    # with pixel coordinates, which are detected by values well above 512.
    max_coordinates = [
        max(annotation.points)
        for record in first_records
        for annotation in record.annotations
        if annotation.points
    ]
    off_grid_count = sum(coordinate > 1.1 * _GRID_SIZE for coordinate in max_coordinates)
    uses_pixel_coordinates = off_grid_count > 0.02 * len(max_coordinates)
    for record in chain(first_records, records):
        yield replace(record, grid_size=None) if uses_pixel_coordinates else record


def _parse_records(file: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    # `data_root` is a path on the authors' machine.
    directories = (file.parent / "imgs", file.parent / "images", file.parent)
    for item_number, item in _stream_items(file):
        location = f"{file}, item {item_number}"
        annotations = []
        with stats.catch_image_errors(location):
            watermark = WATERMARK if float(item.get("wm_score") or 0) > 0.5 else None
            for entry in item.get("annotations") or ():
                with stats.catch_row_errors(location):
                    points = parse_points(entry["polygon"] or ())
                    text = parse_text(entry["text"])
                    is_valid = is_truthy_flag(entry.get("valid", True))
                    ignore_reason = watermark if is_valid else "marked invalid"
                    annotations.append(
                        Annotation(location, points, text, entry.get("language"), ignore_reason)
                    )
            name = item["img_name"]
            image = resolve_image_paths(name, *directories)
            yield AnnotatedImage(name, location, image, tuple(annotations), grid_size=_GRID_SIZE)


def _stream_items(file: StoragePath) -> Iterator[tuple[int, Any]]:
    """Yield each item of the `data_list` in `file` with its 1-based number."""
    with file.open() as stream:
        if stream.peek().startswith(codecs.BOM_UTF8):
            stream.read(len(codecs.BOM_UTF8))
        item_number = 0
        try:
            for item in ijson.items(stream, "data_list.item", use_float=True):
                item_number += 1
                yield item_number, item
        except (ijson.JSONError, UnicodeDecodeError) as error:
            detail = str(error).splitlines()[0][:80]
            raise InputError(
                f"{file}: not valid JSON in UTF-8 after item {item_number} ({detail})"
            ) from None
