"""A run's state and metrics for Ray's Train dashboard, on a cluster that has a dashboard."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ray.util.metrics import Gauge

from stedit.distributed.ray_patches import has_dashboard
from stedit.reporting.periodic import call_periodically
from stedit.runs.history import Progress, StepLog, ValidationLog

_STATE_TRACKING_ENV_VAR = "RAY_TRAIN_ENABLE_STATE_TRACKING"
_PUBLISH_INTERVAL_SECONDS = 2


class RunGauges:
    """One run's latest metrics as Prometheus gauges, such as `ray_stedit_train_loss{run=...}`."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._gauges: dict[str, Gauge] = {}
        self._values: dict[tuple[str, str], float] = {}
        """The latest value by gauge and `name` tag, which only a group of values has."""

    def record_step(self, log: StepLog, progress: Progress) -> None:
        self._update_values("train", log.model_dump() | {"seconds_left": progress.seconds_left})

    def record_validation(self, log: ValidationLog) -> None:
        scores = log.scores.get_metrics() if log.scores else {}
        self._update_values("validation", log.model_dump(exclude={"scores"}) | scores)

    @contextmanager
    def publish_run(self) -> Iterator[None]:
        """Export the gauges, and make Ray Train list the runs that start in the context."""
        if not has_dashboard():
            yield
            return
        environment = {_STATE_TRACKING_ENV_VAR: os.environ.get(_STATE_TRACKING_ENV_VAR, "1")}
        with (
            patch.dict(os.environ, environment),
            # Ray drops a value after two export intervals, and log entries can be minutes apart.
            call_periodically(self._set_gauges, _PUBLISH_INTERVAL_SECONDS),
        ):
            yield

    def _update_values(self, section: str, values: Mapping[str, Any]) -> None:
        """Keep `values`, each of which is a number, a group of named numbers, or None."""
        for key, value in values.items():
            group = value if isinstance(value, dict) else {"": value}
            for name, number in group.items():
                if number is not None:
                    self._values[f"stedit_{section}_{key}", name] = number

    def _set_gauges(self) -> None:
        for (metric, name), value in self._values.copy().items():
            tags = {"run": self._run_name} | ({"name": name} if name else {})
            if metric not in self._gauges:
                self._gauges[metric] = Gauge(metric, "The run's latest logged value.", tuple(tags))
            self._gauges[metric].set(value, tags)
