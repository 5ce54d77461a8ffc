"""Regeneration of a dataset's pairs for a recipe whose inputs they were not cropped for."""

import re
from typing import Any

from stedit.config.schema import SPLITS, Recipe
from stedit.console import track_progress
from stedit.data.ingest.building import Mapper
from stedit.data.shards import Dataset, Manifest, Row, Shard, deserialize_sample, serialize_sample
from stedit.data.synthetic.image_pairs import get_pair_settings, make_pairs
from stedit.data.synthetic.scenes import GENERATOR_VERSION
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash

_GENERATED_PAIR_ID = re.compile(r"(?s)(.*)/pair-(\d+)")


def fit_pairs_to_recipe(
    store: StoragePath, dataset: Dataset, recipe: Recipe, mapper: Mapper
) -> Dataset:
    """Return a dataset whose `pairs` split matches `recipe.inputs`: `dataset`, or a derived one.

    The derived dataset has only pairs: the user-supplied ones, unchanged, and the generated ones,
    regenerated from the same images.
    """
    origin = dataset.manifest.origin
    settings = get_pair_settings(recipe.inputs)
    if "sources" not in origin or origin.get("pair_settings") == settings:
        return dataset
    fingerprints = [dataset.compute_fingerprint(split) for split in ("singles", "pairs")]
    content_hash = compute_hash([fingerprints, settings, GENERATOR_VERSION])
    derived_dataset = Dataset.from_name(store, f"pairs-{content_hash}")
    if derived_dataset.exists():
        return derived_dataset
    sample_ids = (
        row["id"] for group in dataset.list_row_groups("pairs") for row in group.read_rows("id")
    )
    if not any(map(_GENERATED_PAIR_ID.fullmatch, sample_ids)):
        return dataset

    seed = origin.get("seed", 0)
    assert isinstance(seed, int)
    pair_shards = dataset.manifest.splits["pairs"]
    # `prepare` writes an image and its pairs to shards with the same number.
    single_shards = {_get_file_name(shard): shard for shard in dataset.manifest.splits["singles"]}
    shard_groups = [
        (
            dataset.list_shard_groups(shard),
            dataset.list_shard_groups(single_shards[_get_file_name(shard)]),
        )
        for shard in pair_shards
    ]

    def regenerate_shard(index: int) -> Shard:
        pair_groups, single_groups = shard_groups[index]
        singles = {row["id"]: row for group in single_groups for row in group.read_rows()}
        rows: list[Row] = []
        for row in (row for group in pair_groups for row in group.read_rows()):
            match = _GENERATED_PAIR_ID.fullmatch(row["id"])
            if match and match[1] in singles:
                single = deserialize_sample(singles[match[1]])
                pairs = make_pairs(single, [int(match[2])], seed, recipe.inputs)
                rows += map(serialize_sample, pairs)
            else:
                rows.append(row)
        return derived_dataset.write_shard("pairs", index, rows)

    shards: list[Shard] = []
    with track_progress("prepare", len(pair_shards)) as update_progress:
        for shard in mapper(regenerate_shard, range(len(pair_shards))):
            shards.append(shard)
            update_progress(
                len(shards), f"shards of pairs from {dataset.name}, cropped for this recipe"
            )
    splits = {split: shards if split == "pairs" else [] for split in SPLITS}
    derived_origin: dict[str, Any] = {"pairs_of": dataset.name, "pair_settings": settings}
    derived_dataset.write_manifest(Manifest(origin=derived_origin, splits=splits))
    return derived_dataset


def _get_file_name(shard: Shard) -> str:
    return shard.file.rpartition("/")[2]
