"""Deterministic assignment of samples to batch indices, from only the seed and the step.

Row groups are cut into slices, and the epochs, each a new shuffle of the slices, form one infinite
sequence. In a round of `ROUND_STEPS` steps, each index of the global batch takes its own contiguous
segment of the sequence in a random order. A worker therefore reads only the rows for its batch
indices, and any round can be read without the earlier ones.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stedit.data.sample import Sample
from stedit.data.shards import GROUP_ROWS, Row, RowGroup, deserialize_sample

ROUND_STEPS = GROUP_ROWS
SLICES_PER_ROUND = 128
"""Each slice requires reading its whole row group, so a small batch reads four groups per step."""
_PARALLEL_READS = 8


def get_rank_batch_indices(rank: int, world_size: int, batch_size: int) -> range:
    """Return the indices of the global batch that `rank` processes."""
    local_batch_size = batch_size // world_size
    return range(rank * local_batch_size, (rank + 1) * local_batch_size)


class Seeds(NamedTuple):
    noise: int
    encoder: int


def derive_seeds(seed: int, step: int, batch_index: int) -> Seeds:
    """Return the noise and encoder seeds for the sample at `batch_index` of `step`."""
    return Seeds(*np.random.SeedSequence([seed, step, batch_index]).generate_state(2).tolist())


def derive_data_seed(seed: int, generation: int) -> int:
    """Return the seed of the batches and noise of a run with `generation` ancestors."""
    return Random(f"{seed}/generation/{generation}").getrandbits(63) if generation else seed


def compute_branch_offset(step: int, old_batch_size: int, new_batch_size: int) -> int:
    """Return the offset at which a new batch size continues the sequence from `step`.

    The rest of the old round is skipped, because a round's rows are used in a random order.
    """
    if old_batch_size == new_batch_size:
        return 0
    old_end = math.ceil(step / ROUND_STEPS) * ROUND_STEPS * old_batch_size
    new_start = step // ROUND_STEPS * ROUND_STEPS * new_batch_size
    return old_end - new_start


def split_into_rounds(first_step: int, end_step: int) -> list[range]:
    """Split `range(first_step, end_step)` at the multiples of `ROUND_STEPS`."""
    starts = range(first_step - first_step % ROUND_STEPS, end_step, ROUND_STEPS)
    step_ranges = (
        range(max(start, first_step), min(start + ROUND_STEPS, end_step)) for start in starts
    )
    return [step_range for step_range in step_ranges if step_range]


@dataclass(frozen=True)
class GlobalBatchSampler:
    """A stateless map from (step, index in the global batch) to a dataset row."""

    row_groups: Sequence[RowGroup]
    batch_size: int
    seed: int
    shuffle_rows: bool = True
    """False shuffles whole row groups only, as a run with `data_version` 1 does."""
    offset: int = 0
    """Added to every position in the sequence. See `compute_branch_offset`."""
    slicing_batch_size: int | None = None
    """The batch size that sets the slices, and so the sequence, if it is not `batch_size`."""

    def locate_rows(self, steps: range, batch_indices: range) -> list[list[tuple[int, int]]]:
        """Return (row group index, row index) for each of `steps` and each of `batch_indices`."""
        group_sizes = np.array([group.row_count for group in self.row_groups])
        slice_groups, slice_offsets, slice_sizes = self._cut_slices(group_sizes)
        sequence_positions = self._get_positions(steps, batch_indices) + self.offset
        epochs, positions = np.divmod(sequence_positions, group_sizes.sum())
        indices = np.empty((*positions.shape, 2), int)
        for epoch in np.unique(epochs).tolist():
            rng = np.random.default_rng([self.seed, epoch])
            shuffled = rng.permutation(len(slice_sizes))
            # Rotating the rows of each group changes the slice boundaries in every epoch.
            rotations = rng.integers(group_sizes)
            starts = np.cumsum(slice_sizes[shuffled]) - slice_sizes[shuffled]
            epoch_positions = positions[epochs == epoch]
            shuffled_index = np.searchsorted(starts, epoch_positions, side="right") - 1
            slice_index = shuffled[shuffled_index]
            group = slice_groups[slice_index]
            row = slice_offsets[slice_index] + epoch_positions - starts[shuffled_index]
            row = (row + rotations[group]) % group_sizes[group]
            indices[epochs == epoch] = np.column_stack([group, row])
        return [[(group, row) for group, row in batch] for batch in indices.tolist()]

    def read_rows(self, steps: range, batch_indices: range) -> Iterator[list[Row]]:
        """Yield the rows at `batch_indices` for each of `steps`."""
        batches = self.locate_rows(steps, batch_indices)
        rows_by_group = defaultdict[int, set[int]](set)
        for batch in batches:
            for group, row in batch:
                rows_by_group[group].add(row)

        def read_group(group: int) -> dict[int, Row]:
            row_indices = sorted(rows_by_group[group])
            return dict(
                zip(row_indices, self.row_groups[group].read_rows(rows=row_indices), strict=True)
            )

        with ThreadPoolExecutor(_PARALLEL_READS) as pool:  # Hides an object store's latency.
            loaded = dict(zip(rows_by_group, pool.map(read_group, rows_by_group), strict=True))
        for batch in batches:
            yield [loaded[group][row] for group, row in batch]

    def iterate_substitutes(self, step: int, batch_index: int) -> Iterator[Row]:
        """Yield random rows indefinitely, to replace an unusable sample of `step`."""
        rng = Random(f"{self.seed}/{step}/{batch_index}/substitute")
        while True:
            [group] = rng.choices(self.row_groups, [group.row_count for group in self.row_groups])
            yield from group.read_rows(rows=[rng.randrange(group.row_count)])

    def decode_sample(self, row: Row, step: int, batch_index: int) -> Sample:
        """Decode `row`, and move the label to edit, chosen by `step` and `batch_index`, first."""
        sample = deserialize_sample(row)
        if len(sample.labels) == 1:
            return sample
        label = Random(f"{self.seed}/{step}/{batch_index}").choice(sample.labels)
        other_labels = [other for other in sample.labels if other is not label]
        return replace(sample, labels=(label, *other_labels))

    def read_sample_ids(self, step: int, batch_indices: Sequence[int]) -> list[str]:
        """Return the IDs of the samples at `batch_indices` of `step`."""
        [batch] = self.locate_rows(range(step, step + 1), range(self.batch_size))
        row_locations = (batch[batch_index] for batch_index in batch_indices)
        return [self.row_groups[group].read_rows("id")[row]["id"] for group, row in row_locations]

    def _cut_slices(self, group_sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], ...]:
        """Return each slice's row group, first row and row count."""
        slice_rows = GROUP_ROWS
        if self.shuffle_rows:
            batch_size = self.slicing_batch_size or self.batch_size
            slice_rows = min(max(batch_size * ROUND_STEPS // SLICES_PER_ROUND, 1), GROUP_ROWS)
        offsets = np.arange(0, GROUP_ROWS, slice_rows)
        sizes = np.clip(group_sizes[:, None] - offsets, 0, slice_rows)
        groups, columns = np.nonzero(sizes)
        return groups, offsets[columns], sizes[groups, columns]

    def _get_positions(self, steps: range, batch_indices: range) -> NDArray[np.int64]:
        """Return the positions in the infinite sequence, shape (steps, batch indices)."""
        round_indices, offsets = np.divmod(np.array(steps), ROUND_STEPS)
        positions = np.empty((len(steps), len(batch_indices)), np.int64)
        for round_index in np.unique(round_indices):
            in_round = round_indices == round_index
            for column, batch_index in enumerate(batch_indices):
                segment_index = round_index * self.batch_size + batch_index
                segment = segment_index * ROUND_STEPS + np.arange(ROUND_STEPS)
                if self.shuffle_rows:
                    np.random.default_rng([self.seed, segment_index, 1]).shuffle(segment)
                positions[in_round, column] = segment[offsets[in_round]]
        return positions
