"""Tests of the gauges and system metrics. Ray's exporter and NVML are replaced by recorders."""

import os
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from stedit.distributed.dashboard import RunGauges
from stedit.distributed.system_metrics import SystemSampler
from stedit.runs.history import Progress, StepLog, ValidationLog
from tests.support import create_evaluation_result

STATE_TRACKING = "RAY_TRAIN_ENABLE_STATE_TRACKING"
NVML = "ray._private.thirdparty.pynvml"


@pytest.mark.parametrize(
    ("has_dashboard", "setting", "expected"),
    [(True, None, "1"), (True, "0", "0"), (False, None, None)],
)
def test_state_tracking_is_the_default_only_with_a_dashboard(
    monkeypatch, has_dashboard, setting, expected
):
    monkeypatch.setattr("stedit.distributed.dashboard.has_dashboard", lambda: has_dashboard)
    if setting:
        monkeypatch.setenv(STATE_TRACKING, setting)
    with RunGauges("mine").publish_run():
        assert os.environ.get(STATE_TRACKING) == expected
    assert os.environ.get(STATE_TRACKING) == setting


def test_gauges_have_the_latest_values_of_the_run(monkeypatch):
    exported = {}

    def record_value(gauge, value, tags):
        exported[gauge.info["name"], *tags.values()] = value

    monkeypatch.setattr("stedit.distributed.dashboard.has_dashboard", lambda: True)
    monkeypatch.setattr("ray.util.metrics.Gauge.set", record_value)
    gauges = RunGauges("mine")
    rates = {"learning_rate": 1, "samples_per_second": 9, "data_wait": 0}
    scores = create_evaluation_result(0.25)
    with gauges.publish_run():
        for step in (1, 2):
            log = StepLog(step=step, loss=1 / step, loss_terms={"edges": 0.125}, **rates)
            gauges.record_step(log, Progress(step=step, seconds_left=7, updated=datetime.now(UTC)))
        gauges.record_validation(
            ValidationLog(step=2, loss=3, loss_by_timestep={}, scores=scores, seconds=1)
        )
    assert exported["stedit_train_loss", "mine"] == 0.5
    assert exported["stedit_train_seconds_left", "mine"] == 7
    assert exported["stedit_train_loss_terms", "mine", "edges"] == 0.125
    assert exported["stedit_validation_accuracy", "mine"] == 0.25
    assert ("stedit_train_mfu", "mine") not in exported


def test_unsupported_gpu_reading_omits_only_that_value(monkeypatch):
    monkeypatch.setattr(f"{NVML}.nvmlInit", Mock())
    monkeypatch.setattr(f"{NVML}.nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(f"{NVML}.nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(f"{NVML}.nvmlDeviceGetPowerUsage", lambda index: 250_000)
    monkeypatch.setattr(
        f"{NVML}.nvmlDeviceGetMemoryInfo", lambda index: SimpleNamespace(used=index * 2**30)
    )
    # The other functions raise NVMLError, because the library is not initialized.
    values = SystemSampler().read_sample()
    assert {name: value for name, value in values.items() if name.startswith("gpu1")} == {
        "gpu1_memory_gib": 1,
        "gpu1_power_watts": 250,
    }
    assert values["disk_free_gib"] > 0
