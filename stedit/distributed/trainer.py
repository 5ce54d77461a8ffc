"""The driver side of pretraining and cooldown on Ray Train."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue

from stedit.console import logger, track_progress
from stedit.data.sampler import GlobalBatchSampler
from stedit.data.shards import Dataset
from stedit.distributed.dataset_writer import (
    prepare_recipe_dataset,
    prepare_training_groups,
    prepare_validation_data,
)
from stedit.distributed.disks import clear_staging
from stedit.distributed.evaluator import (
    evaluate_split,
    find_validation_scores,
    get_validation_scores,
)
from stedit.distributed.events import TrainingEventHandler
from stedit.distributed.failures import preserve_traceback, unwrap_remote_errors
from stedit.distributed.nodes import check_shared_paths, probe_nodes
from stedit.distributed.placement import Placement, place_workers
from stedit.distributed.promotion import promote_if_better
from stedit.distributed.provenance import record_provenance
from stedit.distributed.rendezvous import create_torch_config
from stedit.distributed.retry import run_with_restarts
from stedit.errors import InputError, RunError
from stedit.evaluation.predictors import ModelPredictor
from stedit.reporting.run_report import write_report
from stedit.reporting.wandb_logger import Tracker, track_run
from stedit.runs.checkpoints import delete_unpinned_checkpoints
from stedit.runs.provenance import warn_if_code_differs
from stedit.runs.registry import Run, RunStep
from stedit.runs.results import VALIDATION, Evaluation, EvaluationResult, ResultStore
from stedit.storage.lease import Lease, acquire_lease
from stedit.storage.path import StoragePath
from stedit.storage.retry import RECOVERY_TIMEOUT_MINUTES, retry_storage_operation
from stedit.training.attempt import TrainingAttempt
from stedit.training.run_spec import RunSpec, create_sampler

_RAY_TRAIN_DIRECTORY = "ray-train"


class FitResult(NamedTuple):
    resumed_from: int
    model: StoragePath
    """The run's model, or its variant with the spec's sampling settings."""
    validation: EvaluationResult


def fit_run(store: StoragePath, spec: RunSpec, cluster_fraction: float = 1) -> FitResult:
    """Train, validate, report and challenge `best`, skipping the stages that are complete.

    `cluster_fraction` is the fraction of the cluster that the run may use.
    """
    run = spec.run
    resumed_from = spec.recipe.get_step_count(spec.phase)
    with _acquire_run_lease(spec) as lease:
        if not run.is_finished():
            resumed_from = _finish_run(store, spec, lease, cluster_fraction)
        elif spec.membership is None and not run.read_record().competes:
            promote_if_better(store, run, cluster_fraction)
        model = spec.get_model()
        dataset = prepare_recipe_dataset(store, spec.recipe)
        validation_data = prepare_validation_data(store, spec.recipe, dataset)
        wait_minutes = spec.recipe.train.wait_minutes
        predictor = ModelPredictor.from_directory(model)
        validation = get_validation_scores(
            run, predictor, validation_data, wait_minutes, cluster_fraction
        )
    return FitResult(resumed_from, model, validation)


def _finish_run(store: StoragePath, spec: RunSpec, lease: Lease, cluster_fraction: float) -> int:
    """Run the remaining stages, and return the step that training resumed from."""
    run = spec.run
    step_count = spec.recipe.get_step_count(spec.phase)
    with _TrainingSession.from_spec(store, spec, lease, cluster_fraction) as session:
        resumed_from = (
            step_count
            if run.has_model()
            else session.train_to_step(step_count, run.model_directory)
        )
        session.validate_model(run.model_directory, session.validation_data, run)
        session.tracker.log_model(run)

    def finalize_run() -> None:
        write_report(store, run)
        if run.read_record().competes:
            promote_if_better(store, run, cluster_fraction)
        lease.check_ownership()
        run.save_record(run.read_record().model_copy(update={"finished": datetime.now(UTC)}))

    retry_storage_operation(finalize_run)
    if spec.membership:
        # A study has many runs, and at full size each holds 267 GiB.
        delete_unpinned_checkpoints(run.checkpoint_directory)
    return resumed_from


def evaluate_at_step(
    store: StoragePath, spec: RunSpec, step: int, validation_data: Dataset, cluster_fraction: float
) -> EvaluationResult:
    """Train up to `step`, and return the validation scores there. `fit_run` can resume later."""
    run = spec.run
    # Not a `RunStep`, which reads the run's record: the run may not exist yet.
    step_results = ResultStore(run.get_step_directory(step))
    with _acquire_run_lease(spec) as lease:
        sampling = spec.recipe.sampling_settings
        if scores := find_validation_scores(step_results, validation_data, sampling):
            return scores
        is_past_step = run.has_model() or run.get_checkpoint_step() > step
        if is_past_step:
            # The run is already past `step`, so train a temporary run with the same settings.
            replay_run = Run(run.directory.parent / f"{run.name}-to-{step}")
            spec = replace(spec, run=replay_run)
        model = RunStep.from_run(run, step).model_directory
        with _TrainingSession.from_spec(store, spec, lease, cluster_fraction) as session:
            session.train_to_step(step, model)
            validation = session.validate_model(model, validation_data, step_results)
        model.delete()
        if is_past_step:
            replay_run.directory.delete()
    return validation.scores


@contextmanager
def _acquire_run_lease(spec: RunSpec) -> Iterator[Lease]:
    """Acquire the run's lease. If it is held, block for a study's run, else raise `InputError`."""
    is_study_run = spec.membership is not None
    with acquire_lease(spec.run.directory, f"run {spec.run.name!r}", wait=is_study_run) as lease:
        # Another command may have changed the run since `spec` was resolved.
        spec.check_resumable()
        warn_if_code_differs(spec.run)
        yield lease


@dataclass(frozen=True)
class _TrainingSession:
    """The lease, data and tracker that a run's training and validation share."""

    spec: RunSpec
    lease: Lease
    cluster_fraction: float
    sampler: GlobalBatchSampler
    validation_data: Dataset
    tracker: Tracker

    @classmethod
    @contextmanager
    def from_spec(
        cls, store: StoragePath, spec: RunSpec, lease: Lease, cluster_fraction: float
    ) -> Iterator[_TrainingSession]:
        """Check that the run fits the cluster, prepare its data, store its record, and yield."""
        if not spec.run.has_model():
            place_workers(spec.recipe, spec.run.directory, cluster_fraction)
        if spec.parent:
            check_shared_paths("model", spec.parent)
        dataset = prepare_recipe_dataset(store, spec.recipe)
        validation_data = prepare_validation_data(store, spec.recipe, dataset)
        record = spec.build_record(dataset, validation_data)
        split = spec.recipe.get_phase_config(spec.phase).split
        fit_pairs = record.data_version > 1
        groups = prepare_training_groups(store, spec.recipe, dataset, split, fit_pairs=fit_pairs)
        sampler = create_sampler(groups, record)
        spec.save_record(record)
        with track_run(store, spec.run, spec.phase, spec.recipe.wandb) as tracker:
            yield cls(spec, lease, cluster_fraction, sampler, validation_data, tracker)

    def validate_model(
        self, model: StoragePath, dataset: Dataset, result_store: ResultStore
    ) -> Evaluation:
        """Score `model` on `dataset` and store the result, restarting after transient failures."""

        def attempt_validation(failure_count: int) -> Evaluation:
            wait_minutes = self.spec.recipe.train.wait_minutes
            if failure_count:
                wait_minutes = max(wait_minutes, RECOVERY_TIMEOUT_MINUTES)
            predictor = ModelPredictor.from_directory(model)
            return evaluate_split(
                result_store, predictor, dataset, VALIDATION, wait_minutes, self.cluster_fraction
            )

        run = self.spec.run
        evaluation = run_with_restarts(
            attempt_validation, run.get_checkpoint_step, f"The validation of {run.name}"
        )
        self.tracker.log_evaluation(evaluation)
        return evaluation

    def train_to_step(self, end_step: int, model_directory: StoragePath) -> int:
        """Train up to `end_step` and export the model, restarting after transient failures.

        Return the step that the first attempt resumed from.
        """
        spec = self.spec
        run = spec.run
        with track_progress(spec.phase, end_step) as update_progress:
            event_handler = TrainingEventHandler(spec, self.lease, self.tracker, update_progress)

            def attempt_training(failure_count: int) -> None:
                self.lease.check_ownership()
                probe_nodes([], lambda: clear_staging(run.directory))
                wait_minutes = RECOVERY_TIMEOUT_MINUTES if failure_count else 0
                placement = place_workers(
                    spec.recipe, run.directory, self.cluster_fraction, wait_minutes
                )
                record_provenance(run)
                with (
                    unwrap_remote_errors(),
                    event_handler.gauges.publish_run(),
                    event_handler.listen_for_events() as events,
                    _propagate_interrupt(),
                ):
                    attempt = TrainingAttempt(
                        spec,
                        self.sampler,
                        self.validation_data,
                        self.lease,
                        spec.prepare_checkpoints(),
                        end_step,
                        model_directory,
                    )
                    _create_trainer(attempt, placement, events).fit()

            try:
                run_with_restarts(attempt_training, run.get_checkpoint_step, f"Run {run.name}")
            except InputError, RunError:
                with suppress(OSError, RunError):  # The history lists the unusable samples.
                    event_handler.save_history()
                raise
        retry_storage_operation(event_handler.save_history)
        _report_replaced_samples(run)
        (run.directory / _RAY_TRAIN_DIRECTORY).delete()
        return event_handler.start_steps[0]


def _report_replaced_samples(run: Run) -> None:
    history = run.read_history()
    if replaced_count := sum(log.replaced_samples for log in history.logs):
        logger.warning(
            f"Unusable samples: {len(history.unusable_samples)}, replaced {replaced_count} times. "
            f"They are listed in {run.directory / 'history.json'}."
        )


def _create_trainer(attempt: TrainingAttempt, placement: Placement, events: Queue) -> TorchTrainer:
    def run_worker() -> None:
        # Imported in the workers only: the driver does not need diffusers or DeepSpeed.
        from stedit.distributed.train_worker import run_train_worker

        with preserve_traceback():
            run_train_worker(attempt, placement, events)

    train = attempt.spec.recipe.train
    directory = attempt.spec.run.directory
    worker_resources = {"CPU": placement.cpu_count}
    if placement.gpu_count:
        worker_resources["GPU"] = placement.gpu_count
    return TorchTrainer(
        run_worker,
        torch_config=create_torch_config(train.device),
        scaling_config=ScalingConfig(
            num_workers=train.workers,
            use_gpu=bool(placement.gpu_count),
            resources_per_worker=worker_resources,
            # Pack GPU workers for the fast interconnect; spread CPU workers for separate cores.
            placement_strategy="PACK" if placement.gpu_count else "SPREAD",
            label_selector=placement.selector or None,
        ),
        run_config=RunConfig(
            name=attempt.spec.run.name,
            storage_path=(directory / _RAY_TRAIN_DIRECTORY).path,
            storage_filesystem=directory.filesystem,
            # By default, Ray Train retries worker placement forever, one minute per attempt. Its
            # restarts stay off: they would retry invalid input, and use stale checkpoints.
            failure_config=FailureConfig(
                controller_failure_limit=2 + math.ceil(train.wait_minutes),
                max_preemption_failures=0,
            ),
        ),
    )


@contextmanager
def _propagate_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on Ctrl-C, and restore the SIGINT handler on exit.

    Ray Train's handler exits with status 0, and stays installed after its run has ended.
    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)
