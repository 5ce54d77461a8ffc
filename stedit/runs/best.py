"""The store's `best` model: its record, and the comparisons that decided it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Literal

from stedit.console import logger, warn_once
from stedit.errors import CorruptFileError
from stedit.languages import Script
from stedit.runs.registry import Run, list_runs
from stedit.runs.results import Evaluation, EvaluationResult, ResultStore
from stedit.storage.lease import Lease, acquire_lease, is_lease_held
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel

_FILE_NAME = "best.json"
_MAX_PROMOTED_MODELS = 20


class PromotedModel(StrictModel):
    run: str
    digest: str
    """A hash of the weights, because a later run may reuse the name of a deleted one."""

    @classmethod
    def from_run(cls, run: Run) -> PromotedModel:
        return cls(run=run.name, digest=run.read_model_digest())


class Comparison(StrictModel):
    """The scores of two runs on the same validation regions, read by the same recognisers."""

    challenger: str
    incumbent: str
    time: datetime
    datasets: tuple[str, ...] = ()
    samples: int = 0
    recognisers: dict[Script, str | None] | None = None
    challenger_score: float | None = None
    incumbent_score: float | None = None
    error: str | None = None
    """The reason that the comparison has no scores."""

    @property
    def is_promoted(self) -> bool:
        if self.challenger_score is None or self.incumbent_score is None:
            return False
        return self.challenger_score > self.incumbent_score

    def describe(self) -> str:
        if self.error:
            return f"{self.challenger} could not be compared with {self.incumbent}: {self.error}"
        verb = "beat" if self.is_promoted else "did not beat"
        return (
            f"{self.challenger} {verb} {self.incumbent}: score {self.challenger_score:.3f} against "
            f"{self.incumbent_score:.3f}, on {self.samples} validation regions of "
            f"{' and '.join(self.datasets)}"
        )


class BestRecord(StrictModel):
    format_version: Literal[1] = 1
    models: tuple[PromotedModel, ...]
    """`best` first, and then the models that were `best` before it."""
    comparisons: tuple[Comparison, ...] = ()
    """The latest comparison of each challenger, oldest first."""

    def with_best(self, run: Run) -> BestRecord:
        models = (PromotedModel.from_run(run), *self.without_run(run).models)
        return self.model_copy(update={"models": models[:_MAX_PROMOTED_MODELS]})

    def without_run(self, run: Run) -> BestRecord:
        models = tuple(model for model in self.models if model.run != run.name)
        return self.model_copy(update={"models": models})

    def with_comparison(self, comparison: Comparison) -> BestRecord:
        others = [entry for entry in self.comparisons if entry.challenger != comparison.challenger]
        return self.model_copy(update={"comparisons": (*others, comparison)})


def read_best_record(store: StoragePath) -> BestRecord:
    """Return the stored record, or an empty one if it is missing or corrupt."""
    try:
        return (store / _FILE_NAME).read_record(BestRecord)
    except FileNotFoundError:
        pass
    except CorruptFileError as error:
        warn_once(f"Choosing best from the stored scores: {error}")
    return BestRecord(models=())


def write_best_record(store: StoragePath, record: BestRecord) -> None:
    (store / _FILE_NAME).write_record(record)


def acquire_best_lease(store: StoragePath) -> AbstractContextManager[Lease]:
    """Return the context in which to change the record. It waits for any running comparison."""
    if is_lease_held(store / ".best"):
        logger.info("Waiting for another command's comparison with best.")
    return acquire_lease(store / ".best", "the best-model record", wait=True)


def remove_from_best_record(store: StoragePath, runs: Sequence[Run]) -> None:
    """Remove `runs`, which are about to be deleted, from the fallbacks and the comparisons.

    In a store without a record, all runs' scores decide `best`, so record their ranking first.
    """
    if not runs:
        return
    record = read_best_record(store)
    models = record.models or _get_ranked_models(store)
    names = {run.name for run in runs}
    updated_record = BestRecord(
        models=tuple(model for model in models if model.run not in names),
        comparisons=tuple(entry for entry in record.comparisons if entry.challenger not in names),
    )
    if updated_record != record:
        write_best_record(store, updated_record)


def _get_ranked_models(store: StoragePath) -> tuple[PromotedModel, ...]:
    return tuple(map(PromotedModel.from_run, list_best_runs(store)[:_MAX_PROMOTED_MODELS]))


def save_run_evaluation(result_store: ResultStore, evaluation: Evaluation) -> None:
    """Store `evaluation` without changing `best`.

    In a store without a record, the stored scores decide `best`, so record their ranking first.
    """
    store = result_store.directory.parent.parent
    needs_record = isinstance(result_store, Run) and not (store / _FILE_NAME).exists()
    models = _get_ranked_models(store) if needs_record else ()
    if models:
        record = BestRecord(models=models)
        (store / _FILE_NAME).create_exclusively(record.model_dump_json(indent=1).encode())
    result_store.save_evaluation(evaluation)


def list_best_runs(store: StoragePath) -> list[Run]:
    """Return the `best` run, followed by its fallbacks. Skip unusable runs with a warning.

    If the record lists no usable run, rank the eligible runs by their stored scores.
    """
    best_runs = []
    for model in read_best_record(store).models:
        run = Run.from_name(store, model.run)
        if not run.check_usable():
            continue
        if run.read_model_digest() == model.digest:
            best_runs.append(run)
        else:
            warn_once(
                f"Skipping run {run.name}: its weights changed after it was promoted to best."
            )
    if best_runs:
        return best_runs
    return rank_runs([run for run in list_runs(store) if run.read_record().competes])


def rank_runs(runs: Sequence[Run]) -> list[Run]:
    """Rank finished runs by their stored scores on one validation set, best first.

    The set is that of the last of `runs`. It is skipped if its top score is under half of the
    highest score on any set, as after a short trial.
    """
    finished = [run for run in runs if run.read_record().finished and run.check_usable()]
    validation_results = [run.read_validation_result() for run in finished]
    scores = [result.score for result in validation_results if result and result.score]
    highest_score = max(scores, default=0)
    for reference in reversed(validation_results):
        ranking = _get_comparable_scores(finished, reference)
        if ranking and 2 * max(ranking.values()) >= highest_score:
            return sorted(ranking, key=lambda run: -ranking[run])
    return []


def _get_comparable_scores(
    runs: Sequence[Run], reference: EvaluationResult | None
) -> dict[Run, float]:
    """Return the score of each run that was measured in the same way as `reference`."""
    if reference is None:
        return {}
    ranking = {}
    for run in reversed(runs):
        scores = run.read_scores(reference.key)
        if (
            scores
            and scores.score is not None
            and scores.comparison_key == reference.comparison_key
        ):
            ranking[run] = scores.score
    return ranking
