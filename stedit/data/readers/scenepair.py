"""ScenePair: word crops in i_s/, their counterparts in t_f/, and a list of texts for each."""

from collections.abc import Iterator

from stedit.data.readers.discovery import find_label_files, list_matching_files
from stedit.data.readers.files import read_numbered_lines, resolve_image_paths
from stedit.data.readers.records import AnnotatedImage, Annotation, EditedTarget
from stedit.data.readers.statistics import IngestStatistics
from stedit.errors import InputError
from stedit.storage.path import StoragePath

_IMAGE_DIRECTORIES = ("i_s", "t_f")


def read_scenepair(path: StoragePath, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
    for file in find_label_files(path, "i_s.txt", excluded_names=_IMAGE_DIRECTORIES):
        root = file.parent
        target_files = list_matching_files(root, "i_t.txt")
        if not target_files:
            raise InputError(f"{root}: contains no i_t.txt file; check --format")
        target_file = target_files[0]
        target_texts = {name: text for _, name, text in _read_entries(target_file)}
        for location, name, text in _read_entries(file):
            with stats.catch_image_errors(location):
                if name not in target_texts:
                    raise ValueError(f"{name} is not in {target_file.name}")
                target_image = resolve_image_paths(name, root / "t_f")
                edited = EditedTarget(target_image, target_texts[name], is_curated=True)
                image = resolve_image_paths(name, root / "i_s")
                annotations = (Annotation(location, None, text),)
                yield AnnotatedImage(name, location, image, annotations, edited_target=edited)


def _read_entries(file: StoragePath) -> Iterator[tuple[str, str, str]]:
    """Yield the location, image name and text of each line of `file`."""
    for location, line in read_numbered_lines(file):
        name, *text = line.split(maxsplit=1)
        yield location, name, "".join(text)
