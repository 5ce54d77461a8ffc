"""The paired test of a sweep's best trial against its baseline trial, the recipe's own values."""

from typing import NamedTuple

from stedit.config.schema import Recipe
from stedit.metrics.paired_differences import (
    PairedDifference,
    Predictions,
    compare_predictions,
    read_predictions,
)
from stedit.reporting.difference_tables import build_difference_table, describe_interval_basis
from stedit.reporting.study_report import StudyReport, Table
from stedit.runs.registry import Run
from stedit.runs.results import VALIDATION
from stedit.storage.path import StoragePath
from stedit.studies.search_space import Sweep, SweepState, apply_overrides

_METRICS = ("score", "accuracy", "copy_rate", "ink_error", "style_match")


class BaselineComparison(NamedTuple):
    differences: dict[str, PairedDifference]
    """The best trial minus the baseline trial, by metric name. Empty if there is no test."""
    note: str
    """How to read `differences`, or why it is empty."""

    def build_table(self) -> Table:
        title = "The best trial's differences from the baseline trial"
        rows = {"best trial": self.differences}
        return build_difference_table("differences", title, "baseline trial", rows, self.note)

    def add_to_report(self, report: StudyReport) -> StudyReport:
        """Return `report` with the table of differences, or with the reason that there is none."""
        if self.differences:
            return report._replace(tables=[*report.tables, self.build_table()])
        return report._replace(notices=[self.note])


def compare_with_baseline(
    store: StoragePath,
    sweep: Sweep,
    state: SweepState,
    recipe: Recipe,
    *,
    best_run: Run | None,
    start_run: Run | None,
    fingerprint: str,
) -> BaselineComparison:
    """Compare `best_run` with the baseline trial on the validation set with `fingerprint`.

    A sampling trial has no run, so the baseline's predictions are then those of `start_run`.
    """
    if best_run is None or state.best_trial is None:
        return _explain_no_test("no trial finished")
    baseline_values = sweep.get_baseline_values(recipe)
    baseline = next((trial for trial in state.trials if trial.values == baseline_values), None)
    if baseline is None:
        return _explain_no_test("the recipe's own values are outside the search space")
    if baseline is state.best_trial:
        return _explain_no_test("the trial with the recipe's own values is the best")
    if baseline.status != "finished":
        return _explain_no_test(f"it did not finish (status: {baseline.status})")
    baseline_run = Run.from_name(store, baseline.run) if baseline.run else start_run
    if baseline_run is None or not baseline_run.exists():
        return _explain_no_test("its run was deleted")
    best_recipe = apply_overrides(recipe, state.best_trial.values)
    pair = (
        _read_validation_predictions(baseline_run, recipe, fingerprint),
        _read_validation_predictions(best_run, best_recipe, fingerprint),
    )
    command = f"`stedit runs {baseline_run.name} {best_run.name}`"
    differences = compare_predictions([pair], _METRICS)
    if not differences:
        return _explain_no_test(f"predictions are missing; {command} says how to add them")
    return BaselineComparison(
        differences,
        f"{describe_interval_basis(seed_count=1)} The best trial was selected on these images, so "
        f"its advantage is optimistic: evaluate both runs on the test split, then run {command}.",
    )


def _read_validation_predictions(run: Run, recipe: Recipe, fingerprint: str) -> Predictions | None:
    scores = run.read_scores(VALIDATION.compute_key(fingerprint), recipe.sampling_settings)
    return read_predictions(run, scores) if scores else None


def _explain_no_test(reason: str) -> BaselineComparison:
    return BaselineComparison({}, f"No paired test against the baseline trial: {reason}.")
