"""The description of one run: its state, lineage, files, scores and provenance."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from stedit.config.schema import Phase, Recipe
from stedit.models.model_lookup import find_run
from stedit.reporting.run_status import RunState, read_run_status
from stedit.runs.best import list_best_runs
from stedit.runs.history import ValidationLog
from stedit.runs.inventory import StoredStep, list_run_steps, list_stored_steps
from stedit.runs.lineage import Relation, find_children, list_ancestors
from stedit.runs.provenance import Attempt, read_attempts
from stedit.runs.registry import Run, read_run_records
from stedit.runs.results import EvaluationResult, ResultStore
from stedit.serving.model_selection import find_model_owner, list_pinned_models
from stedit.storage.path import StoragePath, open_store
from stedit.workflows.arguments import StoreLike


@dataclass(frozen=True)
class LineageEdge:
    """The fact that `run` started, branched or was sampled from `source`."""

    run: str
    relation: Relation
    source: str
    """RUN, RUN@STEP, or the name of a model's directory."""
    is_source_stored: bool
    """False if the source's run was deleted, or is not from this store."""


@dataclass(frozen=True)
class StoredEvaluation:
    model: str
    """RUN or RUN@STEP, with any sampling settings that differ from the run's."""
    scores: EvaluationResult


@dataclass(frozen=True)
class RunDescription:
    name: str
    status: RunState | Literal["model deleted"]
    phase: Phase
    step: int
    """The latest step that the run has logged or stored."""
    steps: int
    started: datetime
    finished: datetime | None
    dataset: str
    study: str | None
    is_best: bool
    deployed: str | None
    """The pinned model's name, if it is this run or one of its steps."""
    directory: StoragePath
    model: StoragePath | None
    report: StoragePath | None
    recipe: Recipe
    plugin_digests: dict[str, str]
    ancestors: list[LineageEdge]
    """The run's own source first."""
    children: list[LineageEdge]
    size_bytes: dict[str, int]
    """The size of `model`, `checkpoints`, `steps` and `other` files, and their `total`."""
    checkpoints: list[StoredStep]
    validations: list[ValidationLog]
    """The validations during training."""
    evaluations: list[StoredEvaluation]
    provenance: list[Attempt]
    """Each training attempt, oldest first. Empty for a run from before stedit recorded them."""


def describe_run(name: str, *, store: StoreLike = None) -> RunDescription:
    """Read everything that `store` records about one run. Nothing is written or imported.

    Args:
        name: A run's name, or `best`. For RUN@STEP, the whole run is described.

    Returns:
        The run's status, recipe, lineage, size, checkpoints, evaluations and provenance.

    Raises:
        InputError: `name` is not a run in `store`, or its record cannot be read.
    """
    store = open_store(store)
    run = find_run(store, name if "/" in name else name.partition("@")[0])
    record = run.read_record()
    records, _ = read_run_records(store)
    stored_steps = list_stored_steps(run)
    pinned_models = list_pinned_models(store)
    pinned_owner = find_model_owner(store, pinned_models[0]) if pinned_models else None

    ancestors = []
    child_name = run.name
    for source in list_ancestors(run, records):
        is_stored = source.run is not None
        ancestors.append(LineageEdge(child_name, source.relation, source.name, is_stored))
        child_name = source.name.partition("@")[0]
    children = [
        LineageEdge(child.name, source.relation, source.name, is_source_stored=True)
        for child, source in find_children(run, records).items()
    ]
    result_stores: list[ResultStore] = [run, *list_run_steps(run)]
    evaluations = [
        StoredEvaluation(result_store.get_label(evaluation.scores), evaluation.scores)
        for result_store in result_stores
        for evaluation in result_store.list_evaluations()
    ]
    status = read_run_status(run, record)
    is_model_deleted = record.finished and not run.has_model()
    return RunDescription(
        name=run.name,
        status="model deleted" if is_model_deleted else status.state,
        phase=record.phase,
        step=status.step,
        steps=record.recipe.get_step_count(record.phase),
        started=record.started,
        finished=record.finished,
        dataset=record.dataset,
        study=record.member.study if record.member else None,
        is_best=list_best_runs(store)[:1] == [run],
        deployed=pinned_models[0] if pinned_owner and pinned_owner.run == run else None,
        directory=run.directory,
        model=run.model_directory if run.has_model() else None,
        report=run.report if run.report.exists() else None,
        recipe=record.recipe,
        plugin_digests=record.plugin_digests,
        ancestors=ancestors,
        children=children,
        size_bytes=_compute_sizes(run),
        checkpoints=stored_steps,
        validations=run.read_history().validations,
        evaluations=evaluations,
        provenance=read_attempts(run),
    )


def _compute_sizes(run: Run) -> dict[str, int]:
    sizes = dict.fromkeys(("model", "checkpoints", "steps", "other"), 0)
    for file_name, size in run.directory.list_file_sizes().items():
        directory_name = file_name.partition("/")[0]
        sizes[directory_name if directory_name in sizes else "other"] += size
    return sizes | {"total": sum(sizes.values())}
