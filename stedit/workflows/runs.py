"""Listing and comparison of a store's runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from stedit.config.schema import Phase
from stedit.errors import InputError
from stedit.reporting.run_status import RunState, read_run_status
from stedit.runs.best import Comparison, list_best_runs, rank_runs, read_best_record
from stedit.runs.history import ValidationLog
from stedit.runs.registry import Run, read_run_records
from stedit.runs.results import EvaluationResult
from stedit.storage.path import StoragePath, open_store

if TYPE_CHECKING:
    from stedit.reporting.study_report import Table
    from stedit.studies.comparison import PairedComparison
    from stedit.studies.missing_evaluations import MissingEvaluation
    from stedit.workflows.arguments import ModelLike, StoreLike


@dataclass(frozen=True)
class RunSummary:
    name: str
    phase: Phase
    recipe: str
    steps: int
    study: str | None
    title: str | None
    """The run's title within its study."""
    competes: bool
    """Whether it is eligible for `best`."""
    started: datetime
    finished: datetime | None
    model: StoragePath | None
    validation: EvaluationResult | None
    state: RunState
    """`running`, `finished`, or `stopped` if it is unfinished and no process holds its lease."""
    step: int
    """The latest logged step, out of `steps`."""
    seconds_left: float | None
    """The estimated training time from now, if the run is running and has logged a step."""
    latest_validation: ValidationLog | None
    """An unfinished run's latest validation during training."""


@dataclass(frozen=True)
class RunListing:
    store: StoragePath
    runs: list[RunSummary]
    """Oldest first."""
    best: str | None
    comparisons: Sequence[Comparison]
    """Each run's latest comparison with `best`, oldest first."""
    unreadable: dict[str, str]
    """The error message for each run whose record cannot be read."""


@dataclass(frozen=True)
class RunComparison:
    runs: list[RunSummary]
    """The named systems that are runs of the store."""
    best: str | None
    """None if no two of the runs were scored on the same validation set."""
    tables: Sequence[Table]
    report: StoragePath
    differences: Sequence[PairedComparison]
    """Each system's differences from the first, on each evaluation that they share."""
    missing: Sequence[MissingEvaluation]
    """Why differences are missing, and the commands that would produce them."""


def list_runs(*, studies: bool = False, store: StoreLike = None) -> RunListing:
    """Summarize every run in `store`.

    Args:
        studies: Whether to select `best` by stored scores among all runs, including study runs.
            The listing contains study runs in either case.

    Returns:
        The runs, oldest first, and the best run's name. A run whose record cannot be read is
        listed in `unreadable` and raises no error.
    """
    store = open_store(store)
    records, errors = read_run_records(store)
    ranking = list_best_runs(store)
    if studies:  # `rank_runs` uses the validation set of the last run in its list.
        other_runs = [run for run in records if run not in ranking[:1]]
        ranking = rank_runs([*other_runs, *ranking[:1]])
    return RunListing(
        store=store,
        runs=list(map(_summarize_run, records)),
        best=ranking[0].name if ranking else None,
        comparisons=read_best_record(store).comparisons,
        unreadable=errors,
    )


def compare_runs(*names: ModelLike, store: StoreLike = None) -> RunComparison:
    """Compare systems with the first one by their stored scores, and write a report to the store.

    Args:
        *names: One or more of: a run, RUN@STEP, `best`, `copy`, `overlay`, a training result, a
            model's path or URI, or a directory that `evaluate_images` scored. Duplicates are
            ignored.

    Returns:
        The paired differences from the first system, the commands for any that are missing, the
        run summaries, the best run's name, the tables and the report's path.

    Raises:
        InputError: `names` is empty, or a name gives no system.
    """
    # These imports are slow, and `list_runs` needs none of them.
    from stedit.studies.comparison import (
        build_comparison_report,
        compare_with_reference,
        group_evaluations,
    )
    from stedit.studies.graph import get_study_directory
    from stedit.studies.missing_evaluations import find_missing_evaluations
    from stedit.studies.systems import find_system
    from stedit.workflows.arguments import format_model

    if not names:
        raise InputError("names must contain at least one run to compare")
    store = open_store(store)
    named_systems = [find_system(store, format_model(name)) for name in names]
    systems = list({system.results: system for system in named_systems}.values())
    groups = group_evaluations(systems)
    differences = compare_with_reference(systems[0], groups)
    missing = find_missing_evaluations(store, systems, groups, differences)
    notices = [entry.describe() for entry in missing]
    report = build_comparison_report(systems, groups, differences, notices)
    runs = [system.results for system in systems if isinstance(system.results, Run)]
    ranking = rank_runs(sorted(runs, key=lambda run: run.read_record().started))
    return RunComparison(
        runs=list(map(_summarize_run, runs)),
        best=ranking[0].name if len(ranking) >= min(len(systems), 2) else None,
        tables=report.tables,
        report=report.write_files(get_study_directory(store, report.study)),
        differences=differences,
        missing=missing,
    )


def _summarize_run(run: Run) -> RunSummary:
    record = run.read_record()
    status = read_run_status(run, record)
    return RunSummary(
        name=run.name,
        phase=record.phase,
        recipe=record.recipe.name,
        steps=record.recipe.get_step_count(record.phase),
        study=record.member.study if record.member else None,
        title=record.member.title if record.member else None,
        competes=record.competes,
        started=record.started,
        finished=record.finished,
        model=run.model_directory if run.has_model() else None,
        validation=run.read_validation_result(),
        state=status.state,
        step=status.step,
        seconds_left=status.seconds_left,
        latest_validation=status.latest_validation,
    )
