"""ICDAR 2013, ICDAR 2015 and MLT-2019: one text file for each image, one region in each line."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from stedit.data.readers.discovery import find_label_files, is_documentation
from stedit.data.readers.files import read_numbered_lines
from stedit.data.readers.image_index import ImageIndex, get_label_stem
from stedit.data.readers.records import (
    ILLEGIBLE,
    AnnotatedImage,
    Annotation,
    parse_box_points,
    parse_points,
)
from stedit.data.readers.repeats import read_without_repeats
from stedit.data.readers.statistics import IngestStatistics
from stedit.storage.path import StoragePath

_NUMBER = r"\s*([-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\s*"
_QUAD_LINE = re.compile(rf"{_NUMBER}," * 8 + "(.*)", re.DOTALL)
_BOX_LINE = re.compile(rf"{_NUMBER}[,\s]" * 4 + r'\s*"(.*)"', re.DOTALL)
_MLT_SCRIPT = re.compile(r"(Arabic|Bangla|Chinese|Hindi|Japanese|Korean|Latin|Mixed|None|Symbols),")
_MLT_BLOCK_LANGUAGES = ("ar", "en", "fr", "zh", "de", "ko", "ja", "it", "bn", "hi")
_PROBED_FILES = 20

type _LineParser = Callable[[str, str, str], Annotation]
"""A function of a line's location, its text and the image's stem."""


def _parse_icdar13_line(location: str, line: str, stem: str) -> Annotation:
    if not (match := _BOX_LINE.fullmatch(line)):
        raise ValueError('expected left, top, right, bottom and "text"')
    *box, text = match.groups()
    points = parse_box_points(*map(float, box))
    return _create_annotation(location, points, text.replace('\\"', '"'), None)


def _parse_icdar15_line(location: str, line: str, stem: str) -> Annotation:
    points, text = _split_quad_line(line)
    if _MLT_SCRIPT.match(text):
        raise ValueError(f"has a script name before its text ({text[:40]!r}); pass --format mlt")
    return _create_annotation(location, points, text, None)


def _parse_mlt_line(location: str, line: str, stem: str) -> Annotation:
    points, remainder = _split_quad_line(line)
    script, comma, text = remainder.partition(",")
    if not comma:
        raise ValueError(f"expected eight numbers, a script and the text, got {line[:80]!r}")
    language = script.strip()
    if language not in ("Chinese", "Japanese", "Korean"):
        # The images are numbered in blocks of 1,000 per language.
        image_number = re.search(r"\d+$", stem)
        block = (int(image_number[0]) - 1) // 1000 if image_number else -1
        language = _MLT_BLOCK_LANGUAGES[block] if 0 <= block < len(_MLT_BLOCK_LANGUAGES) else ""
    return _create_annotation(location, points, text, language)


def _split_quad_line(line: str) -> tuple[tuple[float, ...], str]:
    """Return the eight leading coordinates of `line` and the text after them."""
    if not (match := _QUAD_LINE.fullmatch(line)):
        raise ValueError(
            f"expected eight numbers and then the text, with commas between them, got {line[:80]!r}"
        )
    return parse_points(match.groups()[:8]), match[9]


def _create_annotation(
    location: str, points: tuple[float, ...], text: str, language: str | None
) -> Annotation:
    ignore_reason = ILLEGIBLE if text.strip() == "###" else None
    return Annotation(location, points, text, language, ignore_reason)


def _read_icdar_format(
    parse_line: _LineParser, path: StoragePath, stats: IngestStatistics
) -> Iterator[AnnotatedImage]:
    index = ImageIndex(path.parent if path.is_file() else path)
    images: dict[StoragePath, tuple[StoragePath, ...]] = {}
    for files in _find_label_groups(path, parse_line):
        images_by_stem = index.find_images(files[0].parent, map(get_label_stem, files))
        images |= {file: images_by_stem[get_label_stem(file)] for file in files}

    def read_file(file: StoragePath) -> Iterator[AnnotatedImage]:
        stem = get_label_stem(file)
        annotations = []
        with stats.catch_image_errors(str(file)):
            for location, line in read_numbered_lines(file):
                with stats.catch_row_errors(location):
                    annotations.append(parse_line(location, line, stem))
            yield AnnotatedImage(stem, str(file), images[file], tuple(annotations))

    # ICDAR 2015 has ground truth for its test images under both Task 1 and Task 4.
    return read_without_repeats(list(images), read_file, stats)


def _find_label_groups(path: StoragePath, parse_line: _LineParser) -> list[list[StoragePath]]:
    """Return the label files, grouped by directory and by whether their names start with `gt_`.

    A group without that prefix may be vocabularies or the lists of a word recognition task, so it
    must have a line that `parse_line` accepts.
    """
    groups: dict[tuple[str, bool], list[StoragePath]] = {}
    for file in find_label_files(path, "*.txt"):
        if not is_documentation(file):
            lacks_prefix = not file.name.lower().startswith("gt_")
            groups.setdefault((file.parent.uri, lacks_prefix), []).append(file)
    label_groups = [
        files
        for (_, lacks_prefix), files in sorted(groups.items())
        if not lacks_prefix or _has_label_line(files, parse_line)
    ]
    return label_groups or list(groups.values())


def _has_label_line(files: list[StoragePath], parse_line: _LineParser) -> bool:
    """Return whether `parse_line` accepts the first line of any sampled file.

    The sample is about `_PROBED_FILES` evenly spaced entries of `files`.
    """
    for file in files[:: max(1, len(files) // _PROBED_FILES)]:
        with suppress(ValueError):
            for location, line in islice(read_numbered_lines(file), 1):
                parse_line(location, line, get_label_stem(file))
                return True
    return False


read_icdar13 = partial(_read_icdar_format, _parse_icdar13_line)
read_icdar15 = partial(_read_icdar_format, _parse_icdar15_line)
read_mlt = partial(_read_icdar_format, _parse_mlt_line)
