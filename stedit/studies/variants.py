"""A recipe and its variants, each evaluated with and without a named style."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stedit.config.loader import load_recipe
from stedit.config.schema import Recipe
from stedit.metrics.paired_differences import PairedDifference
from stedit.reporting.difference_tables import (
    build_difference_table,
    describe_interval_basis,
    dump_differences,
)
from stedit.reporting.plots import plot_bars
from stedit.reporting.study_report import Estimate, Gallery, StudyReport, Table, compute_estimates
from stedit.runs.registry import Labels
from stedit.runs.results import EvaluationResult
from stedit.studies.graph import Outcomes, StudyRun, collect_scores, compare_study_runs, get_lineage

BASE_VARIANT = "whole recipe"
_METRICS_BY_PROTOCOL = {
    "replace": ("accuracy", "ned", "ink_error"),
    "restyle": ("accuracy", "color_match", "font_match"),
}
_PROTOCOL_TITLES = {"replace": "Style-free", "restyle": "In a named colour and font"}


class Variants(NamedTuple):
    """The study's runs. `study_runs` lists all of them, each after its parent."""

    study_runs: list[StudyRun]
    final_runs: dict[str, list[StudyRun]]
    """For each variant, the final run of each seed."""


def design_study(
    recipe: Recipe, variant_overrides: Mapping[str, Sequence[str]], seed_count: int
) -> Variants:
    """Return the runs of `recipe` and of each variant, for `seed_count` consecutive seeds.

    `variant_overrides` maps a variant's name to its overrides.
    """
    variants = Variants([], {})
    for seed in range(recipe.seed, recipe.seed + seed_count):
        for variant, overrides in {BASE_VARIANT: (), **variant_overrides}.items():
            variant_recipe = load_recipe(recipe, [*overrides, f"seed={seed}"])
            title = f"{variant}, seed {seed}" if seed_count > 1 else variant
            parent = None
            for phase in variant_recipe.phases:
                run_title = title if phase == variant_recipe.phases[-1] else f"{title}, {phase}"
                labels: Labels = {"variant": variant, "seed": seed}
                study_run = StudyRun(run_title, variant_recipe, parent, labels)
                variants.study_runs.append(study_run)
                parent = study_run
            variants.final_runs.setdefault(variant, []).append(variants.study_runs[-1])
    return variants


def _compute_variant_estimates(
    variants: Variants, outcomes: Outcomes
) -> dict[str, dict[str, Estimate]]:
    return {
        variant: compute_estimates(collect_scores(study_runs, outcomes))
        for variant, study_runs in variants.final_runs.items()
    }


def _compare_with_base(
    variants: Variants, protocol: str, outcomes: Outcomes
) -> dict[str, dict[str, PairedDifference]]:
    """Return each other variant's differences from the whole recipe under `protocol`."""
    base_runs = variants.final_runs[BASE_VARIANT]
    metrics = ("score", *_METRICS_BY_PROTOCOL[protocol])
    return {
        variant: compare_study_runs(base_runs, study_runs, outcomes, metrics)
        for variant, study_runs in variants.final_runs.items()
        if variant != BASE_VARIANT
    }


def summarize_outcomes(
    variants: Variants, by_protocol: Mapping[str, Outcomes]
) -> list[dict[str, Any]]:
    """Return one record per variant for `--json`. A failed variant has no metrics."""
    estimates_by_protocol = {
        protocol: _compute_variant_estimates(variants, outcomes)
        for protocol, outcomes in by_protocol.items()
    }
    differences_by_protocol = {
        protocol: _compare_with_base(variants, protocol, outcomes)
        for protocol, outcomes in by_protocol.items()
    }
    records = []
    for variant, study_runs in variants.final_runs.items():
        runs = [by_protocol["replace"][study_run].run for study_run in study_runs]
        record: dict[str, Any] = {"variant": variant, "runs": [run.name for run in runs if run]}
        for protocol, estimates in estimates_by_protocol.items():
            record[protocol] = {
                name: estimate.value for name, estimate in estimates[variant].items()
            }
        record["differences"] = {
            protocol: dump_differences(differences.get(variant, {}))
            for protocol, differences in differences_by_protocol.items()
        }
        records.append(record)
    return records


def build_report(
    study: str,
    variants: Variants,
    by_protocol: Mapping[str, Outcomes],
    overlay: Mapping[str, EvaluationResult],
) -> StudyReport:
    """Return the study's report. `overlay` has the overlay baseline's scores per protocol."""
    seed_count = len(variants.final_runs[BASE_VARIANT])
    interval_basis = f"{seed_count} seeds" if seed_count > 1 else "the samples"
    note = f"Values in brackets are 95% confidence intervals over {interval_basis}."
    tables = []
    estimates = {}
    for protocol, outcomes in by_protocol.items():
        estimates[protocol] = _compute_variant_estimates(variants, outcomes)
        estimates_by_row = dict(estimates[protocol])
        if protocol in overlay:
            estimates_by_row["overlay"] = compute_estimates([overlay[protocol]])
        metric_names = _METRICS_BY_PROTOCOL[protocol]
        rows = [[title, *map(row.get, metric_names)] for title, row in estimates_by_row.items()]
        columns = ["variant", *metric_names]
        tables.append(Table(protocol, _PROTOCOL_TITLES[protocol], columns, rows, note))
    for protocol, outcomes in by_protocol.items():
        table = build_difference_table(
            f"differences-{protocol}",
            f"{_PROTOCOL_TITLES[protocol]}: differences from the {BASE_VARIANT}",
            BASE_VARIANT,
            _compare_with_base(variants, protocol, outcomes),
            describe_interval_basis(seed_count),
        )
        tables.append(table)
    groups = {
        variant: {
            _PROTOCOL_TITLES[protocol]: estimates[protocol][variant] for protocol in estimates
        }
        for variant in variants.final_runs
    }
    restyle_evaluations = {
        variant: by_protocol["restyle"][study_runs[0]].evaluation
        for variant, study_runs in variants.final_runs.items()
    }
    return StudyReport(
        study,
        [*tables, get_lineage(variants.study_runs, by_protocol["replace"])],
        {"variants": plot_bars(groups, _METRICS_BY_PROTOCOL["restyle"], "Protocol")},
        Gallery.from_evaluations(restyle_evaluations),
    )
