"""The images of a split that an evaluation uses, their names, and their division into parts."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from random import Random

from stedit.config.schema import Split
from stedit.data.shards import GROUP_ROWS, Dataset, Row, RowGroup

_PARALLEL_READS = 16


class ImageSelection:
    """All images of a split, or a stratified sample of `limit` of them.

    The first images would be a biased sample of a split that is ordered by source, and every n-th
    image of one whose languages alternate. The split is therefore divided into `limit` consecutive
    strata, with one pseudo-random image from each. The sample depends only on the two counts.

    An *index* refers to the split, and a *position* to the selection. A *part* is the unit of work:
    one row group, or up to `GROUP_ROWS` images of a sample.
    """

    def __init__(self, dataset: Dataset, split: Split, limit: int | None = None) -> None:
        self._dataset = dataset
        self._shards = dataset.manifest.splits[split]
        row_counts = [shard.rows for shard in self._shards]
        self._shard_offsets = [0, *accumulate(row_counts)]
        self._group_offsets = [0, *accumulate(map(_count_groups, row_counts))]
        self._split_size = self._shard_offsets[-1]
        self.image_count = min(limit or self._split_size, self._split_size)
        self.is_subset = self.image_count < self._split_size

    @property
    def part_count(self) -> int:
        return _count_groups(self.image_count) if self.is_subset else self._group_offsets[-1]

    def count_parts(self, image_count: int) -> int:
        """Return the number of parts that hold the first `image_count` images."""
        parts = range(self.part_count)
        return bisect_left(parts, image_count, key=lambda part: self.get_positions(part).start)

    def get_positions(self, part_index: int) -> range:
        """Return the positions of the images of one part."""
        if self.is_subset:
            start = part_index * GROUP_ROWS
            return range(start, min(start + GROUP_ROWS, self.image_count))
        shard_index = bisect_right(self._group_offsets, part_index) - 1
        group_index = part_index - self._group_offsets[shard_index]
        start = self._shard_offsets[shard_index] + group_index * GROUP_ROWS
        return range(start, min(start + GROUP_ROWS, self._shard_offsets[shard_index + 1]))

    def get_indices(self, part_index: int) -> list[int]:
        """Return the indices of the images of one part, in ascending order."""
        return list(map(self._sample_index, self.get_positions(part_index)))

    def read_rows(self, indices: Sequence[int]) -> list[Row]:
        """Return the rows at `indices`, reading each row group once if they are ascending."""
        rows = []
        locations = map(self._locate_row, indices)
        for group, group_locations in groupby(locations, key=lambda location: location[0]):
            rows += group.read_rows(rows=[row_index for _, row_index in group_locations])
        return rows

    def _sample_index(self, position: int) -> int:
        start = position * self._split_size // self.image_count
        end = (position + 1) * self._split_size // self.image_count
        # Only `random()` is guaranteed to give the same sequence in every Python version.
        return start + int(Random(position).random() * (end - start))

    def _locate_row(self, index: int) -> tuple[RowGroup, int]:
        """Return the row group of the image at `index`, and its index in that group."""
        shard_index = bisect_right(self._shard_offsets, index) - 1
        group_index, row_index = divmod(index - self._shard_offsets[shard_index], GROUP_ROWS)
        return self._dataset.list_shard_groups(self._shards[shard_index])[group_index], row_index


def get_sample_names(dataset: Dataset, split: Split) -> list[str]:
    """Return a file stem for each image of `split`, with the suffix `~N` on duplicates."""
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        groups = pool.map(lambda group: group.read_rows("id"), dataset.list_row_groups(split))
        ids = [row["id"] for rows in groups for row in rows]
    stems = [re.sub(r'[\x00-\x1f:*?"<>|]|^\.', "_", re.split(r"[/\\]", name)[-1]) for name in ids]
    counts = Counter(stems)
    occurrences = Counter[str]()
    names = []
    for stem in stems:
        name = stem
        # A numbered name must also differ from every other image's stem.
        while counts[stem] > 1 and name in counts:
            occurrences[stem] += 1
            name = f"{stem}~{occurrences[stem]}"
        names.append(name)
    return names


def _count_groups(row_count: int) -> int:
    return len(range(0, row_count, GROUP_ROWS))
