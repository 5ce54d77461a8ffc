"""A study's run graph. Each `StudyRun` resolves to a run named by its settings and inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stedit.config.schema import Phase, Recipe
from stedit.metrics.paired_differences import (
    PairedDifference,
    Predictions,
    compare_predictions,
    read_predictions,
)
from stedit.reporting.study_report import Table
from stedit.runs.registry import Labels, Run, StudyMembership
from stedit.runs.results import Evaluation, EvaluationResult
from stedit.storage.path import StoragePath, check_name
from stedit.storage.record import compute_hash
from stedit.training.resolution import resolve_cooldown_spec, resolve_pretrain_spec
from stedit.training.run_spec import RunSpec


@dataclass(frozen=True, eq=False)
class StudyRun:
    """A node of the graph. Nodes with the same `parent` object start from the same run."""

    title: str
    recipe: Recipe
    parent: StudyRun | None = None
    labels: Labels = field(default_factory=dict)
    """The values that distinguish this run in its study, logged as W&B config fields."""

    @property
    def phase(self) -> Phase:
        return "cooldown" if self.parent else "pretrain"

    def resolve_spec(self, store: StoragePath, study: str, start: Run | None) -> RunSpec:
        """Resolve the run's spec: a cooldown from `start`, or pretraining if `start` is None."""
        if start is None:
            spec = resolve_pretrain_spec(store, self.recipe, None)
        else:
            spec = resolve_cooldown_spec(store, self.recipe, (), None, str(start.model_directory))
        return spec.with_membership(
            StudyMembership(study=study, title=self.title, labels=self.labels)
        )


class StudyOutcome(NamedTuple):
    """The result of one `StudyRun`."""

    run: Run | None = None
    evaluation: Evaluation | None = None
    error: str | None = None
    trained: bool = False
    """Whether this command trained the run, rather than reusing an earlier command's."""

    def read_predictions(self) -> Predictions | None:
        """Return the per-region metrics of `evaluation`, if they are stored."""
        if self.run and self.evaluation:
            return read_predictions(self.run, self.evaluation.scores)
        return None


type Outcomes = Mapping[StudyRun, StudyOutcome]


def get_study_name(kind: str, requested_name: str | None, *settings: Any) -> str:
    """Return `requested_name` after validating it, or else `kind` with a hash of `settings`."""
    if requested_name:
        check_name(requested_name, "study", ("best",))
        return requested_name
    return f"{kind}-{compute_hash(settings)}"


def get_study_directory(store: StoragePath, study: str) -> StoragePath:
    return store / "studies" / study


def collect_scores(study_runs: Sequence[StudyRun], outcomes: Outcomes) -> list[EvaluationResult]:
    """Return the scores of those `study_runs` that were evaluated."""
    evaluations = [outcomes[study_run].evaluation for study_run in study_runs]
    return [evaluation.scores for evaluation in evaluations if evaluation]


def compare_study_runs(
    reference_runs: Sequence[StudyRun],
    study_runs: Sequence[StudyRun],
    outcomes: Outcomes,
    metrics: Sequence[str],
) -> dict[str, PairedDifference]:
    """Return the differences of `study_runs` from `reference_runs`. Both have one run per seed."""
    pairs = [
        (outcomes[reference].read_predictions(), outcomes[study_run].read_predictions())
        for reference, study_run in zip(reference_runs, study_runs, strict=True)
    ]
    return compare_predictions(pairs, metrics)


def get_lineage(study_runs: Sequence[StudyRun], outcomes: Outcomes) -> Table:
    """Return a table of each run's dataset, parent, name and error."""
    rows = []
    for study_run in study_runs:
        run, _, error, _ = outcomes[study_run]
        dataset = run.read_record().dataset if run and run.exists() else None
        parent_run = outcomes[study_run.parent].run if study_run.parent else None
        parent_name = parent_run.name if parent_run else None
        run_name = run.name if run else None
        rows.append([study_run.title, dataset, parent_name, run_name, error])
    return Table("lineage", "Runs", ["step", "dataset", "started from", "run", "error"], rows)
