"""Evaluation of a predictor (a model, a baseline or an image directory) on Ray Data."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pyarrow as pa
import ray

from stedit.config.schema import Recipe, SamplingSettings
from stedit.console import logger, track_progress
from stedit.data.shards import Dataset
from stedit.distributed.cluster import get_cpu_count, map_distributed
from stedit.distributed.dataset_writer import prepare_split
from stedit.distributed.failures import unwrap_remote_errors
from stedit.distributed.nodes import check_shared_paths
from stedit.distributed.placement import place_editors
from stedit.evaluation.aggregation import OutcomeAggregator, is_current
from stedit.evaluation.parts import (
    EvaluationFiles,
    PartScorer,
    ScoredPart,
    build_name_table,
    compute_evaluation_digest,
)
from stedit.evaluation.predictions import open_predictions_writer
from stedit.evaluation.predictors import Baseline, ImageDirectory, ModelPredictor, Predictor
from stedit.evaluation.saved_images import claim_image_directory
from stedit.evaluation.scoring import RankedExample, keep_worst_examples
from stedit.evaluation.selection import ImageSelection
from stedit.metrics.paired_differences import has_predictions
from stedit.models.model_card import read_card
from stedit.reporting.run_report import write_report
from stedit.reporting.wandb_logger import track_run
from stedit.runs.best import save_run_evaluation
from stedit.runs.outside_systems import get_image_results, get_model_results, save_label
from stedit.runs.registry import Run, RunStep, find_model_run, find_model_step
from stedit.runs.results import (
    BASELINE_NAMES,
    VALIDATION,
    Evaluation,
    EvaluationConfig,
    EvaluationResult,
    ExampleEdit,
    ResultStore,
)
from stedit.storage.path import StoragePath

GALLERY_SIZE = 24
_ROUND_PARTS_PER_WORKER = 64
"""Ray Data's driver keeps metadata for each task of a dataset, so parts run in bounded rounds."""

type GroundTruthOcrCache = dict[str, StoragePath]
"""For each evaluation key, a predictions file that tells whether OCR reads each ground truth. That
is half of the OCR work, so the first predictor on a dataset and config does it for the others."""


def get_result_store(store: StoragePath, predictor: Predictor) -> ResultStore:
    """Return where `predictor`'s results are stored: its run or step, else under `systems/`."""
    match predictor:
        case Baseline(name):
            return ResultStore.from_predictor_name(store, name)
        case ModelPredictor(directory, card):
            if run_step := find_model_step(store, directory):
                return run_step
            if run := find_model_run(store, directory):
                return run
            return get_model_results(store, card.digest)
        case ImageDirectory(directory):
            return get_image_results(store, directory)


def evaluate_predictor(
    store: StoragePath,
    predictor: Predictor,
    recipe: Recipe,
    config: EvaluationConfig,
    cluster_fraction: float = 1,
    ocr_cache: GroundTruthOcrCache | None = None,
    image_directory: StoragePath | None = None,
    keep_parts: bool = False,
) -> EvaluationResult:
    """Score `predictor` on the recipe's data, store the result and rewrite its report.

    The other arguments are as for `evaluate_split`.
    """
    result_store = get_result_store(store, predictor)
    if isinstance(predictor, ModelPredictor) and not isinstance(result_store, Run | RunStep):
        result_store.save_default_sampling(read_card(predictor.directory).sampling_settings)
    evaluation = evaluate_split(
        result_store,
        predictor,
        prepare_split(store, recipe, config.split),
        config,
        recipe.train.wait_minutes,
        cluster_fraction,
        ocr_cache=ocr_cache,
        image_directory=image_directory,
        keep_parts=keep_parts,
    )
    if isinstance(predictor, ImageDirectory):
        save_label(result_store, predictor.directory.name)
    write_report(store, result_store)
    if isinstance(result_store, Run):
        with track_run(store, result_store, "evaluate", recipe.wandb, evaluation.scores) as tracker:
            tracker.log_evaluation(evaluation)
    return evaluation.scores


def evaluate_split(
    result_store: ResultStore,
    predictor: Predictor,
    dataset: Dataset,
    config: EvaluationConfig,
    wait_minutes: float,
    cluster_fraction: float,
    *,
    ocr_cache: GroundTruthOcrCache | None = None,
    image_directory: StoragePath | None = None,
    keep_parts: bool = False,
) -> Evaluation:
    """Score `predictor`, and store the scores and the predictions. A repeated call resumes.

    Args:
        cluster_fraction: The fraction of the cluster to use.
        ocr_cache: Updated in place.
        image_directory: The directory in which the workers save the edited images.
        keep_parts: Whether the caller deletes the parts, once it has finished its other work.
    """
    if config.limit and config.limit >= dataset.count_rows(config.split):
        config = config.model_copy(update={"limit": None})
    fingerprint = dataset.compute_fingerprint(config.split)
    key = config.compute_key(fingerprint)
    sampling = _get_sampling_settings(predictor)
    files = EvaluationFiles(
        digest=compute_evaluation_digest(predictor, config, fingerprint),
        parts_directory=result_store.get_parts_directory(key, sampling),
        predictions_file=result_store.locate_predictions(key, sampling),
        image_directory=image_directory,
        legibility_file=ocr_cache.get(key) if ocr_cache else None,
    )
    if image_directory:
        claim_image_directory(image_directory, files.digest)
        check_shared_paths("--save-images", image_directory)
    evaluation = score_split(
        predictor, dataset, config, wait_minutes, cluster_fraction, None, files
    )
    save_run_evaluation(result_store, evaluation)
    if not keep_parts:
        result_store.delete_parts(evaluation.scores)
    if ocr_cache is not None:
        ocr_cache[key] = files.predictions_file
    return evaluation


def get_validation_scores(
    result_store: ResultStore,
    model: ModelPredictor,
    dataset: Dataset,
    wait_minutes: float,
    cluster_fraction: float,
) -> EvaluationResult:
    """Return `model`'s validation scores on `dataset`, reusing stored ones that are current."""
    if scores := find_validation_scores(result_store, dataset, model.card.sampling_settings):
        return scores
    evaluation = evaluate_split(
        result_store, model, dataset, VALIDATION, wait_minutes, cluster_fraction
    )
    return evaluation.scores


def find_validation_scores(
    result_store: ResultStore, dataset: Dataset, sampling: SamplingSettings
) -> EvaluationResult | None:
    """Return the stored scores on `dataset`'s validation split, if they are current."""
    scores = result_store.read_scores(
        VALIDATION.compute_key(dataset.compute_fingerprint("validation")), sampling
    )
    return scores if scores and is_current(scores) else None


def evaluate_baselines(
    store: StoragePath,
    recipe: Recipe,
    result: EvaluationResult,
    ocr_cache: GroundTruthOcrCache | None = None,
) -> dict[str, EvaluationResult]:
    """Return each baseline's scores, by name, on the samples and config of `result`.

    Stored scores are reused if they are comparable with `result` and have predictions.
    """
    baseline_results = {}
    ocr_cache = ocr_cache or {}
    for name in BASELINE_NAMES:
        result_store = ResultStore.from_predictor_name(store, name)
        scores = result_store.read_scores(result.key)
        # A custom recognizer may have changed under the same name, so its scores are not reused.
        if (
            scores is None
            or scores.comparison_key != result.comparison_key
            or result.setup.recognisers
            or not has_predictions(result_store, scores)
        ):
            scores = evaluate_predictor(
                store, Baseline(name), recipe, result.setup, ocr_cache=ocr_cache
            )
        baseline_results[name] = scores
    return baseline_results


def get_pool_options(
    predictor: Predictor, task_count: int, wait_minutes: float, cluster_fraction: float
) -> dict[str, Any]:
    """Return the `map_distributed` options that run `predictor` over `task_count` tasks.

    A model with a pretrained base gets an actor pool, which frees its memory on exit. Every other
    predictor runs in plain tasks.
    """
    if not isinstance(predictor, ModelPredictor):
        return {}
    check_shared_paths("model", predictor.directory)
    if predictor.card.model.base is None:
        return {}
    actor_count, options = place_editors(predictor.card, wait_minutes)
    actor_limit = max(1, int(cluster_fraction * actor_count))
    return {"actor_count": min(actor_limit, task_count)} | options


def score_split(
    predictor: Predictor,
    dataset: Dataset,
    config: EvaluationConfig,
    wait_minutes: float,
    cluster_fraction: float,
    example_limit: int | None = None,
    files: EvaluationFiles | None = None,
) -> Evaluation:
    """Score `predictor` on the split `config.split` of `dataset`, one task per part.

    With `example_limit`, keep that many example edits, and score only the parts that hold the first
    `example_limit` images. Without `files`, write nothing.
    """
    selection = ImageSelection(dataset, config.split, config.limit)
    part_count = selection.part_count
    if example_limit:
        part_count = selection.count_parts(example_limit)
    image_count = selection.get_positions(part_count - 1).stop
    scorer = PartScorer(predictor, selection, config, example_limit or GALLERY_SIZE, files)

    aggregator = OutcomeAggregator()
    examples: list[ExampleEdit] = []
    worst_examples: list[RankedExample] = []
    reused_count = 0
    label = predictor.name if isinstance(predictor, Baseline) else "evaluate"
    with (
        open_predictions_writer(files.predictions_file) if files else nullcontext() as writer,
        track_progress(label, image_count) as update_progress,
    ):
        parts = _iterate_parts(scorer, dataset, part_count, wait_minutes, cluster_fraction)
        for part_index, part in enumerate(parts):
            aggregator.add_images(part.images)
            if writer:
                writer.add_images(selection.get_indices(part_index), part.images)
            examples += part.examples[: scorer.gallery_size - len(examples)]
            worst_examples = keep_worst_examples(worst_examples + part.worst_examples)
            if part.is_reused:
                reused_count += len(part.images)
            update_progress(aggregator.image_count, f"{config.split} images")
        fingerprint = dataset.compute_fingerprint(config.split)
        scores = aggregator.compute_result(config, dataset.name, fingerprint)
    if reused_count:
        logger.info(f"Resumed: {reused_count} of {image_count} images were already scored.")
    return Evaluation(
        scores=scores.model_copy(update={"sampling": _get_sampling_settings(predictor)}),
        examples=examples,
        worst_examples=[ranked.example for ranked in worst_examples],
    )


def _get_sampling_settings(predictor: Predictor) -> SamplingSettings | None:
    return predictor.sampling_settings if isinstance(predictor, ModelPredictor) else None


def _put_name_table(scorer: PartScorer, dataset: Dataset) -> ray.ObjectRef[pa.Table]:
    """Build the table of sample names on a worker, and leave it in the object store."""

    def build_table() -> tuple[None, pa.Table]:
        return None, build_name_table(scorer.predictor, dataset, scorer.config)

    # Within a Tune trial, the task would otherwise be bound to the trial's placement group.
    task = ray.remote(num_returns=2, num_cpus=0, scheduling_strategy="DEFAULT")(build_table)
    status_ref, table_ref = task.remote()
    with unwrap_remote_errors():
        ray.get(status_ref)  # Raises the task's error, without fetching the table.
    return table_ref


def _iterate_parts(
    scorer: PartScorer,
    dataset: Dataset,
    part_count: int,
    wait_minutes: float,
    cluster_fraction: float,
) -> Iterator[ScoredPart]:
    """Yield the first `part_count` parts in order, as the cluster scores them."""
    names_ref = _put_name_table(scorer, dataset)

    def get_part(part_index: int) -> ScoredPart:
        return scorer.get_part(part_index, ray.get(names_ref))

    start = 0
    while start < part_count:
        remaining_count = part_count - start
        options = get_pool_options(
            scorer.predictor, remaining_count, wait_minutes, cluster_fraction
        )
        worker_count = options.get("actor_count") or max(1, int(get_cpu_count()))
        end = start + min(remaining_count, _ROUND_PARTS_PER_WORKER * worker_count)
        yield from map_distributed(get_part, range(start, end), **options)
        start = end
