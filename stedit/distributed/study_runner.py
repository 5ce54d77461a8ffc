"""Concurrent training and evaluation of a study's runs, each driven by its own Ray task."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import ray

from stedit.console import log_to_console, logger, track_progress
from stedit.distributed.cluster import create_driver_context
from stedit.distributed.dataset_writer import (
    prepare_recipe_dataset,
    prepare_split,
    prepare_training_groups,
)
from stedit.distributed.evaluator import evaluate_predictor
from stedit.distributed.nodes import NODE_LABEL
from stedit.distributed.placement import get_max_concurrent_runs
from stedit.distributed.trainer import fit_run
from stedit.errors import InputError, RunError, describe_error
from stedit.evaluation.aggregation import is_current
from stedit.evaluation.predictors import ModelPredictor
from stedit.metrics.paired_differences import has_predictions
from stedit.runs.registry import Run
from stedit.runs.results import EvaluationConfig, EvaluationResult
from stedit.storage.path import StoragePath
from stedit.studies.graph import StudyOutcome, StudyRun
from stedit.training.run_spec import RunSpec


def run_study(
    store: StoragePath,
    study: str,
    study_runs: Sequence[StudyRun],
    config: EvaluationConfig,
    task_limit: int | None,
) -> dict[StudyRun, StudyOutcome]:
    """Train and evaluate each of `study_runs`, reusing stored models and current scores.

    A run must be listed after its parent. `task_limit` caps the number of concurrent tasks.
    """
    scheduler = _StudyScheduler(store, study, study_runs, config, task_limit)
    with track_progress("study", 2 * len(study_runs)) as update_progress:
        while scheduler.submit_ready_tasks():
            completed_count = sum(
                2 if outcome.evaluation or outcome.error else 1
                for outcome in scheduler.outcomes.values()
            )
            status = "; ".join(
                f"{'train' if is_training else 'score'} {study_run.title}"
                for study_run, is_training in scheduler.running.values()
            )
            update_progress(completed_count, status)
            completed_tasks, _ = ray.wait(list(scheduler.running), timeout=5)
            for task in completed_tasks:
                scheduler.collect_result(task)
        update_progress(2 * len(study_runs), "training and evaluation tasks")
    return scheduler.outcomes


class _StudyScheduler:
    """A scheduler that submits each study run's training, then its evaluation, as Ray tasks."""

    def __init__(
        self,
        store: StoragePath,
        study: str,
        study_runs: Sequence[StudyRun],
        config: EvaluationConfig,
        task_limit: int | None,
    ) -> None:
        self._store = store
        self._study = study
        self._config = config
        self._task_limit = task_limit
        self._untrained = list(study_runs)
        self._unscored: list[StudyRun] = []
        self._specs: dict[StudyRun, RunSpec] = {}
        self._slot_count = 0
        self.outcomes: dict[StudyRun, StudyOutcome] = {}
        self.running: dict[Any, tuple[StudyRun, bool]] = {}
        """For each running task, its study run and whether it trains (or else evaluates)."""

    def submit_ready_tasks(self) -> bool:
        """Submit ready tasks to the free slots, and return whether any task is running.

        Training has priority over evaluation, because other runs depend on it.
        """
        for study_run in list(self._untrained):
            if study_run.parent is None or study_run.parent in self.outcomes:
                self._resolve_spec(study_run)
        resolved_runs = [study_run for study_run in self._untrained if study_run in self._specs]
        for study_run in resolved_runs:
            if self._try_submit(study_run, _train_run, is_training=True):
                self._untrained.remove(study_run)
        for study_run in list(self._unscored):
            if self._try_submit(study_run, _evaluate_run, is_training=False):
                self._unscored.remove(study_run)
        return bool(self.running)

    def collect_result(self, task: Any) -> None:
        """Record the result of the completed `task`."""
        study_run, is_training = self.running.pop(task)
        try:
            error = ray.get(task)
        except ray.exceptions.RayError as ray_error:
            error = get_failure_reason(ray_error)
        run = self._specs[study_run].run
        if error:
            logger.warning(f"{study_run.title} failed: {error}")
            outcome = self.outcomes.get(study_run, StudyOutcome(run))
            self.outcomes[study_run] = outcome._replace(error=error)
        else:
            trained = is_training or self.outcomes[study_run].trained
            self._record_outcome(study_run, run, trained, scored=not is_training)

    def _resolve_spec(self, study_run: StudyRun) -> None:
        """Resolve `study_run`'s spec, and record its outcome if it is invalid or finished."""
        if study_run in self._specs:
            return
        parent_run = self.outcomes[study_run.parent].run if study_run.parent else None
        try:
            if study_run.parent and not (parent_run and parent_run.is_finished()):
                raise InputError(f"its parent run {study_run.parent.title!r} failed")
            spec = study_run.resolve_spec(self._store, self._study, parent_run)
        except InputError as error:
            self.outcomes[study_run] = StudyOutcome(error=str(error))
            self._untrained.remove(study_run)
            return
        self._specs[study_run] = spec
        if spec.run.is_finished():
            self._untrained.remove(study_run)
            self._record_outcome(study_run, spec.run, trained=False)

    def _record_outcome(
        self, study_run: StudyRun, run: Run, trained: bool, scored: bool = False
    ) -> None:
        """Record a finished run, and queue its evaluation unless a current one is stored."""
        split = self._config.split
        dataset = prepare_split(self._store, study_run.recipe, split)
        key = self._config.compute_key(dataset.compute_fingerprint(split))
        evaluation = run.read_evaluation(key, study_run.recipe.sampling_settings)
        if evaluation and not scored and not _is_reusable(run, evaluation.scores):
            evaluation = None
        self.outcomes[study_run] = StudyOutcome(run, evaluation, None, trained)
        if evaluation is None:
            self._unscored.append(study_run)

    def _try_submit(
        self, study_run: StudyRun, function: Callable[..., None], is_training: bool
    ) -> bool:
        """Submit `function` as a Ray task if a slot is free, and return whether it was."""
        spec = self._specs[study_run]
        if not self._slot_count:
            if is_training:
                # If not even one run fits the cluster, raise once here, not in every task.
                self._slot_count = get_max_concurrent_runs(
                    spec.recipe, spec.run.directory, self._task_limit
                )
            else:
                self._slot_count = self._task_limit or 1
        if len(self.running) >= self._slot_count:
            return False
        # Prepare the data on the driver, so that concurrent runs do not each repeat it.
        dataset = prepare_recipe_dataset(self._store, spec.recipe)
        split = spec.recipe.get_phase_config(spec.phase).split
        prepare_training_groups(self._store, spec.recipe, dataset, split)
        # Run on the driver's node, where the logs and the offline W&B runs belong.
        selector = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
        remote_task = ray.remote(num_cpus=0, max_retries=0, label_selector=selector)(_run_task)
        cluster_fraction = 1 / self._slot_count
        task_ref = remote_task.remote(function, self._store, spec, self._config, cluster_fraction)
        self.running[task_ref] = study_run, is_training
        return True


def _is_reusable(run: Run, scores: EvaluationResult) -> bool:
    """Return whether `scores` are current, and have the predictions that paired tests need."""
    return is_current(scores) and has_predictions(run, scores)


def _train_run(
    store: StoragePath, spec: RunSpec, config: EvaluationConfig, cluster_fraction: float
) -> None:
    fit_run(store, spec, cluster_fraction)


def _evaluate_run(
    store: StoragePath, spec: RunSpec, config: EvaluationConfig, cluster_fraction: float
) -> None:
    predictor = ModelPredictor.from_directory(spec.get_model())
    evaluate_predictor(store, predictor, spec.recipe, config, cluster_fraction)


def _run_task(function: Callable[..., None], *arguments: Any) -> str | None:
    """Call `function` in a Ray task, and return its failure reason, or None on success."""
    log_to_console()  # Ray forwards this process's stderr to the driver.
    try:
        with create_driver_context():
            function(*arguments)
    except Exception as error:
        return get_failure_reason(error)
    return None


def get_failure_reason(error: Exception) -> str:
    """Return a one-line description of `error`. Print the traceback of an unexpected one."""
    if not isinstance(error, InputError | RunError):
        traceback.print_exception(error)
    return describe_error(error)
