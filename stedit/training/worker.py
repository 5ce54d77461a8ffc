"""One rank's part of a training attempt: resume, train, validate and export, without Ray."""

import gc
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import torch
import torch.distributed as dist

from stedit.config.schema import Recipe
from stedit.errors import RunError
from stedit.models.factory import create_initial_weights, load_frozen_encoders, read_stored_weights
from stedit.models.model_card import ModelCard, read_card, read_run_card
from stedit.models.pixel_decoder import PixelDecoder
from stedit.models.state_dict import Weights
from stedit.runs.history import ValidationLog
from stedit.training.attempt import Event, TrainingAttempt, TrainingStarted
from stedit.training.batches import Columns
from stedit.training.checkpoint_loader import resume_engine
from stedit.training.checkpoint_writer import AsyncCheckpointWriter
from stedit.training.engine import Engine
from stedit.training.exporting import train_and_export
from stedit.training.loop import TrainingCallbacks, run_steps
from stedit.training.run_spec import RunSpec
from stedit.training.validation import Validator


def run_attempt(
    attempt: TrainingAttempt,
    stream_batches: Callable[[Recipe, range], Iterator[Columns]],
    put_event: Callable[[Event], None],
    staging_directory: Path,
) -> None:
    """Resume from `attempt.checkpoints`, train up to `attempt.end_step`, and export the model.

    `stream_batches` yields this rank's batch for each step of a range. Each long wait ends at a
    barrier on the default process group, because DeepSpeed's own group times out after ten minutes.
    """
    spec = attempt.spec
    card = spec.get_or_create_card()
    recipe = spec.recipe.model_copy(update={"model": card.model, "seed": attempt.sampler.seed})
    weights = _read_start_weights(spec, card, recipe.seed)
    validator, decoder = _prepare_decoding(attempt, recipe, card)
    if recipe.model.base is not None:  # Free the text encoders before the engine allocates.
        gc.collect()
        torch.cuda.empty_cache()

    def send_event(event: Event) -> None:
        if dist.get_rank() == 0:
            put_event(event)

    engine = _start_engine(attempt, card, weights, staging_directory, send_event)
    send_event(TrainingStarted(engine.global_steps))
    checkpoint_writer = AsyncCheckpointWriter(
        engine,
        recipe.train,
        spec.run.checkpoint_directory,
        staging_directory,
        attempt.lease,
        send_event,
    )
    batches = stream_batches(recipe, range(engine.global_steps, attempt.end_step))
    batches = chain(list(islice(batches, 1)), batches)
    dist.barrier()
    callbacks = TrainingCallbacks(
        log=send_event,
        save=checkpoint_writer.save_checkpoint,
        warn=send_event,
        get_sample_names=attempt.sampler.read_sample_ids,
        report_replaced=cache(put_event),  # Once for each sample.
        check_uploads=checkpoint_writer.check_uploads,
        validate=partial(_validate_engine, validator, engine, send_event),
        record_validation=checkpoint_writer.record_validation,
    )
    run_loop = partial(
        run_steps, engine, batches, recipe, spec.phase, callbacks, attempt.end_step, decoder
    )
    train_and_export(
        run_loop, engine, checkpoint_writer, card, spec.run, attempt.model_directory, attempt.lease
    )


def _start_engine(
    attempt: TrainingAttempt,
    card: ModelCard,
    weights: Weights,
    staging_directory: Path,
    warn: Callable[[str], None],
) -> Engine:
    spec = attempt.spec
    branch = spec.branch
    weights_only = []
    if branch and branch.fresh_optimizer:
        weights_only = [entry for entry in attempt.checkpoints if entry.run_name != spec.run.name]
    engine = resume_engine(
        card.model_spec,
        weights,
        spec.recipe.train,
        attempt.checkpoints,
        staging_directory,
        warn,
        spec.fresh_optimizer,
        weights_only,
    )
    if branch and engine.global_steps < branch.source.step:
        raise RunError(f"the checkpoint of {branch.source.name} is corrupt, or has been deleted")
    return engine


def _validate_engine(
    validator: Validator | None, engine: Engine, send_event: Callable[[Event], None]
) -> ValidationLog | None:
    assert validator
    if not validator.sample_count:
        send_event("Skipped a validation: the model can edit none of the validation samples.")
        return None
    result = validator.validate_engine(engine)
    if result is None:
        send_event(f"The validation loss is not finite at step {engine.global_steps}.")
        return None
    send_event(result)
    return result.log


def _read_start_weights(spec: RunSpec, card: ModelCard, seed: int) -> Weights:
    """Return the weights at step 0. A checkpoint replaces all but those of a LoRA's base."""
    if spec.branch:
        read_run_card(spec.branch.source.run).with_base(card.model.base).verify_base()
    if spec.parent is None:
        return create_initial_weights(card.model_spec, seed)
    read_card(spec.parent).with_base(card.model.base).verify_base()
    return read_stored_weights(card.model_spec, spec.parent)


def _prepare_decoding(
    attempt: TrainingAttempt, recipe: Recipe, card: ModelCard
) -> tuple[Validator | None, PixelDecoder | None]:
    """Return the validator and the loss plug-ins' decoder, if this attempt needs either."""
    train = recipe.train
    phase = attempt.spec.phase
    has_validation = 0 < (train.validate_every or 0) <= attempt.end_step
    if not (has_validation or recipe.plugins.losses):
        return None, None
    encoders = load_frozen_encoders(card.model_spec, train.device, train.precision)
    decoder = PixelDecoder(encoders.codec, recipe.inputs)
    if not has_validation:
        return None, decoder
    return Validator(attempt.validation_data, recipe, phase, card, encoders), decoder
