"""Comparing a finished run with the store's `best`, and promoting it if it wins."""

import shlex
from datetime import UTC, datetime
from statistics import fmean

from stedit.console import logger
from stedit.data.shards import Dataset
from stedit.data.usage import find_validation_dataset
from stedit.distributed.evaluator import get_validation_scores
from stedit.errors import InputError, describe_error
from stedit.evaluation.predictors import ModelPredictor
from stedit.models.model_card import verify_files
from stedit.runs.best import (
    Comparison,
    acquire_best_lease,
    list_best_runs,
    read_best_record,
    write_best_record,
)
from stedit.runs.registry import Run
from stedit.runs.results import EvaluationResult
from stedit.storage.path import StoragePath


def promote_if_better(store: StoragePath, challenger: Run, cluster_fraction: float = 1) -> None:
    """Make `challenger` eligible, and `best` if it beats the incumbent or there is none.

    Both models are scored on both runs' validation sets, unless current scores are stored.
    """
    with acquire_best_lease(store) as lease:
        record = read_best_record(store)
        for incumbent in list_best_runs(store):
            if incumbent == challenger:
                record = record.with_best(challenger)
                break
            comparison = _compare_runs(store, challenger, incumbent, cluster_fraction)
            if comparison.error and not _verify_model(incumbent):
                record = record.without_run(incumbent)
                continue
            logger.info(f"{'best':<10} {comparison.describe()}")
            record = record.with_comparison(comparison)
            record = record.with_best(challenger if comparison.is_promoted else incumbent)
            break
        else:
            scores = challenger.read_validation_result()
            if scores and scores.score is not None:
                record = record.with_best(challenger)
        lease.check_ownership()
        write_best_record(store, record)
    challenger.mark_eligible_for_best()


def _verify_model(run: Run) -> bool:
    """Return whether the run's model files match their checksums, and warn if not."""
    try:
        verify_files(run.model_directory)
    except InputError as error:
        logger.warning(f"Skipping run {run.name}: {error}")
        return False
    return True


def _compare_runs(
    store: StoragePath, challenger: Run, incumbent: Run, cluster_fraction: float
) -> Comparison:
    """Return both runs' scores, averaged over the validation sets by their region counts."""
    comparison = Comparison(
        challenger=challenger.name, incumbent=incumbent.name, time=datetime.now(UTC)
    )
    wait_minutes = challenger.read_record().recipe.train.wait_minutes

    def score_run(run: Run, dataset: Dataset) -> EvaluationResult:
        predictor = ModelPredictor.from_directory(run.model_directory)
        return get_validation_scores(run, predictor, dataset, wait_minutes, cluster_fraction)

    score_pairs = []
    try:
        for dataset in _find_validation_sets(store, [incumbent, challenger]):
            challenger_result = score_run(challenger, dataset)
            incumbent_result = score_run(incumbent, dataset)
            if challenger_result.score is not None and incumbent_result.score is not None:
                score_pairs.append((challenger_result, incumbent_result))
        if not score_pairs:
            raise InputError(
                "both runs' validation sets are missing or have no supported script "
                f"({incumbent.name} and {challenger.name})"
            )
    except Exception as error:  # The challenger is trained and stored, so its command succeeds.
        command = f"stedit evaluate --model {shlex.quote(challenger.name)} --split validation"
        reason = f"{describe_error(error)}. To try again: {command}"
        return comparison.model_copy(update={"error": reason})

    challenger_scores, incumbent_scores = zip(*score_pairs, strict=True)
    sample_counts = [scores.samples for scores in challenger_scores]
    results = {
        "datasets": tuple(scores.dataset for scores in challenger_scores),
        "samples": sum(sample_counts),
        "recognisers": {
            script: name
            for scores in challenger_scores
            for script, name in scores.recognisers.items()
        },
        "challenger_score": fmean([scores.score for scores in challenger_scores], sample_counts),
        "incumbent_score": fmean([scores.score for scores in incumbent_scores], sample_counts),
    }
    return comparison.model_copy(update=results)


def _find_validation_sets(store: StoragePath, runs: list[Run]) -> list[Dataset]:
    """Return the distinct validation sets of `runs`, without any that has been deleted."""
    datasets = {
        run.read_record().validation_set: dataset
        for run in runs
        if (dataset := find_validation_dataset(store, run))
    }
    return list(datasets.values())
