"""COCO-Text v2 and TextOCR: tables of images and annotations in one JSON object."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from stedit.data.readers.discovery import find_label_files, has_marker, select_newest_versions
from stedit.data.readers.files import get_stem, load_json
from stedit.data.readers.image_index import ImageIndex
from stedit.data.readers.records import (
    ILLEGIBLE,
    AnnotatedImage,
    Annotation,
    infer_split_role,
    parse_box_points,
    parse_points,
    parse_text,
)
from stedit.data.readers.repeats import read_without_repeats
from stedit.data.readers.statistics import IngestStatistics
from stedit.errors import InputError
from stedit.storage.path import StoragePath

_WHOLE_FLOAT = re.compile(r"(\d+)\.0+")


def _read_coco_format(
    polygon_key: str, path: StoragePath, stats: IngestStatistics
) -> Iterator[AnnotatedImage]:
    """Return the records under `path`. `polygon_key` is the annotation field with the polygon."""
    files = select_newest_versions(find_label_files(path, "*.json", _is_label_file))
    index = ImageIndex(path.parent if path.is_file() else path)

    def read_file(file: StoragePath) -> Iterator[AnnotatedImage]:
        tables = load_json(file)
        if len(files) > 1 and tables.get("imgs") and not tables.get("anns"):
            return  # TextOCR's test file lists images without annotations.
        for name in ("imgs", "anns", "imgToAnns"):
            if not isinstance(tables.get(name), dict):
                raise InputError(f"{file}: has no table {name!r}; check --format")
            tables[name] = {_normalize_id(key): value for key, value in tables[name].items()}
        stems = {}
        for image_id, image in tables["imgs"].items():
            with stats.catch_image_errors(f"{file}, image {image_id}"):
                # TextOCR's file names include a directory that its download lacks.
                stems[image_id] = get_stem(image["file_name"].rpartition("/")[2])
        images = index.find_images(file.parent, stems.values())
        for image_id, stem in stems.items():
            location = f"{file}, image {image_id}"
            image = tables["imgs"][image_id]
            annotations = []
            with stats.catch_image_errors(location):
                for annotation_id in tables["imgToAnns"].get(image_id, ()):
                    entry_location = f"{file}, annotation {annotation_id}"
                    with stats.catch_row_errors(entry_location):
                        entry = tables["anns"][_normalize_id(annotation_id)]
                        annotations.append(_parse_annotation(entry_location, entry, polygon_key))
                size = (int(image["width"]), int(image["height"])) if "width" in image else None
                role = infer_split_role(image.get("set"))
                yield AnnotatedImage(
                    stem, location, images[stem], tuple(annotations), size=size, role=role
                )

    return read_without_repeats(files, read_file, stats)


def _normalize_id(value: Any) -> str:
    """Return an ID as a table key. Some tools write the ID 2 as 2.0 or "2.0"."""
    match = _WHOLE_FLOAT.fullmatch(str(value))
    return match[1] if match else str(value)


def _is_label_file(file: StoragePath) -> bool:
    """Return whether `file` has text labels. Image downloads include COCO and TextVQA JSON too."""
    has_published_name = file.name.lower().startswith(("cocotext.v", "textocr_0"))
    return has_published_name or has_marker(file, r'"(imgs|anns|imgToAnns)"\s*:')


def _parse_annotation(location: str, entry: dict[str, Any], polygon_key: str) -> Annotation:
    text = parse_text(entry.get("utf8_string"))
    is_illegible = entry.get("legibility") == "illegible" or text == "."
    points = parse_points(entry.get(polygon_key) or ())
    if not points:
        left, top, width, height = map(float, entry["bbox"])
        points = parse_box_points(left, top, left + width, top + height)
    return Annotation(location, points, text, None, ILLEGIBLE if is_illegible else None)


read_cocotext = partial(_read_coco_format, "mask")
read_textocr = partial(_read_coco_format, "points")
