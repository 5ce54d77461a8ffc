"""Hyperparameter search over a recipe's keys, with Ray Tune."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stedit.config.loader import (
    DEFAULT_RECIPE,
    diff_settings,
    format_overrides,
    format_recipe_file,
    load_recipe,
)
from stedit.config.schema import PluginsConfig, Recipe
from stedit.errors import InputError, RunError
from stedit.models.model_card import read_card
from stedit.models.model_lookup import find_model
from stedit.reporting.study_report import Table
from stedit.runs.registry import BEST, Run, find_model_run, resolve_location
from stedit.storage.lease import acquire_lease
from stedit.storage.path import StoragePath, open_store
from stedit.studies.graph import get_study_directory, get_study_name
from stedit.studies.search_space import Sweep, SweepState, Trial, apply_overrides, build_report
from stedit.studies.sweep_comparison import BaselineComparison, compare_with_baseline
from stedit.training.data_checks import check_data, check_data_overrides
from stedit.training.resolution import (
    read_model_recipe,
    resolve_cooldown_spec,
    resolve_pretrain_spec,
)
from stedit.training.run_identity import compute_plugin_digests, get_study_settings
from stedit.workflows.arguments import (
    DatasetLike,
    ModelLike,
    Overrides,
    RecipeLike,
    StoreLike,
    collect_overrides,
    format_model,
)
from stedit.workflows.session import open_ray_session
from stedit.workflows.study import publish_report


@dataclass(frozen=True)
class SweepResult:
    study: str
    report: StoragePath
    table: Table
    trials: list[Trial]
    best_trial: Trial
    run: str
    """The name of the run with the best trial's weights and sampler."""
    model: StoragePath
    recipe: StoragePath
    """A recipe file with the best trial's settings."""
    comparison: BaselineComparison
    """The best trial's paired differences from the trial with the recipe's own values."""


def run_sweep(
    file: str | Path,
    *,
    recipe: RecipeLike | None = None,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    model: ModelLike | None = None,
    trials: int | None = None,
    name: str | None = None,
    parallel: int | None = None,
    store: StoreLike = None,
    address: str | None = None,
) -> SweepResult:
    """Run the trials of a search space. Repeat the call to resume or to extend the sweep.

    Args:
        file: The search space, as a YAML file.
        recipe: Defaults to the recipe in `file`, else the one that trained `model`, else `nano`.
        model: For a sampling sweep, the run to sample from (default `best`). For a cooldown
            sweep, the model to start from (default: the recipe's pretraining run).
        trials: The number of trials. Defaults to the number in `file`.
        name: The study's directory name and W&B group. Defaults to a hash of the settings.
        parallel: The maximum number of concurrent trials. Defaults to the cluster's capacity.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        All trials, the report's path, and the best trial with its run, model and recipe file.

    Raises:
        InputError: The search space is incompatible with `recipe` or `model`, or a sweep called
            `name` exists with other settings.
        RunError: No trial finishes.
    """
    store = open_store(store)
    search_space = Sweep.from_file(Path(file))
    search_space = search_space.model_copy(update={"trials": trials or search_space.trials})
    override_list = collect_overrides(store, overrides, dataset)
    start_model = _find_start_model(store, search_space, recipe, model)
    resolved_recipe = _resolve_recipe(store, search_space, recipe, start_model, override_list)
    search_space.validate_space(resolved_recipe, Path(file), has_start=start_model is not None)
    identity = search_space.model_dump(mode="json", exclude={"trials", "recipe", "overrides"})
    identity["start"] = read_card(start_model).digest if start_model else None
    identity_recipe = resolved_recipe
    if search_space.phase == "sampling":  # It trains nothing, so it must not import plug-ins.
        identity_recipe = resolved_recipe.model_copy(update={"plugins": PluginsConfig()})
    identity["recipe"] = get_study_settings(store, identity_recipe)
    if plugin_digests := _compute_space_digests(search_space, resolved_recipe):
        identity["plugin_source"] = plugin_digests
    name = get_study_name("sweep", name, identity)
    directory = get_study_directory(store, name)
    with acquire_lease(directory, f"sweep {name!r}"):
        state = _read_state(directory, identity)
        with open_ray_session(store, address, "sweep", many_runs=True):
            from stedit.distributed.dataset_writer import (
                prepare_recipe_dataset,
                prepare_validation_data,
            )
            from stedit.distributed.sweep_trials import SweepContext
            from stedit.distributed.tuner import run_trials

            prepared_dataset = prepare_recipe_dataset(store, resolved_recipe)
            validation_set = prepare_validation_data(store, resolved_recipe, prepared_dataset)
            context = SweepContext(
                store, name, search_space, resolved_recipe, start_model, validation_set
            )
            state = run_trials(context, state, parallel)
            best_run = context.promote_best_trial(state.best_trial) if state.best_trial else None
            examples = context.get_example_edits(state, best_run)
            study_report = build_report(name, search_space, state, examples)
            comparison = compare_with_baseline(
                store,
                search_space,
                state,
                resolved_recipe,
                best_run=best_run,
                start_run=find_model_run(store, start_model) if start_model else None,
                fingerprint=validation_set.compute_fingerprint("validation"),
            )
            study_report = comparison.add_to_report(study_report)
            report_path = publish_report(store, study_report, resolved_recipe)
    if state.best_trial is None or best_run is None:
        reasons = "; ".join({trial.error for trial in state.trials if trial.error})
        raise RunError(f"no trial finished: {reasons}\nRepeat the command to retry them.")
    best_recipe = apply_overrides(resolved_recipe, state.best_trial.values)
    return SweepResult(
        study=name,
        report=report_path,
        table=study_report.tables[0],
        trials=state.trials,
        best_trial=state.best_trial,
        run=best_run.name,
        model=best_run.model_directory,
        recipe=_write_best_recipe(directory, best_recipe, best_run),
        comparison=comparison,
    )


def _find_start_model(
    store: StoragePath, search_space: Sweep, recipe: RecipeLike | None, model: ModelLike | None
) -> StoragePath | None:
    """Return the directory of the model that the trials start from, or None."""
    if model and search_space.phase == "pretrain":
        raise InputError(
            f"a pretrain sweep does not start from a model: remove --model {format_model(model)}"
        )
    if search_space.phase != "sampling":
        return find_model(store, format_model(model)) if model else None
    start_model = find_model(store, format_model(model or BEST))
    run = find_model_run(store, start_model)
    if recipe or search_space.recipe or run is None:
        raise InputError(
            "a sampling sweep takes a run of this store as --model, and no recipe; "
            f"got {'a recipe' if run else f'the model {start_model}'}"
        )
    source = run.read_record().sampled_from
    # If `best` is an earlier sweep's result, start from its source, to get the same sweep again.
    return resolve_location(store, source) if source and not model else start_model


def _resolve_recipe(
    store: StoragePath,
    search_space: Sweep,
    recipe: RecipeLike | None,
    start_model: StoragePath | None,
    overrides: list[str],
) -> Recipe:
    """Return the recipe that the trials override. Raise `InputError` if it cannot be trained."""
    default_recipe = read_model_recipe(store, start_model) if start_model else DEFAULT_RECIPE
    override_list = [*format_overrides(search_space.overrides), *overrides]
    recipe_source = str(recipe) if recipe else search_space.recipe
    resolved_recipe = load_recipe(recipe_source or default_recipe, override_list)
    check_data_overrides(store, resolved_recipe, overrides)
    if search_space.phase == "cooldown":
        check_data(store, resolved_recipe, resolved_recipe.get_phase_config("cooldown").split)
    if start_model is None:
        resolve_pretrain_spec(store, resolved_recipe, None)
    elif search_space.phase == "cooldown":
        resolve_cooldown_spec(store, resolved_recipe, (), None, str(start_model))
    return resolved_recipe


def _compute_space_digests(search_space: Sweep, recipe: Recipe) -> dict[str, str]:
    """Return a hash of the source of each plug-in that is a choice of `search_space`."""
    digests: dict[str, str] = {}
    for key, value_range in search_space.space.items():
        if key.startswith("plugins"):
            for choice in value_range.boundary_values:
                digests |= compute_plugin_digests(apply_overrides(recipe, {key: choice}))
    return digests


def _read_state(directory: StoragePath, identity: dict[str, Any]) -> SweepState:
    """Return the stored or a new state. Raise `InputError` if `identity` has changed."""
    file = SweepState.get_path(directory)
    if not file.exists():
        return SweepState(settings=identity)
    state = file.read_record(SweepState)
    if differences := diff_settings(state.settings, identity):
        raise InputError(
            f"sweep {directory.name!r} exists with other settings ({'; '.join(differences)}): "
            "choose another --name"
        )
    return state


def _write_best_recipe(directory: StoragePath, recipe: Recipe, run: Run) -> StoragePath:
    record = run.read_record()
    command = f"{record.phase} --recipe best.yaml"
    if record.parent:
        is_run = record.parent.startswith("runs/")
        parent = resolve_location(run.store, record.parent)
        command += f" --model {shlex.quote(str(record.parent_name if is_run else parent))}"
    comment = f"The best trial of {directory.name}. To train it: stedit {command}"
    file = directory / "best.yaml"
    file.write_bytes(format_recipe_file(recipe, comment).encode())
    return file
