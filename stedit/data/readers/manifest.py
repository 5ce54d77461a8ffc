"""stedit's own format: a table with one region or one pair in each row."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from stedit.console import warn_once
from stedit.data.readers.discovery import has_marker, list_matching_files, walk_directories
from stedit.data.readers.files import resolve_image_paths
from stedit.data.readers.records import (
    ILLEGIBLE,
    AnnotatedImage,
    Annotation,
    EditedTarget,
    infer_split_role,
    parse_box_points,
    parse_points,
    parse_text,
)
from stedit.data.readers.repeats import REPEATED
from stedit.data.readers.statistics import BAD_ROW, IngestStatistics
from stedit.data.readers.tables import TABLES, Row, read_table_rows
from stedit.errors import InputError
from stedit.languages import parse_language
from stedit.storage.path import StoragePath

_CORNER_COLUMNS = ("x0", "y0", "x1", "y1")
_NON_REGION_COLUMNS = {"", "image", "text", "language", "split", "edited_image", "edited_text"}
_JSON_TABLE = r'(?i)^\s*\[\s*\{(?=[^{}]*"image"\s*:)(?=[^{}]*"text"\s*:)'
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_manifest(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    files = [path] if path.is_file() else _find_tables(path)
    if len(files) == 1:
        return _read_table(files[0], stats)
    return _merge_tables(files, stats)


def _find_tables(root: StoragePath) -> list[StoragePath]:
    """Return the tables in `root` if it has any, else those in the directories below it."""
    tables: list[StoragePath] = []
    for directory in walk_directories(root):
        candidates = list_matching_files(
            directory, f"{TABLES} or *.json or manifest.ndjson or manifest.txt"
        )
        manifests = [file for file in candidates if file.name.lower().startswith("manifest.")]
        tables += manifests or filter(_is_table, candidates)
        if tables and directory == root:
            break
    if not tables:
        raise InputError(f"{root}: contains no {TABLES} file or JSON table; check --format")
    return tables


def _is_table(file: StoragePath) -> bool:
    """Return whether `file` is a table. JSON must be a list of objects with `image` and `text`."""
    return not file.name.lower().endswith(".json") or has_marker(file, _JSON_TABLE)


def _merge_tables(files: list[StoragePath], stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    """Yield one record for each image or pair, with each region that any of `files` gives it."""
    merged: dict[Hashable, AnnotatedImage] = {}
    for file in files:
        skipped_count = len(stats.skipped)
        records = list(_read_table(file, stats))
        if not records and len(stats.skipped) == skipped_count:
            warn_once(f"Skipping {file}: the table has no data rows")
        for record in records:
            pair_region = record.annotations[0].points if record.edited_target else None
            key = (record.image, record.role, record.edited_target, pair_region)
            if key not in merged:
                merged[key] = record
                continue
            existing = merged[key]
            regions = {annotation.points for annotation in existing.annotations}
            new_annotations = tuple(
                annotation for annotation in record.annotations if annotation.points not in regions
            )
            merged[key] = replace(existing, annotations=existing.annotations + new_annotations)
            if repeated_count := len(record.annotations) - len(new_annotations):
                stats.ignored[REPEATED] += repeated_count
    yield from merged.values()


def _read_table(file: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    """Yield one record for each pair in `file`, then one per single image with all its regions."""
    single_images: dict[Any, tuple[AnnotatedImage, list[Annotation]]] = {}
    columns: set[str] = set()
    for location, row in read_table_rows(file, ("image", "text"), stats):
        columns |= row.keys()
        with stats.catch_row_errors(location):
            record = _parse_record(location, row, file.parent)
            if record.edited_target:
                yield record
                continue
            first_record, annotations = single_images.setdefault(record.image, (record, []))
            if record.role != first_record.role:
                raise ValueError(
                    f"this image has a different split in {first_record.source_location}"
                )
            annotations += record.annotations
    unknown_columns = sorted(columns - _NON_REGION_COLUMNS - {"box", "polygon", *_CORNER_COLUMNS})
    for name in {"language", "split"} - columns:
        if close_matches := get_close_matches(name, unknown_columns, 1, 0.66):
            raise InputError(f"{file}: unknown column {close_matches[0]!r}; did you mean {name!r}?")
    message = "has no polygon, no box and no x0, y0, x1, y1"
    if unknown_columns:
        message += f" (unknown columns: {', '.join(unknown_columns)})"
    # An unknown column may contain the regions, so it rules out treating images as word crops.
    has_only_crops = columns <= _NON_REGION_COLUMNS
    for record, annotations in single_images.values():
        valid_annotations = []
        for annotation in annotations:
            if has_only_crops or annotation.points is not None:
                valid_annotations.append(annotation)
            else:
                stats.record_skipped(annotation.source_location, BAD_ROW, message)
        if valid_annotations:
            yield replace(record, annotations=tuple(valid_annotations))


def _parse_record(location: str, row: Row, directory: StoragePath) -> AnnotatedImage:
    text = parse_text(row["text"])
    edited = None
    if _has_value(row, "edited_image"):
        edited = EditedTarget(
            resolve_image_paths(row["edited_image"], directory), parse_text(row["edited_text"])
        )
    language = parse_language(parse_text(row.get("language")).strip())
    ignore_reason = ILLEGIBLE if text.strip() == "###" else None
    annotation = Annotation(location, _parse_region(row), text, language, ignore_reason)
    image = resolve_image_paths(row["image"], directory)
    role = infer_split_role(row.get("split"))
    return AnnotatedImage(
        row["image"].strip(), location, image, (annotation,), edited_target=edited, role=role
    )


def _parse_region(row: Row) -> tuple[float, ...] | None:
    """Return the points in the polygon, box or corner columns of `row`; None if all are empty."""
    if _has_value(row, "polygon"):
        return parse_points(_split_numbers(row["polygon"]))
    if _has_value(row, "box"):
        box = _split_numbers(row["box"])
    elif _has_value(row, "x0"):
        cells = [row[column] for column in _CORNER_COLUMNS]
        for cell in cells:
            if _AMBIGUOUS_NUMBER.fullmatch(str(cell).strip()):
                raise ValueError(f"the comma in {cell} may be a thousands or decimal separator")
        box = [str(cell).replace(",", ".") for cell in cells]
    else:
        return None
    corners = parse_points(box)
    if len(corners) != 4:
        raise ValueError(f"box must have four numbers (x0,y0,x1,y1), got {len(corners)}")
    return parse_box_points(*corners)


def _split_numbers(cell: Any) -> Any:
    """Split a string `cell` into number tokens. Return any other `cell` unchanged."""
    return re.findall(r"[^\s,;()\[\]]+", cell) if isinstance(cell, str) else cell


def _has_value(row: Row, column: str) -> bool:
    return str(row.get(column)).strip() not in ("None", "", "[]")
