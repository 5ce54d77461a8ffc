"""Deduplication of images that several label files of a download describe."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from stedit.data.readers.records import AnnotatedImage
from stedit.data.readers.statistics import IngestStatistics
from stedit.storage.path import StoragePath

REPEATED = "repeated in another label file"


def get_image_key(record: AnnotatedImage) -> Hashable:
    """Return the image's URI and its split. `prepare` resolves an image that is in two splits."""
    image = record.image if isinstance(record.image, bytes) else record.image[0].uri
    return image, record.role


def read_without_repeats(
    files: Sequence[StoragePath],
    read_file: Callable[[StoragePath], Iterable[AnnotatedImage]],
    stats: IngestStatistics,
    get_key: Callable[[AnnotatedImage], Hashable] = get_image_key,
) -> Iterator[AnnotatedImage]:
    """Yield the records of `files`, but count one as ignored if an earlier file has its key."""
    if len(files) == 1:  # Avoid storing the keys of up to millions of records.
        yield from read_file(files[0])
        return
    first_file_indices: dict[Hashable, int] = {}
    for file_index, file in enumerate(files):
        for record in read_file(file):
            if first_file_indices.setdefault(get_key(record), file_index) == file_index:
                yield record
            elif record.annotations:
                stats.ignored[REPEATED] += len(record.annotations)
