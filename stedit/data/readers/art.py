"""ICDAR 2019 ArT: a JSON object from each image's stem to its regions."""

from collections.abc import Iterator
from functools import partial

from stedit.data.readers.discovery import find_label_files, has_marker
from stedit.data.readers.files import get_stem, load_json
from stedit.data.readers.image_index import ImageIndex
from stedit.data.readers.records import (
    ILLEGIBLE,
    AnnotatedImage,
    Annotation,
    is_truthy_flag,
    parse_points,
    parse_text,
)
from stedit.data.readers.repeats import read_without_repeats
from stedit.data.readers.statistics import IngestStatistics
from stedit.storage.path import StoragePath

_PUBLISHED_NAME = "train_labels.json"


def read_art(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    files = find_label_files(path, "*.json", _is_label_file)
    files.sort(key=lambda file: file.name.lower() != _PUBLISHED_NAME)
    index = ImageIndex(path.parent if path.is_file() else path)
    return read_without_repeats(files, partial(_read_file, index=index, stats=stats), stats)


def _is_label_file(file: StoragePath) -> bool:
    """Return whether `file` has ArT's labels for full images.

    Task 2's file has the same structure, but labels word crops of the same images.
    """
    name = file.name.lower()
    return name == _PUBLISHED_NAME or ("task2" not in name and has_marker(file, '"transcription"'))


def _read_file(
    file: StoragePath, index: ImageIndex, stats: IngestStatistics
) -> Iterator[AnnotatedImage]:
    labels = load_json(file)
    images = index.find_images(file.parent, map(get_stem, labels), file.name)
    for name, entries in labels.items():
        location = f"{file}, {name}"
        annotations = []
        with stats.catch_image_errors(location):
            for entry in entries:
                with stats.catch_row_errors(location):
                    points = parse_points(entry["points"])
                    text = parse_text(entry["transcription"])
                    is_illegible = is_truthy_flag(entry.get("illegibility")) or text == "###"
                    ignore_reason = ILLEGIBLE if is_illegible else None
                    annotations.append(
                        Annotation(location, points, text, entry.get("language"), ignore_reason)
                    )
            yield AnnotatedImage(name, location, images[get_stem(name)], tuple(annotations))
