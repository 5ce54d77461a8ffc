"""Dataset construction from labelled sources, in chunks that any worker can process.

Every chunk is first validated and encoded into a scratch directory. Splits are then assigned, and
each chunk's rows are written to shards. The driver holds about 40 bytes per image, and no pixels.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched, groupby
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stedit.config.schema import SPLITS, Split
from stedit.console import track_progress
from stedit.data.ingest.chunks import ChunkProcessor, IngestConfig
from stedit.data.ingest.duplicates import Thumbnail
from stedit.data.ingest.splits import (
    IMAGE_DTYPE,
    Images,
    SplitAssignment,
    assign_splits,
    distribute_pair_counts,
)
from stedit.data.readers.statistics import IngestStatistics, Problem
from stedit.data.shards import Dataset, Manifest, Shard
from stedit.data.synthetic.image_pairs import get_pair_settings
from stedit.data.synthetic.scenes import GENERATOR_VERSION
from stedit.errors import InputError
from stedit.storage.lease import acquire_lease
from stedit.storage.path import StoragePath, compute_checksum
from stedit.storage.record import compute_hash

CHUNK_RECORDS = 256
_PAPER_PAIR_COUNT = 4000
_MAX_PAIRS_PER_REGION = 32

type Mapper = Callable[[Callable[[int], Any], range], Iterator[Any]]
"""An order-preserving `map` that may run the function in other processes."""


class BuildResult(NamedTuple):
    """A built dataset, its statistics, and the duplicates of held-out images that it excludes."""

    dataset: Dataset
    statistics: IngestStatistics
    duplicates: list[Problem]


class _ChunkInfo(NamedTuple):
    """The source index and record count of one chunk."""

    source_index: int
    record_count: int


class LabelChunks(NamedTuple):
    """The records of all sources, parsed and saved in chunks in the scratch directory."""

    processor: ChunkProcessor
    chunks: list[_ChunkInfo]
    source_statistics: list[IngestStatistics]
    """One entry per source."""


@contextmanager
def read_labels(store: StoragePath, config: IngestConfig) -> Iterator[LabelChunks]:
    """Parse the labels of `config.sources` into a scratch directory in `store`; yield the chunks.

    This needs no cluster, so a wrong path or format fails immediately. If the build stops after any
    image was validated, the scratch directory is kept for the next attempt.
    """
    name = config.name or compute_hash(list(map(str, config.sources)))
    processor = ChunkProcessor(Dataset(store / "datasets" / name).scratch_directory, config)
    label_chunks = LabelChunks(processor, [], [IngestStatistics() for _ in config.sources])
    record_count = 0
    with _lease_scratch_directory(processor.scratch_directory):
        with track_progress("read", None) as update_progress:
            for source_index, source in enumerate(config.sources):
                stats = label_chunks.source_statistics[source_index]
                has_annotations = False
                for records in batched(source.read_records(stats), CHUNK_RECORDS, strict=False):
                    processor.save_chunk_data("records", len(label_chunks.chunks), records)
                    label_chunks.chunks.append(_ChunkInfo(source_index, len(records)))
                    has_annotations |= any(record.annotations for record in records)
                    record_count += len(records)
                    update_progress(record_count, "labelled images")
                if not has_annotations:
                    stats.require_labels(str(source.path))
        yield label_chunks


@contextmanager
def _lease_scratch_directory(directory: StoragePath) -> Iterator[None]:
    """Hold the lease on `directory`, and delete the directory on success.

    It is also deleted after an `InputError` if it has no cached validation result.
    """
    should_delete = False
    try:
        with acquire_lease(directory, "this dataset"):
            try:
                yield
                should_delete = True
            except InputError:  # Other errors may be a cluster outage, so they keep the directory.
                should_delete = not _list_validation_cache_files(directory)
                raise
    finally:
        if should_delete:
            directory.delete()


def _list_validation_cache_files(directory: StoragePath) -> list[StoragePath]:
    return [file for file in directory.list_children() if file.name.startswith("examined-")]


def build_dataset(store: StoragePath, label_chunks: LabelChunks, mapper: Mapper) -> BuildResult:
    """Validate the images of `label_chunks`, assign splits, and publish the dataset in `store`.

    An existing dataset with the same name and content hash is reused. Raise `InputError` if its
    hash differs, if too many images or rows are skipped, or if no region is usable.
    """
    processor = label_chunks.processor
    config = processor.config
    chunk_images, chunk_hashes = _validate_chunks(label_chunks, mapper)
    images = np.concatenate(chunk_images)
    chunk_starts = np.cumsum([0, *map(len, chunk_images)])
    stats = _sum_statistics(label_chunks)
    if empty_reason := stats.describe_empty_source():
        _stop_building(label_chunks, empty_reason)

    def load_entries(indices: Collection[int]) -> dict[int, tuple[str, Thumbnail]]:
        """Return the source location and thumbnail of each image in `indices`."""
        sorted_indices = sorted(indices)
        chunk_indices = np.searchsorted(chunk_starts, sorted_indices, side="right") - 1
        index_pairs = zip(chunk_indices, sorted_indices, strict=True)
        entries = {}
        for chunk_index, members in groupby(index_pairs, lambda pair: pair[0]):
            chunk_entries = processor.load_chunk_data("seen", chunk_index)
            for _, index in members:
                entries[index] = chunk_entries[index - chunk_starts[chunk_index]]
        return entries

    def load_thumbnails(indices: Collection[int]) -> dict[int, Thumbnail]:
        return {index: thumbnail for index, (_, thumbnail) in load_entries(indices).items()}

    data_config = config.recipe.data
    duplicate_to_held_out = assign_splits(
        images,
        config.holdout,
        config.max_holdout_images,
        data_config.validation,
        data_config.seed,
        load_thumbnails,
    )
    duplicate_entries = load_entries({*duplicate_to_held_out, *duplicate_to_held_out.values()})
    duplicates = [
        Problem(
            duplicate_entries[duplicate][0],
            "copy",
            f"duplicates the held-out image at {duplicate_entries[held_out][0]}",
        )
        for duplicate, held_out in sorted(duplicate_to_held_out.items())
    ]
    assignments = images["split"].copy()
    pair_counts = distribute_pair_counts(images, _get_generated_pair_count(config, images))
    generator_settings = [
        GENERATOR_VERSION,
        data_config.seed,
        config.recipe.inputs.model_dump(mode="json"),
    ]
    assignment_checksum = compute_checksum(assignments.tobytes() + pair_counts.tobytes())
    plugins = config.describe_plugins()
    content_hash = compute_hash([chunk_hashes, assignment_checksum, generator_settings, *plugins])
    name_prefix = "custom" if config.sources[0].plugin else config.sources[0].format
    dataset = Dataset.from_name(store, config.name or f"{name_prefix}-{content_hash}")
    if dataset.exists():
        if dataset.manifest.origin.get("content") != content_hash:
            is_same_reader = dataset.manifest.origin.get("readers", []) == plugins
            difference = "content" if is_same_reader else "reader code or settings"
            raise InputError(
                f"dataset {dataset.name!r} exists with different {difference}: pass another "
                f"--name, or run `stedit delete --dataset {dataset.name}` first"
            )
        return BuildResult(dataset, stats, duplicates)

    def write_chunk(chunk_index: int) -> dict[Split, Shard]:
        """Return the chunk's shards, reusing those of an earlier attempt if all files exist."""
        chunk_slice = slice(chunk_starts[chunk_index], chunk_starts[chunk_index + 1])
        write_shards = partial(
            processor.write_shards,
            chunk_index,
            dataset,
            assignments[chunk_slice],
            pair_counts[chunk_slice],
        )
        shards = processor.run_cached("written", chunk_index, content_hash, write_shards)
        if all((dataset.directory / shard.file).exists() for shard in shards.values()):
            return shards
        return write_shards()

    shards: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
    with track_progress("write", len(images)) as update_progress:
        for chunk_index, chunk_shards in enumerate(mapper(write_chunk, range(len(chunk_images)))):
            for split, shard in chunk_shards.items():
                shards[split].append(shard)
            update_progress(int(chunk_starts[chunk_index + 1]), "images")
    _write_problems(dataset.exclusions_file, [*stats.skipped, *stats.rejected, *duplicates])
    origin: dict[str, Any] = {"sources": list(map(str, config.sources)), "content": content_hash}
    origin |= {"seed": data_config.seed, "pair_settings": get_pair_settings(config.recipe.inputs)}
    origin |= stats.summarize_counts() | {"copies": len(duplicates)}
    if plugins:
        origin["readers"] = plugins
    dataset.write_manifest(Manifest(origin=origin, splits=shards))
    return BuildResult(dataset, stats, duplicates)


def _validate_chunks(label_chunks: LabelChunks, mapper: Mapper) -> tuple[list[Images], list[str]]:
    """Return each chunk's image table and content hash, and update the sources' statistics.

    Raise `InputError` as soon as a source is certain to exceed `max_skipped`.
    """
    config = label_chunks.processor.config
    chunk_images = []
    chunk_hashes = []
    remaining_counts = Counter[int]()
    for chunk in label_chunks.chunks:
        remaining_counts[chunk.source_index] += chunk.record_count
    record_count = remaining_counts.total()
    with track_progress("validate", record_count) as update_progress:
        results = mapper(label_chunks.processor.validate_chunk, range(len(label_chunks.chunks)))
        for chunk, (stats, images, chunk_hash) in zip(label_chunks.chunks, results, strict=True):
            images["source"] = chunk.source_index
            chunk_images.append(images)
            chunk_hashes.append(chunk_hash)
            source_stats = label_chunks.source_statistics[chunk.source_index]
            source_stats.add(stats)
            remaining_counts[chunk.source_index] -= chunk.record_count
            remaining_count = remaining_counts[chunk.source_index]
            error_message = source_stats.describe_excess_skips(config.max_skipped, remaining_count)
            if error_message:
                source_path = config.sources[chunk.source_index].path
                _stop_building(label_chunks, f"{source_path}: {error_message}")
            update_progress(record_count - remaining_counts.total(), "images")
    return chunk_images or [np.empty(0, IMAGE_DTYPE)], chunk_hashes


def _sum_statistics(label_chunks: LabelChunks) -> IngestStatistics:
    total = IngestStatistics()
    for stats in label_chunks.source_statistics:
        total.add(stats)
    return total


def _write_problems(file: StoragePath, problems: Iterable[Problem]) -> None:
    file.write_bytes("".join(f"{json.dumps(problem._asdict())}\n" for problem in problems).encode())


def _stop_building(label_chunks: LabelChunks, reason: str) -> NoReturn:
    """List the problems found so far in the scratch directory, and raise `InputError`."""
    stats = _sum_statistics(label_chunks)
    file = Dataset(label_chunks.processor.scratch_directory).exclusions_file
    _write_problems(file, [*stats.skipped, *stats.rejected])
    raise InputError(
        f"{reason}. All problems so far are listed in {file}. That directory also caches the "
        "validated images for the next attempt; delete it if you will not retry"
    )


def _get_generated_pair_count(config: IngestConfig, images: Images) -> int:
    """Return `config.made_pairs` if set, else a default that is 0 if there are training pairs."""
    if config.generated_pair_count is not None:
        return config.generated_pair_count
    train_images = images[images["split"] == SplitAssignment.TRAIN]
    if train_images["is_target"].any():
        return 0
    region_count = int(train_images["regions"].sum())
    return min(_PAPER_PAIR_COUNT, _MAX_PAIRS_PER_REGION * region_count)
