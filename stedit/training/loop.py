"""The training loop. It takes batches and callbacks, and does not depend on Ray."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stedit.config.schema import Phase, Recipe, TrainConfig
from stedit.data.sampler import get_rank_batch_indices
from stedit.errors import InputError, RunError
from stedit.models.pixel_decoder import PixelDecoder
from stedit.runs.history import StepLog, ValidationLog
from stedit.training.batches import Columns, UnusableSample, split_columns
from stedit.training.callbacks import StepEvent, run_callbacks
from stedit.training.engine import Engine, has_finite_weights
from stedit.training.losses import LossFunction, sample_randomness
from stedit.training.throughput import StepMetrics, ThroughputMeter, measure_peak_memory

MAX_CONSECUTIVE_SKIPS = 5
"""Number of consecutive skipped steps at which training fails."""
MAX_REPLACED_FRACTION = 0.25
_MIN_SAMPLES_FOR_FRACTION = 256
_MAX_REPORTED_SAMPLES = 8


class TrainingCallbacks(NamedTuple):
    log: Callable[[StepLog], None] = lambda log: None
    save: Callable[[int, bool], object] = lambda step, required: None
    warn: Callable[[str], None] = lambda message: None
    get_sample_names: Callable[[int, Sequence[int]], list[str]] = lambda step, batch_indices: []
    """Returns the names of the samples at the given indices of a step's global batch."""
    report_replaced: Callable[[UnusableSample], None] = lambda sample: None
    """Called on the rank that read the sample."""
    check_uploads: Callable[[], None] = lambda: None
    """Called on every rank after each step but the last."""
    validate: Callable[[], ValidationLog | None] = lambda: None
    """Called on every rank after each validation step."""
    record_validation: Callable[[ValidationLog], bool] = lambda log: False
    """Returns whether the validation is the best so far. Its step then gets a checkpoint."""


def run_steps(
    engine: Engine,
    batches: Iterable[Columns],
    recipe: Recipe,
    phase: Phase,
    callbacks: TrainingCallbacks,
    end_step: int | None = None,
    decoder: PixelDecoder | None = None,
) -> None:
    """Train on this rank's `batches`, from the engine's step to `end_step`.

    By default, `end_step` is the last step of `phase`. Loss plug-ins need a `decoder`.
    """
    train = recipe.train
    total_steps = recipe.get_step_count(phase)
    meter = ThroughputMeter(engine.module.model_spec, train)
    loss_function = LossFunction(recipe, phase, decoder)
    end_step = end_step or total_steps
    skip_count = 0
    first_step = engine.global_steps
    replaced_total = 0
    for step, batch in zip(range(first_step, end_step), batches, strict=True):
        meter.record_batch_arrival()
        columns, replaced_samples = split_columns(batch)
        for sample in replaced_samples:
            callbacks.report_replaced(sample)
        learning_rate = compute_learning_rate(train, step, total_steps)
        completed_steps = step + 1
        is_last_step = completed_steps == end_step
        for group in engine.optimizer.param_groups:
            group["lr"] = learning_rate * group["pace"]
        rank_terms = _run_train_step(engine, columns, loss_function, recipe, phase)
        terms, replaced_count = _sum_over_ranks(rank_terms, len(replaced_samples))
        losses = terms.sum(0)
        meter.count_replaced(replaced_count)
        replaced_total += replaced_count
        _check_replaced_fraction(replaced_total, (completed_steps - first_step) * train.batch_size)

        # DeepSpeed skips a step whose gradient is not finite.
        skip_count = 0 if engine.was_step_applied() else skip_count + 1
        if skip_count:
            description = _describe_nonfinite_step(losses, step, callbacks)
            _check_skip_count(skip_count, is_last_step, description)
            callbacks.warn(f"Skipped a step: {description}.")
        elif engine.ema:
            engine.ema.update_average(completed_steps)

        validation = None
        if train.is_validation_step(completed_steps, total_steps):
            start_time = time.perf_counter()
            validation = callbacks.validate()
            meter.exclude_seconds(time.perf_counter() - start_time)
        event = StepEvent(
            step=completed_steps,
            total_steps=total_steps,
            rank=engine.global_rank,
            loss=float(losses.mean()),
            learning_rate=learning_rate,
            validation=validation,
            model=engine.module,
            extra=recipe.extra,
        )
        plugin_metrics = run_callbacks(recipe.plugins.callbacks, event)
        if not skip_count:
            loss_terms = dict(zip(loss_function.term_names, terms.mean(1).tolist(), strict=True))
            gradient_norm = _get_gradient_norm(engine)
            meter.record_step_end(
                StepMetrics(event.loss, loss_terms, gradient_norm, plugin_metrics)
            )

        is_best = validation is not None and callbacks.record_validation(validation)
        is_save_required = is_last_step or is_best
        is_checkpoint_due = completed_steps % train.checkpoint_every == 0
        should_save = is_save_required or (is_checkpoint_due and not skip_count)
        is_log_due = should_save or validation or completed_steps % train.log_every == 0
        if is_log_due and meter.has_steps:
            peak_bytes = measure_peak_memory(engine.device)
            callbacks.log(meter.flush_step_log(completed_steps, learning_rate, peak_bytes))
        if should_save:
            if not has_finite_weights(engine):
                raise RunError(
                    f"training diverged by step {completed_steps}: lower train.learning_rate"
                )
            callbacks.save(completed_steps, is_save_required)
        if not is_last_step:
            callbacks.check_uploads()
        meter.start_waiting()


def _run_train_step(
    engine: Engine, columns: Columns, loss_function: LossFunction, recipe: Recipe, phase: Phase
) -> Tensor:
    """Run one optimizer step, and return the loss terms, shape (terms, global batch).

    The entries of other ranks' samples are zero.
    """
    train = recipe.train
    step = engine.global_steps
    objective = recipe.get_phase_config(phase).objective
    batch_indices = get_rank_batch_indices(engine.global_rank, train.workers, train.batch_size)
    batch = {name: torch.tensor(column, device=engine.device) for name, column in columns.items()}
    batch |= sample_randomness(batch["target"], objective, recipe.seed, step, batch_indices)
    terms = torch.zeros(len(loss_function.term_names), train.batch_size, device=engine.device)
    for offset in range(0, len(batch_indices), train.effective_micro_batch_size):
        rows = slice(offset, offset + train.effective_micro_batch_size)
        micro_batch = {name: column[rows] for name, column in batch.items()}
        micro_terms = loss_function.compute_terms(engine, micro_batch, engine.module, step)
        terms[:, list(batch_indices[rows])] = micro_terms.detach()
        # An infinite L1 loss has a finite gradient. This factor is then NaN, and otherwise 1.
        nan_factor = 1 + 0 * micro_terms.detach().sum()
        engine.backward(micro_terms.sum(0).mean() * nan_factor)
        engine.step()
    return terms


def _sum_over_ranks(terms: Tensor, count: int) -> tuple[Tensor, int]:
    """Sum `terms` and `count` over all ranks in one all-reduce."""
    values = torch.cat([terms.flatten(), terms.new_full([1], count)])
    dist.all_reduce(values)
    return values[:-1].view_as(terms), int(values[-1])


def _get_gradient_norm(engine: Engine) -> float | None:
    """Return the last step's gradient norm, or None if `train.deepspeed` disables it."""
    norm = engine.get_global_grad_norm()
    return float(norm) if norm is not None and math.isfinite(norm) else None


def _check_skip_count(skip_count: int, is_last_step: bool, description: str) -> None:
    if skip_count == MAX_CONSECUTIVE_SKIPS or (skip_count > 1 and is_last_step):
        raise RunError(
            f"training diverged: {description}, as in the {skip_count - 1} before it. "
            "Check those samples, or start a run with a lower train.learning_rate"
        )


def _check_replaced_fraction(replaced_count: int, sample_count: int) -> None:
    if sample_count < _MIN_SAMPLES_FOR_FRACTION:
        return
    if replaced_count > MAX_REPLACED_FRACTION * sample_count:
        raise InputError(
            f"{replaced_count} of {sample_count} training samples cannot be used, and the limit is "
            f"{MAX_REPLACED_FRACTION:.0%}: fix the dataset, or the fonts of the cluster's nodes"
        )


def _describe_nonfinite_step(losses: Tensor, step: int, callbacks: TrainingCallbacks) -> str:
    nonfinite_indices = losses.isfinite().logical_not().nonzero().flatten().tolist()
    batch_indices = nonfinite_indices or range(len(losses))
    names = callbacks.get_sample_names(step, batch_indices[:_MAX_REPORTED_SAMPLES])
    omitted_count = len(batch_indices) - _MAX_REPORTED_SAMPLES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    quantity = "loss" if nonfinite_indices else "gradient"
    return f"the {quantity} is not finite at step {step + 1}, on {', '.join(names)}{suffix}"


def compute_learning_rate(train: TrainConfig, step: int, total_steps: int) -> float:
    """Return the learning rate at `step`: linear warmup, a constant phase, then a decay.

    `train.warmup` and `train.decay` are fractions of `total_steps`.
    """
    warmup_factor = (step + 1) / max(train.warmup * total_steps, 1)
    decay_factor = (total_steps - step) / max(train.decay * total_steps, 1)
    if train.schedule == "cosine":
        decay_factor = (1 - math.cos(math.pi * min(decay_factor, 1.0))) / 2
    return train.learning_rate * min(1.0, warmup_factor, decay_factor)
