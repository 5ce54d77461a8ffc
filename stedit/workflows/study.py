"""The result type that studies share, and report publishing."""

from dataclasses import dataclass
from typing import Any

from stedit.config.schema import Recipe
from stedit.reporting.study_report import StudyReport, Table
from stedit.storage.path import StoragePath
from stedit.studies.graph import Outcomes, get_study_directory


@dataclass(frozen=True)
class StudyResult:
    study: str
    report: StoragePath
    tables: list[Table]
    metrics: dict[str, Any]
    """The study-specific `--json` keys, such as `cells`."""
    run_count: int
    trained_count: int
    """The number of runs that this call trained, excluding those already in the store."""
    failed: dict[str, str]
    """The error message of each failed run, by title. Repeat the call to retry them."""


def publish_report(store: StoragePath, report: StudyReport, recipe: Recipe) -> StoragePath:
    """Write the study's report to the store and to W&B, and return its location."""
    from stedit.reporting.wandb_logger import track_study_report  # Imports wandb.

    report_path = report.write_files(get_study_directory(store, report.study))
    track_study_report(store, report, recipe)
    return report_path


def finish_study(
    store: StoragePath,
    recipe: Recipe,
    report: StudyReport,
    outcomes: Outcomes,
    metrics: dict[str, Any],
) -> StudyResult:
    """Publish `report`, and return the study's result."""
    return StudyResult(
        study=report.study,
        report=publish_report(store, report, recipe),
        tables=list(report.tables),
        metrics=metrics,
        run_count=len(outcomes),
        trained_count=sum(outcome.trained for outcome in outcomes.values()),
        failed={
            study_run.title: outcome.error
            for study_run, outcome in outcomes.items()
            if outcome.error
        },
    )
