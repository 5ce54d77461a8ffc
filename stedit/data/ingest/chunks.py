"""Per-chunk worker tasks of a dataset build: validating records and writing shards."""

import functools
import hashlib
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import features

from stedit.config.schema import Recipe, Split
from stedit.data.ingest.contact_sheet import render_sheet, render_tile
from stedit.data.ingest.duplicates import compute_perceptual_hash, create_thumbnail
from stedit.data.ingest.inspection import SHEET_TILES
from stedit.data.ingest.splits import IMAGE_DTYPE, Images, SplitAssignment
from stedit.data.ingest.validation import RecordValidator
from stedit.data.readers.records import AnnotatedImage, ImageSource
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.data.shards import Dataset, Row, Shard, deserialize_sample, serialize_sample
from stedit.data.synthetic.image_pairs import make_pairs
from stedit.imaging.fonts import list_installed_fonts
from stedit.imaging.loading import encode_png
from stedit.languages import SCRIPTS
from stedit.ocr.recognizers import Recognizers
from stedit.storage.path import StoragePath, compute_checksum

_ROLE_ASSIGNMENTS = {
    None: SplitAssignment.UNASSIGNED,
    "train": SplitAssignment.TRAIN,
    "test": SplitAssignment.TEST,
}


@dataclass(frozen=True)
class IngestConfig:
    """The sources and settings of one dataset build."""

    sources: tuple[Source, ...]
    validator: RecordValidator
    recipe: Recipe
    holdout: float
    max_skipped: float
    generated_pair_count: int | None
    """The number of pairs to generate. None selects a default: 0 if the sources have pairs."""
    name: str | None
    max_holdout_images: int | None = None
    """The maximum number of each source's distinct images that `holdout` selects."""

    def describe_plugins(self) -> list[dict[str, Any]]:
        """Return the spec, source hash and settings of each source's reader plug-in."""
        return [asdict(source.plugin) for source in self.sources if source.plugin]


@dataclass(frozen=True)
class ChunkProcessor:
    """Per-chunk tasks and their scratch directory. It is sent to workers, so it must stay small."""

    scratch_directory: StoragePath
    config: IngestConfig

    def get_path(self, kind: str, chunk_index: int) -> StoragePath:
        """Return the pickle's path, which includes the version: classes differ between releases."""
        return self.scratch_directory / f"{kind}-{chunk_index}-{version('stedit')}"

    def save_chunk_data(self, kind: str, chunk_index: int, value: Any) -> None:
        self.get_path(kind, chunk_index).write_bytes(pickle.dumps(value))

    def load_chunk_data(self, kind: str, chunk_index: int) -> Any:
        return pickle.loads(self.get_path(kind, chunk_index).read_bytes())

    def run_cached[Result](
        self, kind: str, chunk_index: int, key: str, compute: Callable[[], Result]
    ) -> Result:
        """Return the chunk's cached `kind` result if its key is `key`, else call `compute`.

        The new result is cached with `key` for later attempts.
        """
        cache_file = self.get_path(kind, chunk_index)
        if cache_file.exists():
            cached_key, result = self.load_chunk_data(kind, chunk_index)
            if cached_key == key:
                return result
            cache_file.delete()  # `compute` overwrites the files that this entry describes.
        result = compute()
        self.save_chunk_data(kind, chunk_index, (key, result))
        return result

    def validate_chunk(self, chunk_index: int) -> tuple[IngestStatistics, Images, str]:
        """Validate a chunk, or reuse the cached result if its inputs are unchanged.

        Return its statistics, its image table, and the SHA-256 hash of its accepted rows.
        """
        records: Sequence[AnnotatedImage] = self.load_chunk_data("records", chunk_index)
        image_sources = [record.image for record in records]
        image_sources += [record.edited_target.image for record in records if record.edited_target]
        key_inputs = [
            records,
            list(map(_get_file_signature, image_sources)),
            self.config.validator,
            self.config.recipe.inputs,
            *self.config.describe_plugins(),
        ]
        cache_key = compute_checksum(repr([_describe_environment(), *key_inputs]).encode())
        return self.run_cached(
            "examined", chunk_index, cache_key, lambda: self._validate_records(chunk_index, records)
        )

    def _validate_records(
        self, chunk_index: int, records: Sequence[AnnotatedImage]
    ) -> tuple[IngestStatistics, Images, str]:
        """Validate `records`, and save the chunk's rows, thumbnails and review sheets."""
        stats = IngestStatistics()
        hasher = hashlib.sha256()
        rows = []
        images = []
        thumbnails = []
        tiles = []
        for record in records:
            result = self.config.validator.validate_record(record)
            stats.add(result.statistics)
            sample = result.sample
            if sample is None:
                continue
            if (
                sample.target is not None
                and record.edited_target
                and not record.edited_target.is_curated
            ):
                tiles.append(render_tile(result, self.config.recipe.inputs, record.source_location))
            # A test image excludes its duplicates from training even if it has no usable region.
            if not (result.is_accepted or record.role == "test"):
                continue
            row = serialize_sample(sample) if result.is_accepted else None
            if row:
                hasher.update(repr((row["id"], row["labels"])).encode())
                hasher.update(row["source"] + (row["target"] or b""))
            assignment = _ROLE_ASSIGNMENTS[record.role]
            for is_target, pixels in ((False, sample.source), (True, sample.target)):
                if pixels is None:
                    continue
                thumbnail = create_thumbnail(pixels)
                image_row = None if is_target else row
                region_count = len(image_row["labels"]) if image_row else 0
                rows.append(image_row)
                thumbnails.append((record.source_location, thumbnail))
                perceptual_hash = compute_perceptual_hash(thumbnail)
                images.append((0, assignment, region_count, is_target, perceptual_hash))
        self.save_chunk_data("rows", chunk_index, rows)
        self.save_chunk_data("seen", chunk_index, thumbnails)
        sheets = map(render_sheet, batched(tiles, SHEET_TILES, strict=False))
        self.save_chunk_data("review", chunk_index, [encode_png(sheet) for sheet in sheets])
        return stats, np.array(images, IMAGE_DTYPE), hasher.hexdigest()

    def write_shards(
        self,
        chunk_index: int,
        dataset: Dataset,
        assignments: NDArray[Any],
        pair_counts: NDArray[Any],
    ) -> dict[Split, Shard]:
        """Write the chunk's shards and review sheets to `dataset`, and return the shards.

        `assignments` and `pair_counts` have shape (images,): each image's `SplitAssignment`, and
        the number of pairs to generate from it.
        """
        seed = self.config.recipe.data.seed
        inputs = self.config.recipe.inputs
        rows_by_split = defaultdict[Split, list[Row]](list)
        for row, assignment, pair_count in zip(
            self.load_chunk_data("rows", chunk_index), assignments, pair_counts, strict=True
        ):
            if row is None:
                continue
            if assignment == SplitAssignment.TEST:
                rows_by_split["test"].append(row)
            elif assignment == SplitAssignment.VALIDATION:
                rows_by_split["validation"].append(row)
            elif assignment == SplitAssignment.TRAIN:
                single_row = _remove_target(row)
                rows_by_split["singles"].append(single_row)
                if row["target"] is not None:
                    rows_by_split["pairs"].append(row)
                if pair_count:
                    sample = deserialize_sample(single_row)
                    generated_pairs = make_pairs(sample, range(pair_count), seed, inputs)
                    rows_by_split["pairs"] += map(serialize_sample, generated_pairs)
        for sheet_number, sheet_png in enumerate(self.load_chunk_data("review", chunk_index), 1):
            (dataset.review_directory / f"{chunk_index:05d}-{sheet_number:02d}.png").write_bytes(
                sheet_png
            )
        return {
            split: dataset.write_shard(split, chunk_index, rows)
            for split, rows in rows_by_split.items()
        }


@functools.cache
def _describe_environment() -> list[Any]:
    """Return what a record's result depends on besides the record: code, fonts and recognisers."""
    recognizers = Recognizers()
    recognizer_names = [recognizers.get_name(script) for script in SCRIPTS]
    return [version("stedit"), list_installed_fonts(), features.check("raqm"), recognizer_names]


def _get_file_signature(image_source: ImageSource) -> tuple[int, int, bool] | None:
    """Return the image file's size, mtime in ns and readability, for cache invalidation.

    Return None for embedded bytes, or if no candidate path is a file.
    """
    if isinstance(image_source, bytes):
        return None
    for candidate in image_source:
        with suppress(OSError, ValueError):
            file_info = candidate.filesystem.get_file_info(candidate.path)
            if file_info.is_file:
                return file_info.size, file_info.mtime_ns, os.access(candidate.path, os.R_OK)
    return None


def _remove_target(row: Row) -> Row:
    """Return `row` as a single image, whose target texts equal its source texts."""
    labels = [label | {"target_text": label["source_text"]} for label in row["labels"]]
    return row | {"target": None, "labels": labels}
