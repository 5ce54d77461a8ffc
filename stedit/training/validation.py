"""Validation during training: the loss at fixed timesteps, and the scores of single-pass edits.

The workers share the samples and run the weights that they hold, so it needs no other GPU. The
inputs are encoded once, before the engine takes the memory. It uses no training generator.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import batched
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stedit.config.schema import Phase, Recipe
from stedit.console import logger
from stedit.data.shards import Dataset, Row, deserialize_sample
from stedit.estimation.memory import get_inference_batch_size
from stedit.evaluation.aggregation import aggregate_outcomes
from stedit.evaluation.protocols import EvaluationSample, build_evaluation_sample
from stedit.evaluation.scoring import ScoredPredictions, score_predictions
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import ConditioningImages
from stedit.imaging.redaction import redact_region
from stedit.inference.model_passes import Pipeline, generate_text, run_pipelines
from stedit.models.batch_encoder import BatchEncoder
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.model_card import ModelCard
from stedit.models.pixel_decoder import PixelDecoder
from stedit.models.sampling import SamplerInputs, encode_sampler_inputs, run_sampler
from stedit.runs.history import ValidationLog, ValidationResult
from stedit.runs.results import EvaluationConfig, ExampleEdit, MetricValues
from stedit.training.batches import (
    SAMPLE_ERRORS,
    TrainingExample,
    build_example,
    encode_examples,
    split_columns,
)
from stedit.training.engine import Engine
from stedit.training.losses import compute_sample_losses, sample_randomness
from stedit.training.weight_shards import swap_weights

TIMESTEPS = (0.1, 0.3, 0.5, 0.7, 0.9)
EXAMPLE_COUNT = 12
_CONFIG = EvaluationConfig(split="validation", single_pass=True)


class _ValidationSample(NamedTuple):
    row_index: int
    """Its index among the selected rows, which seeds its noise."""
    example: TrainingExample
    evaluation: EvaluationSample
    background: Pixels
    """The source without its text. Erasing takes longer than the rest of a small model's edit."""
    conditioning: ConditioningImages
    """The model's input for the edit of `evaluation`."""


class _EncodedBatch(NamedTuple):
    """Inputs on the CPU. Rows past the end of `samples` are padding."""

    samples: Sequence[EvaluationSample]
    backgrounds: Sequence[Pixels]
    loss_inputs: dict[str, Tensor]
    sampler_inputs: SamplerInputs
    color_matrices: Tensor


class _RankOutcome(NamedTuple):
    losses: list[list[float]]
    """For each sample, the loss at each of `TIMESTEPS`."""
    scored: ScoredPredictions | None
    """None if a generated image is not finite."""


class Validator:
    """This rank's part of up to `train.validation_samples` regions of the validation split.

    Create and use one on every rank.
    """

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        phase: Phase,
        card: ModelCard,
        encoders: FrozenEncoders,
    ) -> None:
        self._recipe = recipe
        self._phase = phase
        self._card = card
        self._decoder = PixelDecoder(encoders.codec, recipe.inputs)
        objective = recipe.get_phase_config(phase).objective
        self._objective = objective.model_copy(update={"region_weight": 1})
        samples = _keep_common_samples(list(self._read_samples(dataset, encoders)))
        self.sample_count = len(samples)
        # Under ZeRO-3 each forward pass is a collective operation, so all ranks need as many.
        rows_per_rank = math.ceil(len(samples) / dist.get_world_size())
        start = dist.get_rank() * rows_per_rank
        batch_size = get_inference_batch_size(card.model_spec)
        self._legible: list[bool] = []
        """Whether OCR reads each sample's ground truth, from the first validation."""
        self._batches = []
        for indices in batched(range(start, start + rows_per_rank), batch_size, strict=False):
            padded = [samples[index % len(samples)] for index in indices]
            sample_count = sum(index < len(samples) for index in indices)
            self._batches.append(self._encode_batch(padded, sample_count, encoders))

    @torch.no_grad()
    def validate_engine(self, engine: Engine) -> ValidationResult | None:
        """Validate the weights, or their average. Return None if the loss is not finite."""
        start_time = time.perf_counter()
        losses = []
        patches = []
        denoiser = engine.module
        ema = engine.ema
        with swap_weights(denoiser, ema.slices, engine.device) if ema else nullcontext():
            for batch in self._batches:
                losses += self._compute_losses(engine, batch)
            denoiser.eval()
            for batch in self._batches:
                patches += self._generate_patches(engine, batch)
            denoiser.train()
            if engine.zero_optimization_stage() == 3:
                # Without a backward pass, prefetches stay in flight, and block the next gather.
                engine.empty_partition_cache()
        outcomes = [_RankOutcome([], None)] * dist.get_world_size()
        dist.all_gather_object(outcomes, _RankOutcome(losses, self._score_patches(patches)))
        means = np.mean([row for outcome in outcomes for row in outcome.losses], axis=0).tolist()
        if not np.isfinite(means).all():
            return None
        scores, examples = _merge_scores([outcome.scored for outcome in outcomes])
        log = ValidationLog(
            step=engine.global_steps,
            loss=fmean(means),
            loss_by_timestep=dict(zip(map(str, TIMESTEPS), means, strict=True)),
            scores=scores,
            seconds=time.perf_counter() - start_time,
        )
        return ValidationResult(log, examples)

    def _read_samples(
        self, dataset: Dataset, encoders: FrozenEncoders
    ) -> Iterator[_ValidationSample]:
        """Yield the selected samples that the model can edit, each with one region."""
        phase_config = self._recipe.get_phase_config(self._phase)
        plain_config = phase_config.model_copy(update={"stretch": 0, "dropout": 0})
        model_spec = self._card.model_spec
        max_count = self._recipe.train.validation_samples
        rows = _split_regions(list(_read_spaced_rows(dataset, max_count)), max_count)
        for row_index, row in enumerate(rows):
            with suppress(*SAMPLE_ERRORS):
                sample = deserialize_sample(row)
                evaluation = build_evaluation_sample(sample, _CONFIG, sample.id)
                background = redact_region(evaluation.source, evaluation.edits[0].region).erased
                pass_inputs = next(self._start_edit(evaluation, background), None)
                if pass_inputs is None:
                    continue
                [conditioning] = pass_inputs.conditioning
                prompt = conditioning.text_prompt
                reason = model_spec.get_unsupported_reason(prompt.text)
                if reason or encoders.get_unsupported_reason(prompt):
                    continue
                example = build_example(sample, row_index, model_spec, plain_config)
                yield _ValidationSample(row_index, example, evaluation, background, conditioning)

    def _start_edit(self, sample: EvaluationSample, background: Pixels) -> Pipeline[Pixels]:
        """Return the pipeline of `edit_in_single_pass`, with a precomputed `background`."""
        return generate_text(sample.source, sample.edits, background, sample.seed, self._card)

    def _encode_batch(
        self, padded: Sequence[_ValidationSample], sample_count: int, encoders: FrozenEncoders
    ) -> _EncodedBatch:
        row_indices, examples, samples, backgrounds, conditioning = zip(*padded, strict=True)
        columns, _ = split_columns(encode_examples(examples, encoders, self._recipe, self._phase))
        loss_inputs = {name: torch.from_numpy(column) for name, column in columns.items()}
        loss_inputs |= sample_randomness(loss_inputs["target"], self._objective, 0, 0, row_indices)
        seeds = [sample.seed for sample in samples]
        encoder = BatchEncoder(conditioning, seeds, self._recipe.inputs, encoders)
        sources = [images.source for images in conditioning]
        sampler_inputs = encode_sampler_inputs(encoder, sources, self._card)
        return _EncodedBatch(
            samples[:sample_count],
            backgrounds[:sample_count],
            loss_inputs,
            sampler_inputs,
            encoder.get_color_matrices(),
        )

    def _compute_losses(self, engine: Engine, batch: _EncodedBatch) -> list[list[float]]:
        inputs = {name: tensor.to(engine.device) for name, tensor in batch.loss_inputs.items()}
        losses = []
        for timestep in TIMESTEPS:
            inputs["t"] = torch.full_like(inputs["t"], timestep)
            losses.append(
                compute_sample_losses(engine.module, inputs, self._objective, engine.module)
            )
        return torch.stack(losses, dim=1)[: len(batch.samples)].tolist()

    def _generate_patches(self, engine: Engine, batch: _EncodedBatch) -> list[Pixels]:
        denoiser = engine.module
        timesteps = denoiser.get_timesteps(self._card.sampler)
        tokens = run_sampler(
            denoiser.predict_velocity, batch.sampler_inputs, timesteps, self._card, engine.device
        )
        # One at a time: a VAE's activations would otherwise exceed those of a training step.
        return [
            self._decoder.decode_pixels(tokens[[row]], batch.color_matrices[[row]])[0].cpu().numpy()
            for row in range(len(batch.samples))
        ]

    def _score_patches(self, patches: list[Pixels]) -> ScoredPredictions | None:
        if not all(np.isfinite(patch).all() for patch in patches):
            return None
        samples = [sample for batch in self._batches for sample in batch.samples]
        backgrounds = [image for batch in self._batches for image in batch.backgrounds]
        try:
            pipelines = list(map(self._start_edit, samples, backgrounds, strict=True))
            images = run_pipelines(pipelines, lambda *_: patches, lambda _: None)
            legible = iter(self._legible) if self._legible else None
            scored = score_predictions(samples, images, _CONFIG, EXAMPLE_COUNT, legible)
        except Exception:  # A fault in a metric or in OCR must not end a long run.
            logger.exception("Scoring the validation images failed.")
            return None
        self._legible = [image.regions[0].is_ground_truth_recognized for image in scored.images]
        return scored


def _read_spaced_rows(dataset: Dataset, max_count: int) -> Iterator[Row]:
    """Yield evenly spaced rows of the validation split, which may be ordered by language."""
    groups = dataset.list_row_groups("validation")
    row_count = sum(group.row_count for group in groups)
    count = min(max_count, row_count)
    selected = np.arange(count) * row_count // count
    for group in groups:
        rows = selected[(selected >= 0) & (selected < group.row_count)].tolist()
        if rows:
            yield from group.read_rows(rows=rows)
        selected -= group.row_count


def _keep_common_samples(samples: list[_ValidationSample]) -> list[_ValidationSample]:
    """Return the samples that every rank can use: nodes may have different fonts."""
    rank_indices: list[set[int]] = [set()] * dist.get_world_size()
    dist.all_gather_object(rank_indices, {sample.row_index for sample in samples})
    common_indices = set.intersection(*rank_indices)
    return [sample for sample in samples if sample.row_index in common_indices]


def _split_regions(rows: Sequence[Row], max_count: int) -> list[Row]:
    """Return up to `max_count` rows of one label each: all first labels, then all second ones."""
    indices = sorted(
        (label_index, row_index)
        for row_index, row in enumerate(rows)
        for label_index in range(len(row["labels"]))
    )
    return [
        rows[row_index] | {"labels": [rows[row_index]["labels"][label_index]]}
        for label_index, row_index in indices[:max_count]
    ]


def _merge_scores(
    rank_scores: Sequence[ScoredPredictions | None],
) -> tuple[MetricValues | None, list[ExampleEdit]]:
    merged = ScoredPredictions([], [])
    for scored in rank_scores:
        if scored is None:
            return None, []
        merged.images.extend(scored.images)
        merged.examples.extend(scored.examples)
    result = aggregate_outcomes(merged.images, _CONFIG, dataset="", fingerprint="")
    scores = MetricValues(**{name: getattr(result, name) for name in MetricValues.model_fields})
    return scores, merged.examples[:EXAMPLE_COUNT]
