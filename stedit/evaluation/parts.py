"""The worker's side of an evaluation: editing and scoring one part, or reusing a stored one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from stedit.data.shards import Dataset, deserialize_sample
from stedit.errors import InputError
from stedit.evaluation.predictions import read_legibility
from stedit.evaluation.predictors import ImageDirectory, Predictor
from stedit.evaluation.protocols import EvaluationSample, build_evaluation_sample
from stedit.evaluation.saved_images import check_image_directory
from stedit.evaluation.scoring import (
    RankedExample,
    find_worst_examples,
    keep_worst_examples,
    score_predictions,
)
from stedit.evaluation.selection import ImageSelection, get_sample_names
from stedit.imaging.arrays import Pixels
from stedit.imaging.loading import encode_png
from stedit.metrics.image_quality import ImageOutcome
from stedit.ocr.recognizers import compute_recognizers_digest
from stedit.runs.code_version import get_code_version
from stedit.runs.results import METRICS_VERSION, EvaluationConfig, ExampleEdit
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel, compute_hash

_MAX_BATCH_BYTES = 4 << 20
"""Encoded source bytes per inference batch: many word crops, or a few full-size images."""


class ScoredPart(StrictModel):
    """The outcomes of the images of one part, and its candidates for the report's galleries."""

    images: list[ImageOutcome]
    examples: list[ExampleEdit]
    worst_examples: list[RankedExample]
    is_reused: bool = False
    """Whether it was read from the store instead of being computed."""


@dataclass(frozen=True)
class EvaluationFiles:
    """The files that a stored evaluation reads and writes, except for its scores."""

    digest: str
    """The result of `compute_evaluation_digest`."""
    parts_directory: StoragePath
    predictions_file: StoragePath
    image_directory: StoragePath | None = None
    """The directory in which to save the edited images."""
    legibility_file: StoragePath | None = None
    """Another predictor's predictions on the same images, which save OCR of the ground truth."""


def compute_evaluation_digest(
    predictor: Predictor, config: EvaluationConfig, fingerprint: str
) -> str:
    """Return a hash of everything that determines the outcomes, except another system's images."""
    return compute_hash(
        [
            get_code_version().source_digest,
            METRICS_VERSION,
            predictor.identity,
            config.compute_key(fingerprint),
            compute_recognizers_digest(config.recognisers),
        ]
    )


def build_name_table(predictor: Predictor, dataset: Dataset, config: EvaluationConfig) -> pa.Table:
    """Return each image's `name` by index and, for an `ImageDirectory`, its `file` name or null."""
    names = get_sample_names(dataset, config.split)
    files = {}
    if isinstance(predictor, ImageDirectory):
        files = ImageDirectory.from_directory(predictor.directory, names).files
    file_names = [files[name].name if name in files else None for name in names]
    return pa.table({"name": names, "file": pa.array(file_names, pa.string())})


@dataclass(frozen=True)
class PartScorer:
    """Scores the parts of `selection`. With `files`, it stores each one and reuses stored ones."""

    predictor: Predictor
    selection: ImageSelection
    config: EvaluationConfig
    gallery_size: int
    files: EvaluationFiles | None = None

    def get_part(self, part_index: int, name_table: pa.Table) -> ScoredPart:
        """Return the outcomes of one part. `name_table` is the result of `build_name_table`."""
        entries = name_table.take(self.selection.get_indices(part_index)).to_pylist()
        names = [entry["name"] for entry in entries]
        predictor = self.predictor
        if isinstance(predictor, ImageDirectory):
            directory = predictor.directory
            files = {entry["name"]: directory / entry["file"] for entry in entries if entry["file"]}
            predictor = replace(predictor, files=files)
        if self.files is None:
            return self._score_part(predictor, part_index, names)

        inputs = predictor.compute_checksums() if isinstance(predictor, ImageDirectory) else None
        digest = compute_hash([self.files.digest, inputs])
        part_file = self.files.parts_directory / f"{part_index:08d}-{digest}.json"
        with suppress(FileNotFoundError, InputError):
            part = part_file.read_record(ScoredPart)
            image_directory = self.files.image_directory
            if image_directory is None or _has_saved_images(part, image_directory):
                return part.model_copy(update={"is_reused": True})
        part = self._score_part(predictor, part_index, names)
        # A concurrent evaluation that has just finished may delete the directory.
        with suppress(FileNotFoundError):
            part_file.write_record(part)
        return part

    def _score_part(self, predictor: Predictor, part_index: int, names: list[str]) -> ScoredPart:
        indices = self.selection.get_indices(part_index)
        legible = self._read_legibility(indices)
        is_in_gallery = self.selection.get_positions(part_index).start < self.gallery_size
        example_limit = self.gallery_size if is_in_gallery else 0
        images: list[ImageOutcome] = []
        examples: list[ExampleEdit] = []
        worst_examples: list[RankedExample] = []
        for samples in self._iterate_batches(indices, names):
            predictions = predictor.predict(samples)
            self._save_images(samples, predictions)
            example_count = example_limit - len(examples)
            scored = score_predictions(samples, predictions, self.config, example_count, legible)
            images += scored.images
            examples += scored.examples
            candidates = find_worst_examples(samples, predictions, scored.images)
            worst_examples = keep_worst_examples(worst_examples + candidates)
        return ScoredPart(images=images, examples=examples, worst_examples=worst_examples)

    def _iterate_batches(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[list[EvaluationSample]]:
        rows = self.selection.read_rows(indices)
        batch_size = max(1, _MAX_BATCH_BYTES // max(len(row["source"]) for row in rows))
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            yield [
                build_evaluation_sample(deserialize_sample(row), self.config, name)
                for row, name in zip(rows[batch], names[batch], strict=True)
            ]

    def _read_legibility(self, indices: Sequence[int]) -> Iterator[bool] | None:
        if not (self.files and self.files.legibility_file):
            return None
        flags = read_legibility(self.files.legibility_file, indices)
        return iter(flags) if flags else None

    def _save_images(
        self, samples: Sequence[EvaluationSample], predictions: Sequence[Pixels | None]
    ) -> None:
        if not (self.files and self.files.image_directory):
            return
        directory = self.files.image_directory
        # Another evaluation may have claimed the directory while it was still empty.
        check_image_directory(directory, self.files.digest)
        for sample, prediction in zip(samples, predictions, strict=True):
            if prediction is not None:
                (directory / f"{sample.name}.png").write_bytes(encode_png(prediction))


def _has_saved_images(part: ScoredPart, directory: StoragePath) -> bool:
    """Return whether `directory` contains every image that was edited in `part`."""
    names = (image.name for image in part.images if not image.is_missing)
    return all((directory / f"{name}.png").exists() for name in names)
