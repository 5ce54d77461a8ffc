"""Events that a run's workers send to the driver, and their handler.

`ray.train.report` is not used, because it blocks every worker until the controller's next poll.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from threading import Thread

import ray
from ray.util.queue import Queue

from stedit.console import logger, warn_once
from stedit.distributed.dashboard import RunGauges
from stedit.distributed.nodes import NODE_LABEL
from stedit.distributed.system_metrics import SystemMetrics
from stedit.errors import RunError
from stedit.reporting.run_report import write_report
from stedit.reporting.wandb_logger import Tracker
from stedit.runs.history import (
    Progress,
    StepLog,
    ValidationExamples,
    ValidationLog,
    ValidationResult,
)
from stedit.runs.results import ExampleEdit
from stedit.storage.lease import Lease
from stedit.training.attempt import Event, TrainingStarted
from stedit.training.batches import UnusableSample
from stedit.training.run_spec import RunSpec

_MAX_PRINTED_SAMPLES = 10
_PROGRESS_INTERVAL_SECONDS = 5
_FIRST_REPORT_SECONDS = 60
_REPORT_INTERVAL_SECONDS = 300


class TrainingEventHandler:
    """The driver's handler, which updates the progress bar, the tracker and the run's files."""

    def __init__(
        self,
        spec: RunSpec,
        lease: Lease,
        tracker: Tracker,
        update_progress: Callable[[int, str], None],
    ) -> None:
        self._spec = spec
        self._lease = lease
        self._tracker = tracker
        self.gauges = RunGauges(spec.run.name)
        self._update_progress = update_progress
        self._history = spec.run.read_history()
        self._unusable_samples = dict(self._history.unusable_samples)
        self._printed_sample_count = 0
        self._first_log: tuple[int, float] | None = None
        """The step and the time of this attempt's first log entry."""
        self._next_progress_time = time.monotonic()
        self._next_report_time = time.monotonic() + _FIRST_REPORT_SECONDS
        self.start_steps: list[int] = []
        """The step from which each attempt began."""

    def handle_event(self, event: Event | SystemMetrics) -> None:
        """Handle one `event` from a worker."""
        with suppress(OSError, RunError):  # The workers will get the same error from the store.
            match event:
                case TrainingStarted(step):
                    self._record_start(step)
                case StepLog():
                    self._record_step(event)
                case ValidationResult(log, examples):
                    self._record_validation(log, examples)
                case SystemMetrics(node_address, values):
                    self._tracker.log_system_metrics(node_address, values)
                case UnusableSample(sample_id, reason):
                    self._record_unusable(sample_id, reason)
                case _:
                    logger.warning(event)

    def save_history(self) -> None:
        """Store the run's history. Raise `RunError` if the lease was lost."""
        self._lease.check_ownership()
        update = {"unusable_samples": self._unusable_samples}
        self._spec.run.save_history(self._history.model_copy(update=update))

    def _record_start(self, step: int) -> None:
        self.start_steps.append(step)
        self._history = self._history.truncate_to_step(step)
        self._first_log = None
        self._update_progress(step, "starting")
        branch = self._spec.branch
        if step > (branch.source.step if branch else 0):
            logger.info(f"Resuming {self._spec.run.name} from step {step}.")
        self._save_progress(Progress(step=step, seconds_left=None, updated=datetime.now(UTC)))

    def _record_step(self, log: StepLog) -> None:
        self._history.logs.append(log)
        progress = Progress(
            step=log.step, seconds_left=self._estimate_seconds_left(log), updated=datetime.now(UTC)
        )
        mfu = f", MFU {log.mfu:.0%}" if log.mfu else ""
        status = f"loss {log.loss:.4f}, {log.samples_per_second:.1f} samples/s{mfu}"
        self._update_progress(log.step, status)
        self._tracker.log_step(log)
        self._tracker.log_progress(progress)
        self.gauges.record_step(log, progress)
        now = time.monotonic()
        has_validation = any(entry.step == log.step for entry in self._history.validations)
        is_report_due = has_validation or now >= self._next_report_time
        if is_report_due or now >= self._next_progress_time:
            self._next_progress_time = now + _PROGRESS_INTERVAL_SECONDS
            self._save_progress(progress)
        if is_report_due:
            self._update_report()
        elif log.step % self._spec.recipe.train.checkpoint_every == 0:
            self.save_history()

    def _record_validation(self, log: ValidationLog, examples: list[ExampleEdit]) -> None:
        """Keep the result. The log entry of the same step follows, and updates the report."""
        self._history.validations.append(log)
        logger.info(f"{'validate':<10} {log.format_summary()}")
        self._tracker.log_validation(log, examples)
        self.gauges.record_validation(log)
        self._lease.check_ownership()
        self._spec.run.save_validation_examples(
            ValidationExamples(step=log.step, examples=examples)
        )

    def _estimate_seconds_left(self, log: StepLog) -> float:
        """Extrapolate this attempt's wall time, which includes checkpoints and validations."""
        recipe = self._spec.recipe
        now = time.monotonic()
        if self._first_log is None:
            self._first_log = log.step, now
            step_seconds = recipe.train.batch_size / log.samples_per_second
        else:
            first_step, first_time = self._first_log
            step_seconds = (now - first_time) / (log.step - first_step)
        return (recipe.get_step_count(self._spec.phase) - log.step) * step_seconds

    def _save_progress(self, progress: Progress) -> None:
        self._lease.check_ownership()
        self._spec.run.save_progress(progress)

    def _update_report(self) -> None:
        self._next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
        self.save_history()
        write_report(self._spec.run.store, self._spec.run)

    def _record_unusable(self, sample_id: str, reason: str) -> None:
        is_new = sample_id not in self._unusable_samples
        self._unusable_samples[sample_id] = reason
        if is_new and self._printed_sample_count < _MAX_PRINTED_SAMPLES:
            self._printed_sample_count += 1
            warn_once(f"Replacing sample {sample_id}, which cannot be used: {reason}")

    @contextmanager
    def listen_for_events(self) -> Iterator[Queue]:
        """Yield the event queue, which a background thread consumes until the context exits."""
        driver_selector = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
        events = Queue(actor_options={"num_cpus": 0, "label_selector": driver_selector})

        def consume_events() -> None:
            with suppress(ray.exceptions.RayError):
                while (event := events.get()) is not None:
                    self.handle_event(event)

        listener = Thread(target=consume_events, daemon=True)
        listener.start()
        try:
            yield events
        finally:
            with suppress(ray.exceptions.RayError):
                events.put(None)
                listener.join()
                events.shutdown()
