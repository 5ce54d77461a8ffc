"""A dataset sharded by language, so that a mix of its languages needs only a new manifest."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

from stedit.config.schema import SPLITS, Recipe, Split
from stedit.console import track_progress
from stedit.data.shards import Dataset, Manifest, Row, Shard, serialize_sample
from stedit.data.synthetic.scenes import GENERATOR_VERSION, generate_sample
from stedit.data.synthetic.words import UNSEEN, get_held_out_characters
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash

_TRAINING_SPLITS: tuple[Split, ...] = ("singles", "pairs")
_SHARDS_PER_TASK = 8


def group_by_language(
    store: StoragePath,
    source: Dataset,
    pairs: Dataset,
    recipe: Recipe,
    unseen_count: int,
    map_tasks: Callable[[Callable[[int], Any], range], Iterator[Any]],
) -> Dataset:
    """Return a copy of `source` with one language per training shard, and more test scenes.

    The `unseen_count` added scenes show characters that are in no training text (the paper's
    Appendix B.1). The `pairs` split comes from the dataset `pairs`. `map_tasks` maps a function
    over task indices and yields the results in order.
    """
    sources = {split: pairs if split == "pairs" else source for split in SPLITS}
    origin: dict[str, Any] = {
        "by_language": {split: sources[split].compute_fingerprint(split) for split in SPLITS},
        "unseen": [unseen_count, GENERATOR_VERSION, recipe.data.seed, recipe.inputs.glyph_font],
    }
    dataset = Dataset.from_name(store, f"languages-{compute_hash(origin)}")
    if dataset.exists():
        return dataset
    tasks = [
        (split, sources[split].manifest.splits[split][start : start + _SHARDS_PER_TASK])
        for split in SPLITS
        for start in range(0, len(sources[split].manifest.splits[split]), _SHARDS_PER_TASK)
    ]

    def group_shards(task_index: int) -> tuple[list[Shard], set[str]]:
        split, shards = tasks[task_index]
        if split not in _TRAINING_SPLITS:
            for shard in shards:
                (dataset.directory / shard.file).write_bytes(
                    source.get_shard_path(shard).read_bytes()
                )
            return shards, set()
        rows = defaultdict[str, list[Row]](list)
        seen_characters = set[str]()
        groups = (group for shard in shards for group in sources[split].list_shard_groups(shard))
        for row in (row for group in groups for row in group.read_rows()):
            for code in {label["language"] for label in row["labels"]}:
                labels = [label for label in row["labels"] if label["language"] == code]
                rows[code].append(row | {"labels": labels})
            for label in row["labels"]:
                seen_characters.update(label["source_text"] + label["target_text"])
        language_shards = [
            dataset.write_shard(split, task_index, rows[code], code) for code in sorted(rows)
        ]
        return language_shards, seen_characters

    splits: dict[Split, list[Shard]] = {split: [] for split in SPLITS}
    seen_characters: set[str] = set()
    with track_progress("sort", len(tasks)) as update:
        task_splits = [split for split, _ in tasks]
        results = zip(task_splits, map_tasks(group_shards, range(len(tasks))), strict=True)
        for completed_count, (split, (shards, characters)) in enumerate(results, 1):
            splits[split] += shards
            seen_characters |= characters
            update(completed_count, "by language")
    rows = _generate_unseen_rows(get_held_out_characters(seen_characters), unseen_count, recipe)
    splits["test"].append(dataset.write_shard("test", 0, rows, UNSEEN))
    dataset.write_manifest(Manifest(origin=origin, splits=splits))
    return dataset


def _generate_unseen_rows(characters: Sequence[str], count: int, recipe: Recipe) -> Iterator[Row]:
    """Yield `count` synthetic test rows whose words consist of `characters`."""

    def sample_word(rng: Random, longest: int, unlike: str = "") -> str:
        length = rng.randint(2, max(2, min(longest // 2, 4)))
        return "".join(rng.sample([c for c in characters if c not in unlike], length))

    generate_scene = partial(
        generate_sample, "test", seed=recipe.data.seed, glyph_font=recipe.inputs.glyph_font
    )
    for index in range(count):
        row = serialize_sample(generate_scene(-1 - index, language="zh", word_sampler=sample_word))
        yield row | {"labels": [label | {"language": UNSEEN} for label in row["labels"]]}


def list_languages(dataset: Dataset, split: Split) -> set[str]:
    return {shard.language for shard in dataset.manifest.splits[split] if shard.language}


def create_language_subset(dataset: Dataset, languages: Sequence[str]) -> Dataset:
    """Return a view of `dataset` that trains on `languages` only, and evaluates on all."""
    codes = sorted(languages)
    subset = Dataset(dataset.directory.parent / f"{dataset.name}-{compute_hash(codes)}")
    if not subset.exists():
        splits = dict(dataset.manifest.splits)
        for split in splits.keys() & _TRAINING_SPLITS:
            splits[split] = [shard for shard in splits[split] if shard.language in codes]
        subset.write_manifest(
            Manifest(origin={"languages": [*codes]}, splits=splits, shards_in=dataset.name)
        )
    return subset
