"""A comparison of systems: paired differences, scores, differing settings and example edits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stedit.config.loader import flatten_settings
from stedit.metrics.paired_differences import (
    PairedDifference,
    compare_predictions,
    read_predictions,
)
from stedit.reporting.difference_tables import build_difference_table, describe_interval_basis
from stedit.reporting.plots import plot_lines
from stedit.reporting.study_report import Gallery, StudyReport, Table, compute_estimates
from stedit.runs.registry import Run, RunStep
from stedit.runs.results import METRICS, Evaluation, EvaluationResult
from stedit.storage.record import compute_hash
from stedit.studies.systems import System


class ScoredSystem(NamedTuple):
    """One evaluation of a system."""

    system: System
    evaluation: Evaluation

    @property
    def scores(self) -> EvaluationResult:
        return self.evaluation.scores

    @property
    def label(self) -> str:
        return self.system.get_label(self.scores)


type EvaluationGroups = Mapping[str, Sequence[ScoredSystem]]
"""The comparable evaluations, by the name of their score table."""


@dataclass(frozen=True)
class PairedComparison:
    """The differences of `system` from `reference` on one evaluation that they share."""

    evaluation: str
    """The name of the table with both systems' scores."""
    dataset: str
    split: str
    title: str
    """The protocol or preset, and any other settings."""
    images: int
    reference: str
    system: str
    metrics: dict[str, PairedDifference]
    """`system` minus `reference`, by metric name."""


def group_evaluations(systems: Sequence[System]) -> EvaluationGroups:
    """Group the stored evaluations of `systems` by comparability, largest group first.

    A group keeps the order of `systems`. A system's default sampling settings come first.
    """
    by_key = defaultdict[str, list[ScoredSystem]](list)
    for system in systems:
        entries = [ScoredSystem(system, entry) for entry in system.results.list_evaluations()]
        for entry in sorted(entries, key=lambda entry: entry.label):
            by_key[entry.scores.comparison_key].append(entry)
    groups: dict[str, list[ScoredSystem]] = {}
    for comparison_key in sorted(by_key, key=lambda key: (-len(by_key[key]), key)):
        key = by_key[comparison_key][0].scores.key
        groups[comparison_key if key in groups else key] = by_key[comparison_key]
    return groups


def compare_with_reference(reference: System, groups: EvaluationGroups) -> list[PairedComparison]:
    """Return each other entry's differences from `reference`, where both have predictions."""
    comparisons = []
    for name, (first, *others) in groups.items():
        if first.system != reference or not others:
            continue
        scores = first.scores
        reference_predictions = read_predictions(reference.results, scores)
        for other in others:
            predictions = read_predictions(other.system.results, other.scores)
            if metrics := compare_predictions([(reference_predictions, predictions)]):
                comparison = PairedComparison(
                    evaluation=name,
                    dataset=scores.dataset,
                    split=scores.setup.split,
                    title=scores.setup.title,
                    images=scores.images,
                    reference=first.label,
                    system=other.label,
                    metrics=metrics,
                )
                comparisons.append(comparison)
    return comparisons


def build_comparison_report(
    systems: Sequence[System],
    groups: EvaluationGroups,
    comparisons: Sequence[PairedComparison],
    notices: Sequence[str],
) -> StudyReport:
    """Return a report with a difference table and a score table per group, and the settings."""
    tables = []
    for name, group in groups.items():
        if group_comparisons := [entry for entry in comparisons if entry.evaluation == name]:
            tables.append(_build_difference_table(group_comparisons))
        tables.append(_build_score_table(name, group))
    runs = {system.name: system.run for system in systems if system.run}
    tables.append(_build_settings_table(runs))
    losses = {system.name: points for system in systems if (points := _read_losses(system))}
    gallery_group = next(iter(groups.values()), [])
    return StudyReport(
        f"comparison-{compute_hash([system.name for system in systems])}",
        tables,
        {"loss": plot_lines(losses, "Step", "Loss")} if losses else {},
        Gallery.from_evaluations({entry.label: entry.evaluation for entry in gallery_group}),
        notices,
    )


def _build_difference_table(comparisons: Sequence[PairedComparison]) -> Table:
    """Return the table of `comparisons`, which are all on one evaluation."""
    first = comparisons[0]
    return build_difference_table(
        f"differences-{first.evaluation}",
        f"Differences from {first.reference}: {first.dataset}, {first.split}, {first.title}",
        first.reference,
        {comparison.system: comparison.metrics for comparison in comparisons},
        f"{describe_interval_basis(seed_count=1)} Images: {first.images}.",
    )


def _build_score_table(name: str, group: Sequence[ScoredSystem]) -> Table:
    rows = []
    for entry in group:
        estimates = compute_estimates([entry.scores])
        rows.append([entry.label, *map(estimates.get, METRICS), entry.scores.score])
    scores = group[0].scores
    title = f"{scores.dataset}, {scores.setup.split}, {scores.setup.title}"
    return Table(name, title, ["run", *METRICS, "score"], rows)


def _build_settings_table(runs: Mapping[str, Run]) -> Table:
    settings = list(map(_flatten_run_settings, runs.values()))
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings)
    rows = [
        [key, *(str(values[key]) if key in values else None for values in settings)]
        for key in keys
        if any(values.get(key) != settings[0].get(key) for values in settings)
    ]
    return Table("settings", "Settings that differ", ["key", *runs], rows)


def _read_losses(system: System) -> list[tuple[int, float]]:
    """Return the logged (step, loss) pairs that led to the system's weights."""
    logs = system.run.read_step_logs() if system.run else []
    if isinstance(system.results, RunStep):
        logs = [log for log in logs if log.step <= system.results.step]
    return [(log.step, log.loss) for log in logs]


def _flatten_run_settings(run: Run) -> dict[str, Any]:
    record = run.read_record()
    shared_settings = record.recipe.model_dump(mode="json", exclude={"pretrain", "cooldown"})
    phase_settings = record.recipe.get_phase_config(record.phase).model_dump(
        exclude={"steps", "epochs"}
    )
    lineage = {"phase": record.phase, "start": record.parent_name, "dataset": record.dataset}
    tree = lineage | shared_settings | phase_settings
    return dict(flatten_settings(tree))
