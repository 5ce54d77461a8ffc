"""Listing and description of a store's prepared datasets."""

from collections import Counter
from dataclasses import dataclass

from pydantic import JsonValue

from stedit.config.schema import SPLITS, Split
from stedit.data.shards import Dataset, Manifest, list_dataset_directories
from stedit.data.usage import DatasetRole, get_dataset_role
from stedit.errors import InputError
from stedit.runs.lineage import RunRecords
from stedit.runs.registry import read_run_records
from stedit.storage.path import StoragePath, open_store
from stedit.workflows.arguments import HasDataset, PathLike, StoreLike


@dataclass(frozen=True)
class SplitSummary:
    samples: int
    shards: int
    missing_shards: int
    """The number of shards in the manifest whose file does not exist."""
    size_bytes: int
    fingerprint: str
    """Equal for two splits exactly when their shards are equal."""


@dataclass(frozen=True)
class DatasetDescription:
    name: str
    dataset: StoragePath
    source: str
    """One line that says what it was prepared from."""
    origin: dict[str, JsonValue]
    """The manifest's record of its sources, settings and ingest counts."""
    splits: dict[Split, SplitSummary]
    languages: list[str]
    size_bytes: int
    """The size of its directory. A language subset's shards count for the dataset they are in."""
    runs: dict[str, DatasetRole]
    """The runs that use it, oldest first."""


@dataclass(frozen=True)
class DatasetListing:
    store: StoragePath
    datasets: list[DatasetDescription]
    incomplete: dict[str, int]
    """The size in bytes of each dataset that has no manifest, as during `prepare`."""
    unreadable: dict[str, str]
    """The error message for each dataset whose manifest cannot be read."""


def list_datasets(*, store: StoreLike = None) -> DatasetListing:
    """Describe every prepared dataset in `store`, without reading any shard.

    Returns:
        The datasets by name. An incomplete or unreadable one is listed as such, and raises no
        error.
    """
    store = open_store(store)
    records, _ = read_run_records(store)
    listing = DatasetListing(store, [], {}, {})
    for dataset in map(Dataset, list_dataset_directories(store)):
        try:
            listing.datasets.append(_build_description(dataset, records))
        except FileNotFoundError:
            listing.incomplete[dataset.name] = dataset.directory.compute_total_size()
        except (InputError, PermissionError) as error:
            listing.unreadable[dataset.name] = str(error)
    return listing


def describe_dataset(
    dataset: PathLike | HasDataset, *, store: StoreLike = None
) -> DatasetDescription:
    """Describe one prepared dataset, without reading any shard.

    Args:
        dataset: A dataset's name, path or URI, or a result of `prepare_dataset`.

    Returns:
        Its splits, size, languages and origin, and the runs of `store` that use it. Other
        workflows accept it as `dataset`.

    Raises:
        InputError: The dataset does not exist, or its manifest cannot be read.
    """
    store = open_store(store)
    location = dataset.dataset if isinstance(dataset, HasDataset) else dataset
    records, _ = read_run_records(store)
    return _build_description(Dataset.find(store, str(location)), records)


def _build_description(dataset: Dataset, records: RunRecords) -> DatasetDescription:
    manifest = dataset.manifest
    file_sizes = dataset.directory.list_file_sizes()
    shard_sizes = file_sizes
    if manifest.shards_in:
        shard_sizes = (dataset.directory.parent / manifest.shards_in).list_file_sizes()
    splits = {}
    for split in filter(manifest.splits.__contains__, SPLITS):
        shards = manifest.splits[split]
        splits[split] = SplitSummary(
            samples=dataset.count_rows(split),
            shards=len(shards),
            missing_shards=sum(shard.file not in shard_sizes for shard in shards),
            size_bytes=sum(shard_sizes.get(shard.file, 0) for shard in shards),
            fingerprint=dataset.compute_fingerprint(split),
        )
    roles = {run.name: get_dataset_role(dataset, record) for run, record in records.items()}
    return DatasetDescription(
        name=dataset.name,
        dataset=dataset.directory,
        source=_describe_source(manifest),
        origin=manifest.origin,
        splits=splits,
        languages=_list_languages(manifest),
        size_bytes=sum(file_sizes.values()),
        runs={name: role for name, role in roles.items() if role},
    )


def _describe_source(manifest: Manifest) -> str:
    match manifest.origin:
        case {"sources": list(sources)}:
            return ", ".join(map(str, sources))
        case {"generator": _}:
            return "synthetic scenes"
        case {"pairs_of": name}:
            return f"pairs of {name}, cropped for another recipe"
        case {"by_language": _}:
            return "a language study's copy, sharded by language"
    return f"a subset of {manifest.shards_in}" if manifest.shards_in else "unknown"


def _list_languages(manifest: Manifest) -> list[str]:
    """Return the language codes, the most frequent first where the manifest has counts."""
    match manifest.origin.get("languages"):
        case list(codes):
            return list(map(str, codes))
        case dict(region_counts):
            return [code for code, _ in Counter(region_counts).most_common()]
    shards = (shard for split_shards in manifest.splits.values() for shard in split_shards)
    return sorted({shard.language for shard in shards if shard.language})
