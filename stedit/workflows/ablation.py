"""Ablation studies: those of a recipe's paper, or user-defined variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stedit.config.loader import DEFAULT_RECIPE, get_named_styles
from stedit.config.schema import Recipe
from stedit.errors import InputError
from stedit.estimation.cost import count_training_samples
from stedit.models.registry import get_model_spec
from stedit.runs.results import EvaluationConfig, EvaluationResult
from stedit.storage.path import StoragePath, open_store
from stedit.studies import ablation, variants
from stedit.studies.graph import Outcomes, get_study_name
from stedit.training.data_checks import check_data
from stedit.training.resolution import resolve_pretrain_spec
from stedit.training.run_identity import get_study_settings
from stedit.workflows.arguments import DatasetLike, Overrides, RecipeLike, StoreLike, resolve_recipe
from stedit.workflows.session import open_ray_session
from stedit.workflows.study import StudyResult, finish_study


@dataclass(frozen=True)
class _AblationConfig:
    store: StoragePath
    recipe: Recipe
    seed_count: int
    evaluation_config: EvaluationConfig
    name: str | None
    parallel: int | None
    address: str | None

    def get_study_name(self, *variant_overrides: dict[str, list[str]]) -> str:
        settings = get_study_settings(self.store, self.recipe)
        dataset = self.recipe.data.dataset
        identity = [settings, dataset, *variant_overrides, self.seed_count]
        return get_study_name("ablation", self.name, *identity, self.evaluation_config.model_dump())


def run_ablation(
    recipe: RecipeLike = DEFAULT_RECIPE,
    *,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    seeds: int = 1,
    vary: Sequence[str] = (),
    protocol: Literal["replace", "reconstruct"] = "replace",
    perceptual: bool = False,
    name: str | None = None,
    parallel: int | None = None,
    store: StoreLike = None,
    address: str | None = None,
) -> StudyResult:
    """Train and evaluate each run of the ablation study that is not already in the store.

    Args:
        seeds: The number of seeds to repeat the study with, for confidence intervals.
        vary: Variants to compare instead of the paper's, each as "KEY=VALUE ...".
        protocol: `replace` requests a new word; `reconstruct` requests the original word.
            Variants require `replace`, and are also evaluated under `restyle`.
        perceptual: Whether to compute FID and LPIPS too.
        name: The study's directory name and W&B group. Defaults to a hash of the settings.
        parallel: The maximum number of concurrent runs. Defaults to the cluster's capacity.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        The report's path, its tables, and `metrics` with `cells` and `findings`, or `variants`.
        A failed step is listed in `failed`, and stops only the steps that depend on it.

    Raises:
        InputError: An argument is invalid, or the settings, data or cluster allow no run.
    """
    if seeds < 1:
        raise InputError(f"seeds must be at least 1, not {seeds}")
    store = open_store(store)
    resolved_recipe = resolve_recipe(store, recipe, overrides, dataset)
    evaluation_config = EvaluationConfig(
        protocol=protocol, inception="torchvision" if perceptual else None
    )
    check_data(store, resolved_recipe, "test")
    resolve_pretrain_spec(store, resolved_recipe, None)  # Raises if the base model is missing.
    config = _AblationConfig(
        store, resolved_recipe, seeds, evaluation_config, name, parallel, address
    )
    variant_names = [vary] if isinstance(vary, str) else vary
    variant_overrides = {variant: variant.split() for variant in variant_names}
    if not variant_overrides:
        model_spec = get_model_spec(resolved_recipe.inputs, resolved_recipe.model)
        variant_overrides = model_spec.list_ablations()
    if not variant_overrides:
        return _run_grid(config)
    if protocol != "replace":
        raise InputError(
            f"variants are scored under replace and restyle: remove --protocol {protocol}"
        )
    return _run_variants(config, variant_overrides)


def _run_grid(config: _AblationConfig) -> StudyResult:
    store = config.store
    recipe = config.recipe
    for split in ("singles", "pairs"):
        check_data(store, recipe, split)
    name = config.get_study_name()
    pair_count = count_training_samples(store, recipe, "pairs")
    grid = ablation.design_study(recipe, pair_count, config.seed_count)
    study_runs = [
        study_run for seed_runs in zip(*grid.values(), strict=True) for study_run in seed_runs
    ]
    with open_ray_session(store, config.address, "ablation", many_runs=True):
        from stedit.distributed.evaluator import evaluate_baselines
        from stedit.distributed.study_runner import run_study

        # The grid compares prompts, so each model must get exactly those that it trained on.
        single_pass_config = config.evaluation_config.model_copy(update={"single_pass": True})
        outcomes = run_study(store, name, study_runs, single_pass_config, config.parallel)
        scores = [outcome.evaluation.scores for outcome in outcomes.values() if outcome.evaluation]
        baseline_scores = evaluate_baselines(store, recipe, scores[0]) if scores else {}
        findings = ablation.evaluate_claims(grid, outcomes)
        report = ablation.build_report(name, grid, outcomes, baseline_scores, findings)
        metrics = {
            "cells": ablation.list_cells(grid, outcomes),
            "findings": [finding.to_dict() for finding in findings],
        }
        return finish_study(store, recipe, report, outcomes, metrics)


def _run_variants(config: _AblationConfig, variant_overrides: dict[str, list[str]]) -> StudyResult:
    store = config.store
    recipe = config.recipe
    design = variants.design_study(recipe, variant_overrides, config.seed_count)
    name = config.get_study_name(variant_overrides)
    restyle_config = config.evaluation_config.model_copy(
        update={"protocol": "restyle", "looks": get_named_styles(recipe)}
    )
    with open_ray_session(store, config.address, "ablation", many_runs=True):
        from stedit.distributed.evaluator import evaluate_baselines
        from stedit.distributed.study_runner import run_study

        outcomes_by_protocol: dict[str, Outcomes] = {}
        overlay_scores: dict[str, EvaluationResult] = {}
        for evaluation_config in (config.evaluation_config, restyle_config):
            outcomes = run_study(store, name, design.study_runs, evaluation_config, config.parallel)
            outcomes_by_protocol[evaluation_config.protocol] = outcomes
            if evaluation := outcomes[design.final_runs[variants.BASE_VARIANT][0]].evaluation:
                baseline_scores = evaluate_baselines(store, recipe, evaluation.scores)
                overlay_scores[evaluation_config.protocol] = baseline_scores["overlay"]
        report = variants.build_report(name, design, outcomes_by_protocol, overlay_scores)
        merged_outcomes = {}
        for study_run, outcome in outcomes_by_protocol["replace"].items():
            restyle_error = outcomes_by_protocol["restyle"][study_run].error
            merged_outcomes[study_run] = outcome._replace(error=outcome.error or restyle_error)
        metrics = {"variants": variants.summarize_outcomes(design, outcomes_by_protocol)}
        return finish_study(store, recipe, report, merged_outcomes, metrics)
