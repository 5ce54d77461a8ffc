"""Lookup of images by stem, for label formats that give no image paths."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations

from stedit.data.readers.files import IMAGE_SUFFIXES, get_stem
from stedit.errors import InputError
from stedit.storage.path import StoragePath

_SPLIT = re.compile("train|test|val")
_SPLIT_OR_TASK = re.compile(rf"{_SPLIT.pattern}|task\d")


class ImageIndex:
    """An index of the images below a root, by directory and lowercase stem.

    A dataset's training and test directories often use the same names for different images.
    """

    def __init__(self, root: StoragePath) -> None:
        self._root = root
        self._images: dict[StoragePath, dict[str, list[StoragePath]]] = {}
        self._labeled_directories: set[StoragePath] = set()
        self._add_files(root.list_files(recursive=True))

    def find_images(
        self, label_directory: StoragePath, stems: Iterable[str], file_name: str = ""
    ) -> dict[str, tuple[StoragePath, ...]]:
        """Map each of `stems` to its image path. Raise `InputError` if a stem is ambiguous.

        Search `label_directory` first, then the directories below the root, then the root's
        siblings. `file_name`, the label file's name, breaks ties between directories. A stem with
        no image maps to a placeholder path.
        """
        key_by_stem = {stem: stem.lower() for stem in stems}
        keys = set(key_by_stem.values())
        if keys & self._images.get(label_directory, {}).keys():
            directories = [label_directory]
        else:
            directories = self._select_directories(label_directory, keys, file_name)
        if not directories:
            for sibling in self._root.parent.list_directories():
                with suppress(OSError):
                    self._add_files(sibling.list_files())
            directories = self._select_directories(label_directory, keys, file_name)
        paths_by_stem = {}
        for stem, key in key_by_stem.items():
            files = [
                file for directory in directories for file in self._images[directory].get(key, ())
            ]
            if len(files) > 1:
                raise InputError(
                    f"{label_directory}: image {stem} matches both {files[0]} and {files[1]}; "
                    "move the correct one into the label directory, and remove the other"
                )
            paths_by_stem[stem] = tuple(files) or (label_directory / f"{stem}.*",)
        return paths_by_stem

    def _select_directories(
        self, label_directory: StoragePath, keys: set[str], file_name: str
    ) -> list[StoragePath]:
        """Return the directories that contain an image with a stem in `keys`.

        Exclude those that have their own label files, name another split than `label_directory`, or
        share stems with a directory that scores higher.
        """
        scores = {
            directory: _score_directory_match(label_directory, directory, file_name)
            for directory, images in self._images.items()
            if directory not in self._labeled_directories and not keys.isdisjoint(images)
        }
        directories = {
            directory for directory, (split_score, *_) in scores.items() if split_score >= 0
        }
        for worse, better in combinations(sorted(directories, key=scores.__getitem__), 2):
            if scores[worse] < scores[better] and self._images[worse].keys() & self._images[better]:
                directories.discard(worse)
        return sorted(directories, key=str)

    def _add_files(self, files: list[StoragePath]) -> None:
        images = defaultdict[StoragePath, dict[str, list[StoragePath]]](dict)
        for file in files:
            name = file.name.lower()
            if name.endswith(IMAGE_SUFFIXES):
                images[file.parent].setdefault(get_stem(name), []).append(file)
        for file in files:
            is_text_file = file.name.lower().endswith(".txt")
            if is_text_file and get_label_stem(file).lower() in images.get(file.parent, ()):
                self._labeled_directories.add(file.parent)
        self._images |= images


def get_label_stem(file: StoragePath) -> str:
    """Return the stem of the image that the text `file` labels."""
    return get_stem(re.sub(r"(?i)^gt_|\.txt$", "", file.name))


def _score_directory_match(
    label_directory: StoragePath, directory: StoragePath, file_name: str
) -> tuple[int, int, bool]:
    """Return a sort key for how well the image `directory` matches `label_directory`.

    Its elements are: 1 if the paths name the same split, -1 if they name different splits, else 0;
    the result of `_score_name_match`; and whether the path contains "img", "imag" or "photo".
    """
    prefix_length = len(posixpath.commonpath([label_directory.path, directory.path]))
    label_splits, image_splits = (
        set(_SPLIT.findall(path.path[prefix_length:].lower()))
        for path in (label_directory, directory)
    )
    if label_splits & image_splits:
        split_score = 1
    elif label_splits and image_splits:
        split_score = -1
    else:
        split_score = 0
    relative_path = directory.path[prefix_length:].lower()
    name_score = _score_name_match(file_name.lower(), relative_path)
    return split_score, name_score, bool(re.search("im(a)?g|photo", relative_path))


def _score_name_match(file_name: str, directory_path: str) -> int:
    """Return minus the number of split and task terms that are in only one argument.

    The score is 0 if `file_name` is empty or has the same terms as `directory_path`.
    ArT has the same image names in train_images, train_task2_images and test_part1_images.
    """
    if not file_name:
        return 0
    file_terms = set(_SPLIT_OR_TASK.findall(file_name))
    directory_terms = set(_SPLIT_OR_TASK.findall(directory_path))
    return -len(file_terms ^ directory_terms)
