"""Resolution and validation of a training command, before any cluster starts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stedit.config.loader import diff_settings, load_recipe
from stedit.config.schema import Phase, Recipe
from stedit.errors import InputError
from stedit.estimation.cost import count_training_samples
from stedit.models.model_card import ModelCard, read_card, read_run_card
from stedit.models.model_lookup import find_model, parse_run_step
from stedit.models.registry import get_model_spec
from stedit.models.spec import check_extra
from stedit.runs.registry import (
    BEST,
    Run,
    RunRecord,
    RunStep,
    find_model_run,
    find_model_step,
    read_run_records,
    resolve_location,
)
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash
from stedit.training.branching import Branch
from stedit.training.data_checks import check_data, check_data_overrides, check_texts_supported
from stedit.training.run_identity import (
    RECIPE_SPLITS,
    compute_data_digest,
    compute_plugin_digests,
    get_run_identity,
)
from stedit.training.run_spec import DATA_VERSION, RunSpec


def resolve_pretrain_spec(
    store: StoragePath, recipe: Recipe, name: str | None, fresh_optimizer: bool = False
) -> RunSpec:
    """Return the spec of a pretraining run from the recipe's initial weights."""
    return _resolve_run_spec(store, "pretrain", recipe, name, None, fresh_optimizer)


def resolve_cooldown_spec(
    store: StoragePath,
    recipe: str | Recipe | None,
    overrides: Sequence[str],
    name: str | None,
    start_model: str | None,
    fresh_optimizer: bool = False,
) -> RunSpec:
    """Return the spec of a cooldown from `start_model`, by default the latest pretraining run."""
    start_model = start_model or _find_default_start(store, name)
    return resolve_spec_from_model(
        store, "cooldown", recipe, overrides, name, start_model, fresh_optimizer
    )


def resolve_spec_from_model(
    store: StoragePath,
    phase: Phase,
    recipe: str | Recipe | None,
    overrides: Sequence[str],
    name: str | None,
    start_model: str,
    fresh_optimizer: bool = False,
) -> RunSpec:
    """Return the spec of a run that starts from `start_model`, by default with its recipe.

    From RUN@STEP of a run of the same `phase`, it is a branch. From any other model, it takes only
    the weights, and starts at step 0.
    """
    start_model = _freeze_best_step(store, start_model, name)
    run_step = parse_run_step(store, start_model)
    start: StoragePath | Branch
    if run_step and run_step.run.read_record().phase == phase:
        start = _resolve_branch(store, run_step, name, fresh_optimizer)
        card = read_run_card(run_step.run)
        loaded = load_recipe(recipe, overrides) if recipe else start.load_recipe(overrides)
    else:
        start = find_model(store, start_model)
        card = read_card(start)
        loaded = load_recipe(recipe or read_model_recipe(store, start), overrides)
    check_data_overrides(store, loaded, overrides)
    _check_compatible(card, loaded, start_model)
    return _resolve_run_spec(store, phase, loaded, name, start, fresh_optimizer)


def _freeze_best_step(store: StoragePath, start_model: str, name: str | None) -> str:
    """Return RUN@best as the step that the run `name` began from: the best step may have moved."""
    record = _find_run_record(store, name)
    origin = record.parent_name if record else None
    if origin and start_model == f"{origin.partition('@')[0]}@{BEST}":
        return origin
    return start_model


def _resolve_branch(
    store: StoragePath, source: RunStep, name: str | None, fresh_optimizer: bool
) -> Branch:
    if name == source.run.name:
        raise InputError(f"a branch of {source.name} is a new run: choose another --name")
    record = _find_run_record(store, name)
    if (
        name
        and record
        and record.branched_from
        and Run.from_name(store, name).get_checkpoint_step()
    ):
        # The branch is past its start, so `fresh_optimizer` now refers to its own checkpoint.
        fresh_optimizer = record.branched_from.fresh_optimizer
    return Branch.from_step(source, fresh_optimizer)


def _check_compatible(card: ModelCard, recipe: Recipe, model_name: str) -> None:
    """Raise `InputError` unless `recipe` has the network and the inputs of `card`."""
    if type(card.model) is not type(recipe.model):
        raise InputError(
            f"recipe {recipe.name} is incompatible with the model {model_name}: they differ in "
            "model family, or in having a pretrained base. Pass a compatible model with --model"
        )
    # The base may have moved; the workers check that its weights are the same.
    ignored_keys = {"model": {"base", "guidance", "training_guidance"}}
    dump_options: dict[str, Any] = {"include": {"inputs", "model"}, "exclude": ignored_keys}
    changes = diff_settings(card.model_dump(**dump_options), recipe.model_dump(**dump_options))
    if changes:
        raise InputError(
            f"the recipe is incompatible with the model {model_name}: {'; '.join(changes)}"
        )


def read_model_recipe(store: StoragePath, model: StoragePath) -> Recipe:
    """Return the recipe that trained `model`, or the closest built-in one if it has no run."""
    card = read_card(model)
    run_step = find_model_step(store, model)
    if run := run_step.run if run_step else find_model_run(store, model):
        recipe = load_recipe(run.read_record().recipe, ["train.steps=null"])
        # The card pins its base, and may be a variant with other sampling settings.
        return recipe.model_copy(update={"model": card.model, "sampler": card.sampler})
    name = card.model_spec.nearest_recipe
    settings = {"inputs": card.inputs, "model": card.model, "sampler": card.sampler}
    return load_recipe(name).model_copy(update=settings)


def check_run_phase(store: StoragePath, name: str | None, phase: Phase) -> None:
    """Raise `InputError` if the run `name` exists with another phase than `phase`."""
    record = _find_run_record(store, name)
    if record and record.phase != phase:
        raise InputError(f"run {name!r} is a {record.phase} run: choose another --name")


def _find_run_record(store: StoragePath, name: str | None) -> RunRecord | None:
    if not name:
        return None
    run = Run.from_name(store, name)
    return run.read_record() if run.exists() else None


def _find_default_start(store: StoragePath, name: str | None) -> str:
    """Return the model that the cooldown `name` began from, or else the latest pretraining's."""
    record = _find_run_record(store, name)
    if record and record.branched_from:
        return str(record.branched_from)
    if record and record.parent:
        return str(resolve_location(store, record.parent))
    records, _ = read_run_records(store)
    runs = [
        run
        for run, entry in records.items()
        if entry.phase == "pretrain" and entry.competes and entry.sampled_from is None
    ]
    if not runs:
        raise InputError(f"store {store} has no pretrained model: run `stedit pretrain` first")
    if not runs[-1].has_model():
        finished_names = [run.name for run in runs if run.has_model()]
        message = (
            f"the latest pretraining, {runs[-1].name}, has not finished or has no model: repeat "
            "its command to resume it"
        )
        if finished_names:
            message += f", or start from an earlier one with --model {finished_names[-1]}"
        raise InputError(message)
    return runs[-1].name


def _resolve_run_spec(
    store: StoragePath,
    phase: Phase,
    recipe: Recipe,
    name: str | None,
    start: StoragePath | Branch | None,
    fresh_optimizer: bool,
) -> RunSpec:
    parent = start if isinstance(start, StoragePath) else None
    branch = start if isinstance(start, Branch) else None
    check_run_phase(store, name, phase)
    split = recipe.get_phase_config(phase).split
    check_data(store, recipe, split)
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    model_spec.check_base(trained=parent is not None)
    check_texts_supported(store, recipe, split, model_spec)
    if recipe.train.optimizer == "adamw8bit":
        check_extra("train.optimizer=adamw8bit", "bitsandbytes")
    recipe = recipe.with_phase_length(phase, count_training_samples(store, recipe, split))
    parent_digest = None
    generation = 0
    if parent:
        parent_card = read_card(parent)
        parent_digest = parent_card.digest
        generation = parent_card.generation + 1
    elif branch:
        branch.check_recipe(recipe)
        parent_digest = branch.digest
        generation = branch.source_record.generation
    data_digests = {
        1: compute_data_digest(store, recipe, RECIPE_SPLITS),
        DATA_VERSION: compute_data_digest(store, recipe, [split]),
    }
    plugin_digests = compute_plugin_digests(recipe)
    data_digest = data_digests[DATA_VERSION]
    identity = get_run_identity(phase, recipe, parent_digest, data_digest, plugin_digests)
    spec = RunSpec(
        run=Run.from_name(store, name or f"{phase}-{compute_hash(identity)}"),
        phase=phase,
        recipe=recipe,
        parent=parent,
        parent_digest=parent_digest,
        generation=generation,
        branch=branch,
        data_digests=data_digests,
        plugin_digests=plugin_digests,
        fresh_optimizer=fresh_optimizer,
    )
    if name is None and not spec.run.exists():
        spec = replace(spec, run=_find_equivalent_run(store, spec) or spec.run)
    spec.check_resumable()
    return spec


def _find_equivalent_run(store: StoragePath, spec: RunSpec) -> Run | None:
    """Return a run with a default name and the identity of `spec`, whatever hash named it."""
    records, _ = read_run_records(store)
    matches = [
        run
        for run, record in records.items()
        if re.fullmatch(rf"{spec.phase}-[0-9a-f]{{8}}", run.name)
        and not spec.list_differences(record)
    ]

    def rank_match(run: Run) -> tuple[bool, bool]:
        return spec.has_same_evaluation(records[run]), run.is_finished()

    return max(matches, key=rank_match, default=None)
