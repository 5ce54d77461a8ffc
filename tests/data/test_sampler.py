import pytest

from stedit.data.sampler import (
    SLICES_PER_ROUND,
    GlobalBatchSampler,
    get_rank_batch_indices,
    split_into_rounds,
)
from stedit.data.shards import RowGroup
from tests.datasets import WORDS, prepare_test_dataset, write_icdar_directory
from tests.support import write_dataset

BATCH_SIZE = 4


@pytest.fixture
def groups(store):
    return write_dataset(store, singles=128).list_row_groups("singles")


def read_batch_ids(sampler, first_step, end_step, worker_count=1):
    batches = []
    for step_range in split_into_rounds(first_step, end_step):
        rank_batches = [
            sampler.read_rows(step_range, get_rank_batch_indices(rank, worker_count, BATCH_SIZE))
            for rank in range(worker_count)
        ]
        batches += [
            [x["id"] for rank_batch in step for x in rank_batch]
            for step in zip(*rank_batches, strict=True)
        ]
    return batches


def test_batches_depend_only_on_seed_and_step(groups):
    sampler = GlobalBatchSampler(groups, BATCH_SIZE, seed=0)
    all_batches = read_batch_ids(sampler, 0, 70)
    assert len(all_batches) == 70
    assert (
        all_batches
        == read_batch_ids(sampler, 0, 70, worker_count=2)
        == read_batch_ids(sampler, 0, 70, worker_count=4)
    )
    assert all_batches[45:] == read_batch_ids(sampler, 45, 70, worker_count=2)
    assert all_batches != read_batch_ids(GlobalBatchSampler(groups, BATCH_SIZE, seed=1), 0, 70)


def test_each_epoch_yields_every_sample_once_in_new_order(groups):
    batches = read_batch_ids(GlobalBatchSampler(groups, BATCH_SIZE, seed=0), 0, 64)
    for epoch in (batches[:32], batches[32:]):
        assert len({name for batch in epoch for name in batch}) == 128
    assert batches[:32] != batches[32:]


@pytest.mark.parametrize("rows", [3, 50])
def test_small_or_uneven_dataset_is_used_evenly(store, rows):
    sampler = GlobalBatchSampler(
        write_dataset(store, singles=rows).list_row_groups("singles"), BATCH_SIZE, seed=0
    )
    names = [name for batch in read_batch_ids(sampler, 0, 64) for name in batch]
    counts = [names.count(f"singles/{index}") for index in range(rows)]
    assert max(counts) - min(counts) <= 1 and sum(counts) == 64 * BATCH_SIZE


def test_batches_of_tiny_dataset_contain_different_samples(store):
    sampler = GlobalBatchSampler(
        write_dataset(store, singles=8).list_row_groups("singles"), BATCH_SIZE, seed=0
    )
    assert all(len(set(batch)) > 1 for batch in read_batch_ids(sampler, 0, 32))


def test_every_region_of_an_image_is_sampled(store):
    dataset = prepare_test_dataset(
        store, write_icdar_directory(store / "photos", 1), holdout=0
    ).dataset
    sampler = GlobalBatchSampler(dataset.list_row_groups("singles"), BATCH_SIZE, seed=0)
    [row] = sampler.row_groups[0].read_rows()
    samples = [
        sampler.decode_sample(row, step, batch_index)
        for step in range(8)
        for batch_index in range(BATCH_SIZE)
    ]
    assert {sample.labels[0].source_text for sample in samples} == set(WORDS)


@pytest.mark.parametrize("batch_size", [4, 8, 16, 64])
def test_small_batches_span_many_row_groups(batch_size):
    sampler = GlobalBatchSampler(
        [RowGroup(None, index, 32) for index in range(10_000)], batch_size, seed=0
    )
    batches = sampler.locate_rows(range(32), range(batch_size))
    group_sets = [{group for group, _ in batch} for batch in batches]
    assert 120 <= len(set.union(*group_sets)) <= SLICES_PER_ROUND
    assert len(set.union(*group_sets[:4])) > 1.7 * batch_size
