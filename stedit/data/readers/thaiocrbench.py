"""ThaiOCRBench: questions and answers, of which one task names a box and its text."""

import re
from collections.abc import Hashable, Iterator
from functools import partial

from stedit.data.readers.discovery import find_label_files, has_marker
from stedit.data.readers.files import resolve_image_paths
from stedit.data.readers.records import (
    AnnotatedImage,
    Annotation,
    ImageSource,
    parse_box_points,
    parse_text,
)
from stedit.data.readers.repeats import read_without_repeats
from stedit.data.readers.statistics import IngestStatistics
from stedit.data.readers.tables import TABLES, read_table_rows
from stedit.storage.path import StoragePath

_TASK = "fine-grained text recognition"
_BOX = re.compile(r"(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)")


def read_thaiocrbench(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    files = find_label_files(path, TABLES, _is_label_file)
    files.sort(key=lambda file: not _is_parquet(file))  # The published form precedes an export.
    return read_without_repeats(files, partial(_read_file, stats=stats), stats, _get_question_key)


def _is_parquet(file: StoragePath) -> bool:
    return file.name.lower().endswith(".parquet")


def _is_label_file(file: StoragePath) -> bool:
    return _is_parquet(file) or has_marker(file, "(?i)question|image")


def _get_question_key(record: AnnotatedImage) -> Hashable:
    return record.name.strip(), record.annotations[0].points


def _read_file(file: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    for location, row in read_table_rows(file, ("image", "task", "question", "answer"), stats):
        with stats.catch_row_errors(location):
            if row["task"].strip().lower() != _TASK:
                stats.ignored["a task without boxes"] += 1
                continue
            boxes = set(_BOX.findall(row["question"]))
            if len(boxes) != 1:
                raise ValueError(f"expected one box in the question, got {len(boxes)}")
            answer = row["answer"][0] if isinstance(row["answer"], list) else row["answer"]
            points = parse_box_points(*map(float, boxes.pop()))
            annotation = Annotation(location, points, parse_text(answer), "th")
            # Hugging Face stores an image as its bytes and a name.
            cell = row["image"] if isinstance(row["image"], dict) else {"path": row["image"]}
            image: ImageSource = cell.get("bytes", b"")
            if not image:
                image = resolve_image_paths(cell["path"], file.parent, file.parent / "images")
            yield AnnotatedImage(str(row["id"]), location, image, (annotation,), grid_size=1000)
