"""Discovery of label files below the root directory of a download."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from stedit.data.readers.files import open_text
from stedit.errors import InputError
from stedit.storage.path import StoragePath

_HEAD_CHARACTERS = 1 << 16
_VERSIONED_NAME = re.compile(r"(.*?)(?:[._-]v(\d+(?:\.\d+)*)([a-z]?))?\.json")


def walk_directories(
    root: StoragePath, excluded_names: Collection[str] = ()
) -> Iterator[StoragePath]:
    """Yield `root` and the directories below it, parents first and each only once.

    A subdirectory whose lowercase name is in `excluded_names` is neither yielded nor listed.
    """
    skipped_names = {*excluded_names, "lost+found"}  # On ext4, only root can list lost+found.
    visited_paths = set()
    stack = [root]
    while stack:
        directory = stack.pop()
        real_path = Path(directory.path).resolve() if directory.is_local else directory.uri
        if real_path in visited_paths:
            continue
        visited_paths.add(real_path)
        yield directory
        children = reversed(directory.list_directories())
        stack += [child for child in children if child.name.lower() not in skipped_names]


def list_matching_files(directory: StoragePath, patterns: str) -> list[StoragePath]:
    """Return the files whose lowercase name matches one of `patterns`, as in `*.csv or *.tsv`."""
    globs = patterns.split(" or ")
    return [
        file
        for file in directory.list_files()
        if any(fnmatchcase(file.name.lower(), glob) for glob in globs)
    ]


def find_label_files(
    path: StoragePath,
    patterns: str,
    is_label_file: Callable[[StoragePath], bool] | None = None,
    excluded_names: Collection[str] = (),
) -> list[StoragePath]:
    """Return `path` if it is a file, else the files below it that match `patterns`.

    `is_label_file` excludes a download's other files, as in `filter_label_files`.
    """
    if path.is_file():
        return [path]
    candidates = [
        file
        for directory in walk_directories(path, excluded_names)
        for file in list_matching_files(directory, patterns)
    ]
    if not candidates:
        raise InputError(f"{path}: contains no {patterns} file; check --format")
    return filter_label_files(candidates, is_label_file) if is_label_file else candidates


def filter_label_files(
    candidates: list[StoragePath], is_label_file: Callable[[StoragePath], bool]
) -> list[StoragePath]:
    """Return the `candidates` that `is_label_file` accepts.

    If it accepts none, return all of them, so that the reader reports what is wrong with them.
    """
    return list(filter(is_label_file, candidates)) or candidates


def has_marker(file: StoragePath, marker: str) -> bool:
    """Return whether the regular expression `marker` occurs near the start of a text file."""
    with open_text(file) as text:
        return re.search(marker, text.read(_HEAD_CHARACTERS)) is not None


def is_documentation(file: StoragePath) -> bool:
    """Return whether `file` is a README or a license."""
    return file.name.lower().startswith(("readme", "licen"))


def select_newest_versions(files: Iterable[StoragePath]) -> list[StoragePath]:
    """Return the newest version of each of `files` within its directory.

    For example, `NAME_v1.2b.json` supersedes `NAME_v1.1.json` and `NAME.json`.
    """
    versions: dict[tuple[StoragePath, str], list[tuple[list[int], str, StoragePath]]] = {}
    for file in files:
        match = _VERSIONED_NAME.fullmatch(file.name.lower())
        name, numbers, letter = match.groups("") if match else (file.name, "", "")
        version = [int(number) for number in numbers.split(".") if number]
        # COCO-Text's first version is COCO_Text.json, and its second is cocotext.v2.json.
        key = (file.parent, name.replace("_", ""))
        versions.setdefault(key, []).append((version, letter, file))
    selected = []
    for entries in versions.values():
        newest = max(entry[:2] for entry in entries)
        selected += [entry[2] for entry in entries if entry[:2] == newest]
    return selected
