from pathlib import Path

import numpy as np
import pytest

from stedit.data.shards import Dataset
from stedit.errors import InputError
from stedit.storage.path import open_store
from tests.support import generate_scenes, read_samples, write_dataset


def test_samples_round_trip_through_shard(store):
    dataset = write_dataset(store, pairs=70)
    assert [group.row_count for group in dataset.list_row_groups("pairs")] == [32, 32, 6]
    loaded = read_samples(dataset, "pairs")
    assert any(sample.style for sample in loaded)
    for actual, expected in zip(loaded, generate_scenes("pairs", 70), strict=True):
        np.testing.assert_equal(
            *[
                (x.id, x.source, x.target, vars(x.labels[0]), x.style and vars(x.style))
                for x in (actual, expected)
            ]
        )


def test_bit_flip_raises_error_that_names_shard(store):
    [group] = write_dataset(store, singles=8).list_row_groups("singles")
    data = bytearray(group.file.read_bytes())
    data[len(data) // 2] ^= 1
    Path(group.file.path).write_bytes(data)
    with pytest.raises(InputError, match=r"00000\.parquet: cannot read"):
        group.read_rows()


def test_dataset_is_found_by_local_path_from_an_s3_store(s3_bucket, dataset):
    assert Dataset.find(open_store(f"{s3_bucket}/store"), str(dataset.directory)) == dataset
