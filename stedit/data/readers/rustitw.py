"""RusTitW: info.csv, whose cells contain JSON boxes in fractions of the image."""

import json
import re
from collections.abc import Iterator

from stedit.data.readers.discovery import find_label_files
from stedit.data.readers.files import resolve_image_paths
from stedit.data.readers.records import AnnotatedImage, Annotation, parse_box_points, parse_text
from stedit.data.readers.statistics import IngestStatistics
from stedit.data.readers.tables import read_table_rows
from stedit.storage.path import StoragePath

_EXCLUDED_DIRECTORIES = ("images", "synth")
_LINE_BREAK = re.compile(r"\\/?n|(?i:<br)\s*/?>?")


def read_rustitw(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    """Read the real part. The synthetic part is read only if `path` is a `synth` directory."""
    for file in find_label_files(path, "info.csv", excluded_names=_EXCLUDED_DIRECTORIES):
        for location, row in read_table_rows(file, ("image_name", "box_and_label"), stats):
            annotations = []
            with stats.catch_image_errors(location):
                for group in json.loads(row["box_and_label"].strip() or "[]"):
                    for box in [group] if isinstance(group, dict) else group:
                        with stats.catch_row_errors(location):
                            left, top = float(box["left"]), float(box["top"])
                            right, bottom = left + float(box["width"]), top + float(box["height"])
                            points = parse_box_points(left, top, right, bottom)
                            text = _LINE_BREAK.sub("\n", parse_text(box.get("label")))
                            annotations.append(Annotation(location, points, text, "ru"))
                image = resolve_image_paths(row["image_name"], file.parent / "images", file.parent)
                yield AnnotatedImage(
                    row["image_name"], location, image, tuple(annotations), grid_size=1
                )
