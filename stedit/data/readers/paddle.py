"""PaddleOCR's detection labels: in each line an image's path, a tab and a JSON list."""

import json
from collections.abc import Hashable, Iterator
from functools import partial

from stedit.console import warn_once
from stedit.data.readers.discovery import (
    filter_label_files,
    find_label_files,
    has_marker,
    is_documentation,
)
from stedit.data.readers.files import read_numbered_lines, resolve_image_paths
from stedit.data.readers.records import (
    ILLEGIBLE,
    AnnotatedImage,
    Annotation,
    is_truthy_flag,
    parse_points,
    parse_text,
)
from stedit.data.readers.repeats import get_image_key, read_without_repeats
from stedit.data.readers.statistics import IngestStatistics
from stedit.storage.path import StoragePath

_PPOCRLABEL_NAME = "label.txt"


def read_paddle(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    candidates = find_label_files(path, "*.txt")
    if len(candidates) > 1:  # A source that is one empty file raises `InputError` later.
        for file in filter(_is_empty_label_file, candidates):
            warn_once(f"Skipping {file}: the label file is empty")
    files = filter_label_files(candidates, _is_label_file)
    files.sort(key=lambda file: file.name.lower() != _PPOCRLABEL_NAME)
    directory_count = len({file.parent for file in files})
    get_key = get_image_key if directory_count == 1 else _find_image_file
    return read_without_repeats(files, partial(_read_file, stats=stats), stats, get_key)


def _is_empty_label_file(file: StoragePath) -> bool:
    return not is_documentation(file) and not has_marker(file, r"\S")


def _is_label_file(file: StoragePath) -> bool:
    """Return whether `file` has detection labels.

    PPOCRLabel saves Label.txt beside other text files, such as fileState.txt and rec_gt.txt.
    """
    if file.name.lower() == _PPOCRLABEL_NAME:
        return True
    return not is_documentation(file) and has_marker(file, r'"transcription"|\t\s*\[\s*[]{]')


def _find_image_file(record: AnnotatedImage) -> Hashable:
    """Return the existing image path of `record`, as a deduplication key.

    Label files in different directories can refer to one image by different relative paths.
    """
    assert not isinstance(record.image, bytes)
    return next((file for file in record.image if file.is_file()), record.image[0])


def _read_file(file: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    for location, line in read_numbered_lines(file):
        name, tab, entries = line.partition("\t")
        annotations = []
        with stats.catch_image_errors(location):
            if not tab:
                raise ValueError(
                    f"expected an image's path, a tab and a JSON list, got {line[:80]!r}"
                )
            for entry in json.loads(entries):
                with stats.catch_row_errors(location):
                    points = parse_points(entry["points"])
                    text = parse_text(entry["transcription"])
                    is_illegible = text in ("###", "*") or is_truthy_flag(entry.get("difficult"))
                    ignore_reason = ILLEGIBLE if is_illegible else None
                    annotations.append(Annotation(location, points, text, None, ignore_reason))
            image = resolve_image_paths(name, file.parent, file.parent.parent)
            yield AnnotatedImage(name, location, image, tuple(annotations))
