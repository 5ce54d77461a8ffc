"""Conversion of samples to training batches. It runs in Ray Data, so it imports no denoiser."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from stedit.config.schema import Phase, PhaseConfig, Recipe
from stedit.data.augmentation import augment_sample
from stedit.data.mask_augmentation import stretch_mask
from stedit.data.sample import Sample
from stedit.data.sampler import GlobalBatchSampler, derive_seeds
from stedit.data.shards import Row
from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import ConditioningImages, TextPrompt, build_conditioning_images
from stedit.models.batch_encoder import BatchEncoder
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.registry import get_model_spec
from stedit.models.spec import ModelSpec

type Columns = dict[str, NDArray[Any]]
"""A batch in Ray Data's format: a `Condition`'s fields, `target`, and `source` for the bridge."""
_TRANSFER_DTYPES = {torch.float32: torch.float16, torch.bool: torch.uint8}
COLOR_COLUMN = "color_matrices"
"""Name of the column that loss plug-ins need to decode pixels."""
_REPLACED_COLUMN = "replaced"
"""Name of an extra column that holds a JSON list of `UnusableSample`s."""
_MAX_SUBSTITUTES = 32
SAMPLE_ERRORS = (InputError, cv2.error, np.linalg.LinAlgError)


class UnusableSample(NamedTuple):
    sample_id: str
    reason: str


class TrainingExample(NamedTuple):
    """One training sample as images, before encoding."""

    conditioning: ConditioningImages
    target: Pixels
    seed: int
    replaced: UnusableSample | None = None
    """The unusable sample that this one replaces in the batch."""


def build_example(
    sample: Sample, seed: int, model_spec: ModelSpec, phase_config: PhaseConfig
) -> TrainingExample:
    """Return the model's input and target images for the first label of `sample`."""
    rng = Random(seed)
    inputs = model_spec.inputs
    edit = sample.create_edit(sample.labels[0], phase_config.prompts)
    image = sample.source
    if phase_config.stretch:
        other_polygons = [label.polygon for label in sample.labels[1:]]
        edit = stretch_mask(image, edit, other_polygons, rng, inputs, phase_config)
    conditioning = build_conditioning_images(image, edit, inputs, phase_config.prompts)
    # A sample whose text the model does not support is trained unconditionally.
    if rng.random() < phase_config.dropout or model_spec.get_unsupported_reason(edit.text):
        conditioning = replace(conditioning, text_prompt=TextPrompt())
    if sample.target is None:
        target = conditioning.source
    else:
        target = conditioning.window.render_view(sample.target)
    return TrainingExample(conditioning, target, seed)


def read_examples(
    sampler: GlobalBatchSampler, steps: range, batch_indices: range, recipe: Recipe, phase: Phase
) -> Iterator[list[TrainingExample]]:
    """Yield the examples at `batch_indices` for each of `steps`, replacing unusable samples.

    Raises:
        InputError: If `_MAX_SUBSTITUTES` consecutive random substitutes are unusable too.
    """
    phase_config = recipe.get_phase_config(phase)
    model_spec = get_model_spec(recipe.inputs, recipe.model)

    def read_example(row: Row, step: int, batch_index: int) -> TrainingExample:
        sample = sampler.decode_sample(row, step, batch_index)
        seed = derive_seeds(recipe.seed, step, batch_index).encoder
        sample = augment_sample(sample, Random(f"{seed}/augment"), recipe)
        return build_example(sample, seed, model_spec, phase_config)

    def build_or_replace(row: Row, step: int, batch_index: int) -> TrainingExample:
        try:
            return read_example(row, step, batch_index)
        except SAMPLE_ERRORS as error:
            unusable = UnusableSample(row["id"], str(error).strip())
        for substitute in islice(sampler.iterate_substitutes(step, batch_index), _MAX_SUBSTITUTES):
            with suppress(*SAMPLE_ERRORS):
                return read_example(substitute, step, batch_index)._replace(replaced=unusable)
        raise InputError(
            f"sample {unusable.sample_id} cannot be used ({unusable.reason}), and neither can "
            f"{_MAX_SUBSTITUTES} randomly sampled substitutes"
        )

    for step, rows in zip(steps, sampler.read_rows(steps, batch_indices), strict=True):
        yield [
            build_or_replace(row, step, batch_index)
            for batch_index, row in zip(batch_indices, rows, strict=True)
        ]


def encode_examples(
    examples: Sequence[TrainingExample], encoders: FrozenEncoders, recipe: Recipe, phase: Phase
) -> Columns:
    """Encode `examples` to columns; `target` and `source` have shape (batch, tokens, channels)."""
    batch, targets, seeds, replaced = zip(*examples, strict=True)
    encoder = BatchEncoder(batch, seeds, recipe.inputs, encoders)
    tensors = encoder.encode_condition()._asdict() | {"target": encoder.encode_scenes(targets)}
    if recipe.get_phase_config(phase).objective.kind == "bridge":
        tensors["source"] = encoder.encode_scenes([conditioning.source for conditioning in batch])
    if recipe.plugins.losses:
        tensors[COLOR_COLUMN] = encoder.get_color_matrices()
    # Half precision halves the transfer size; its rounding error is far below the codec's.
    columns = {
        name: tensor.to(_TRANSFER_DTYPES.get(tensor.dtype, tensor.dtype)).numpy()
        for name, tensor in tensors.items()
    }
    unusable_samples = [sample for sample in replaced if sample is not None]
    return columns | {_REPLACED_COLUMN: np.array(json.dumps(unusable_samples))}


def split_columns(columns: Columns) -> tuple[Columns, list[UnusableSample]]:
    """Return a batch's numeric columns, and the samples that were replaced in it."""
    numeric = {name: column for name, column in columns.items() if name != _REPLACED_COLUMN}
    entries = json.loads(str(columns.get(_REPLACED_COLUMN, "[]")))
    return numeric, [UnusableSample(*entry) for entry in entries]
