"""Whole training runs in a store, as the driver and workers do them but without Ray."""

from pathlib import Path

import torch.distributed as dist

from stedit.config.loader import load_recipe
from stedit.data.sampler import get_rank_batch_indices
from stedit.data.shards import Dataset
from stedit.models.factory import load_frozen_encoders
from stedit.models.model_card import read_card
from stedit.models.registry import get_model_spec
from stedit.storage.lease import Lease
from stedit.training.attempt import TrainingAttempt
from stedit.training.batches import encode_examples, read_examples
from stedit.training.resolution import resolve_pretrain_spec, resolve_spec_from_model
from stedit.training.run_spec import create_sampler
from stedit.training.worker import run_attempt
from tests.support import get_small_diffste_overrides, load_small_recipe

SHORT = "train.steps=6 train.batch_size=4 train.log_every=1 train.checkpoint_every=3"


def load_short_recipe(settings, dataset=None, base=None):
    """Return the recipe named first in `settings` for six steps, with the overrides after it."""
    name, *overrides = settings.split()
    overrides = [*SHORT.split(), "train.learning_rate=1e-3", *overrides]
    if dataset:
        overrides.append(f"data.dataset={dataset.directory}")
    if name in ("paper", "lora"):
        return load_small_recipe(name, base, *overrides)
    sizes = get_small_diffste_overrides(base) if name == "diffste" else []
    return load_recipe(name, [*sizes, *overrides])


def train_spec(spec, end_step=None):
    """Train `spec`'s run on this rank, and return the events. `end_step` stops it early."""
    run = spec.run
    dataset = Dataset.find(run.store, spec.recipe.data.dataset)
    record = spec.build_record(dataset, dataset)
    dist.barrier()
    checkpoints = [None]
    if dist.get_rank() == 0:
        spec.save_record(record)
        checkpoints = [spec.prepare_checkpoints()]
    dist.broadcast_object_list(checkpoints)
    groups = dataset.list_row_groups(spec.recipe.get_phase_config(spec.phase).split)
    sampler = create_sampler(groups, record)

    def stream_batches(recipe, steps):
        train = recipe.train
        indices = get_rank_batch_indices(dist.get_rank(), train.workers, train.batch_size)
        model_spec = get_model_spec(recipe.inputs, recipe.model)
        encoders = load_frozen_encoders(model_spec, train.device, train.precision)
        for examples in read_examples(sampler, steps, indices, recipe, spec.phase):
            yield encode_examples(examples, encoders, recipe, spec.phase)

    model_directory = run.store / f"{run.name}-{end_step}" if end_step else run.model_directory
    attempt = TrainingAttempt(
        spec,
        sampler,
        dataset,
        Lease(run.directory / "lease", 0),
        checkpoints[0],
        end_step or spec.recipe.get_step_count(spec.phase),
        model_directory,
    )
    events = []
    run_attempt(attempt, stream_batches, events.append, Path(run.store.path, "staging"))
    dist.barrier()
    return events


def train_run(store, name, recipe, end_step=None):
    """Pretrain the run `name`, and return the events."""
    return train_spec(resolve_pretrain_spec(store, recipe, name), end_step)


def resolve_branch(store, name, model, settings="", phase="pretrain", **options):
    return resolve_spec_from_model(store, phase, None, settings.split(), name, model, **options)


def read_digest(store, name):
    """Return the hash of the weights of the finished run `name`."""
    return read_card(store / "runs" / name / "model").digest


def select_events(events, event_type):
    return [event for event in events if isinstance(event, event_type)]
