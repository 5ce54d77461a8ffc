"""Dataset preparation: generates synthetic scenes on Ray Data and writes them as shards."""

from contextlib import suppress
from itertools import chain
from typing import Any

from stedit.config.schema import SPLITS, SYNTHETIC, Recipe, Split
from stedit.console import track_progress
from stedit.data.ingest.pair_regeneration import fit_pairs_to_recipe
from stedit.data.shards import (
    Dataset,
    Manifest,
    RowGroup,
    Shard,
    get_shard_file_name,
    serialize_sample,
)
from stedit.data.synthetic.generation import generate_split_sample
from stedit.data.synthetic.scenes import GENERATOR_VERSION
from stedit.distributed.cluster import map_distributed
from stedit.distributed.nodes import check_shared_paths
from stedit.errors import InputError
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash

SHARD_ROWS = 512


def prepare_recipe_dataset(store: StoragePath, recipe: Recipe) -> Dataset:
    """Return the recipe's dataset, first generating it if it is synthetic and not in `store`."""
    if recipe.data.dataset != SYNTHETIC:
        dataset = Dataset.find(store, recipe.data.dataset)
        check_shared_paths("dataset", dataset.directory)
        return dataset
    return _prepare_synthetic_dataset(store, recipe, _get_split_sizes(recipe))


def prepare_split(store: StoragePath, recipe: Recipe, split: Split) -> Dataset:
    """Return a dataset with the recipe's `split`, and generate no scenes of other splits."""
    if recipe.data.dataset != SYNTHETIC:
        return prepare_recipe_dataset(store, recipe)
    full_dataset = _get_synthetic_dataset(store, _get_origin(recipe, _get_split_sizes(recipe)))
    if full_dataset.exists():
        return full_dataset
    return _prepare_synthetic_split(store, recipe, split)


def prepare_training_groups(
    store: StoragePath, recipe: Recipe, dataset: Dataset, split: Split, fit_pairs: bool = True
) -> list[RowGroup]:
    """Return the row groups to train on. `fit_pairs` crops generated pairs for `recipe.inputs`."""
    if split == "pairs" and fit_pairs:
        dataset = fit_pairs_to_recipe(store, dataset, recipe, map_distributed)
    if not recipe.data.mixed or recipe.data.dataset == SYNTHETIC:
        return dataset.list_row_groups(split)
    return dataset.list_row_groups(split) + _prepare_synthetic_split(
        store, recipe, split
    ).list_row_groups(split)


def prepare_validation_data(store: StoragePath, recipe: Recipe, dataset: Dataset) -> Dataset:
    """Return `dataset`, or a synthetic one if it was too small to get a validation split."""
    if dataset.count_rows("validation"):
        return dataset
    return _prepare_synthetic_split(store, recipe, "validation")


def _get_split_sizes(recipe: Recipe) -> dict[Split, int]:
    return {split: getattr(recipe.data, split) for split in SPLITS}


def _prepare_synthetic_split(store: StoragePath, recipe: Recipe, split: Split) -> Dataset:
    """Return a synthetic dataset in which every split but `split` is empty."""
    sizes = dict.fromkeys(SPLITS, 0) | {split: getattr(recipe.data, split)}
    return _prepare_synthetic_dataset(store, recipe, sizes)


def _get_origin(recipe: Recipe, sizes: dict[Split, int]) -> dict[str, Any]:
    """Return every setting that determines the contents of a synthetic dataset."""
    origin: dict[str, Any] = {
        "generator": GENERATOR_VERSION,
        "glyph_font": recipe.inputs.glyph_font,
        "seed": recipe.data.seed,
        "languages": list(recipe.data.languages),
        "sizes": sizes,
    }
    if recipe.data.words:
        origin["words"] = recipe.data.words.model_dump(mode="json")
    return origin


def _get_synthetic_dataset(store: StoragePath, origin: dict[str, Any]) -> Dataset:
    return Dataset.from_name(store, f"synthetic-{compute_hash(origin)}")


def _find_reusable_shards(
    store: StoragePath, origin: dict[str, Any]
) -> dict[tuple[str, int], tuple[StoragePath, Shard]]:
    """Return the shards of datasets that differ from `origin` only in size, by file and row count.

    A scene is determined by its split and index, so these equal the shards that would be generated.
    """
    shards = {}
    for dataset in map(Dataset, (store / "datasets").list_children()):
        if not (dataset.name.startswith("synthetic-") and dataset.exists()):
            continue
        with suppress(InputError):
            if dataset.manifest.origin | {"sizes": None} == origin | {"sizes": None}:
                for shard in chain.from_iterable(dataset.manifest.splits.values()):
                    shards[shard.file, shard.rows] = dataset.get_shard_path(shard), shard
    return shards


def _prepare_synthetic_dataset(
    store: StoragePath, recipe: Recipe, sizes: dict[Split, int]
) -> Dataset:
    """Return the synthetic dataset with `sizes` rows per split, generating it if needed.

    Its name is a hash of its settings, so recipes with the same data settings share it.
    """
    origin = _get_origin(recipe, sizes)
    dataset = _get_synthetic_dataset(store, origin)
    if dataset.exists():
        return dataset
    shard_starts = [
        (split, first_row) for split in SPLITS for first_row in range(0, sizes[split], SHARD_ROWS)
    ]
    reusable_shards = _find_reusable_shards(store, origin)

    def write_shard(task_index: int) -> Shard:
        split, first_row = shard_starts[task_index]
        shard_index = first_row // SHARD_ROWS
        indices = range(first_row, min(first_row + SHARD_ROWS, sizes[split]))
        file_name = get_shard_file_name(split, shard_index)
        if reusable := reusable_shards.get((file_name, len(indices))):
            source_file, source_shard = reusable
            with suppress(FileNotFoundError):
                source_file.copy_to(dataset.directory / source_shard.file)
        if shard := dataset.find_written_shard(split, shard_index):
            return shard  # Copied above, or written by an interrupted attempt.
        rows = (serialize_sample(generate_split_sample(recipe, split, index)) for index in indices)
        return dataset.write_shard(split, shard_index, rows)

    shards: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
    with track_progress("prepare", sum(sizes.values())) as update_progress:
        completed_rows = 0
        written_shards = map_distributed(write_shard, range(len(shard_starts)))
        for (split, _), shard in zip(shard_starts, written_shards, strict=True):
            shards[split].append(shard)
            completed_rows += shard.rows
            update_progress(completed_rows, "scenes")
    dataset.write_manifest(Manifest(origin=origin, splits=shards))
    return dataset
