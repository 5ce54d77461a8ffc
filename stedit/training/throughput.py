"""Metrics and throughput over the steps since the last log entry."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

import torch
import torch.distributed as dist

from stedit.config.schema import TrainConfig
from stedit.estimation.cost import estimate_training_flops
from stedit.estimation.memory import GIB
from stedit.models.spec import ModelSpec
from stedit.runs.history import StepLog

# Dense bf16, from NVIDIA's data sheets. The first key found in the GPU's name is used.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


class StepMetrics(NamedTuple):
    """The metrics of one applied step. See `StepLog`."""

    loss: float
    loss_terms: Mapping[str, float] = {}
    gradient_norm: float | None = None
    plugin_metrics: Mapping[str, float] = {}


class ThroughputMeter:
    def __init__(self, model_spec: ModelSpec, train: TrainConfig) -> None:
        self._batch_size = train.batch_size
        self._tflop_per_sample = estimate_training_flops(model_spec) / train.workers / 1e12
        self._peak_tflops = _get_peak_tflops(train)
        self._steps: list[StepMetrics] = []
        self._wait_seconds = 0.0
        self._replaced_count = 0
        self._interval_start = self._wait_start = time.perf_counter()

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def start_waiting(self) -> None:
        self._wait_start = time.perf_counter()

    def record_batch_arrival(self) -> None:
        self._wait_seconds += time.perf_counter() - self._wait_start

    def record_step_end(self, metrics: StepMetrics) -> None:
        self._steps.append(metrics)

    def exclude_seconds(self, seconds: float) -> None:
        """Leave a pause, such as a validation, out of the throughput."""
        self._interval_start += seconds

    def count_replaced(self, sample_count: int) -> None:
        self._replaced_count += sample_count

    def flush_step_log(
        self, step: int, learning_rate: float, peak_memory_bytes: float | None = None
    ) -> StepLog:
        """Return the statistics since the last flush, and reset them."""
        now = time.perf_counter()
        elapsed_seconds = now - self._interval_start
        samples_per_second = len(self._steps) * self._batch_size / elapsed_seconds
        tflops = samples_per_second * self._tflop_per_sample
        loss_terms = _average_by_name(metrics.loss_terms for metrics in self._steps)
        norms = [
            metrics.gradient_norm for metrics in self._steps if metrics.gradient_norm is not None
        ]
        log = StepLog(
            step=step,
            loss=fmean(metrics.loss for metrics in self._steps),
            learning_rate=learning_rate,
            samples_per_second=samples_per_second,
            data_wait=self._wait_seconds / elapsed_seconds,
            tflops=tflops,
            mfu=tflops / self._peak_tflops if self._peak_tflops else None,
            replaced_samples=self._replaced_count,
            gradient_norm=fmean(norms) if norms else None,
            peak_memory_gib=peak_memory_bytes and peak_memory_bytes / GIB,
            loss_terms=loss_terms,
            plugin_metrics=_average_by_name(metrics.plugin_metrics for metrics in self._steps),
        )
        self._replaced_count = 0
        self._steps = []
        self._wait_seconds = 0.0
        self._interval_start = now
        return log


def measure_peak_memory(device: torch.device) -> float:
    """Return the highest peak of any rank in bytes, as `StepLog` defines it. Call it on all."""
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device)
    else:
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    peak = torch.tensor(float(peak_bytes), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return float(peak)


def _average_by_name(entries: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values_by_name = defaultdict(list)
    for entry in entries:
        for name, value in entry.items():
            values_by_name[name].append(value)
    return {name: fmean(values) for name, values in values_by_name.items()}


def _get_peak_tflops(train: TrainConfig) -> float | None:
    if (train.device, train.precision) != ("cuda", "bf16"):
        return None
    device_name = torch.cuda.get_device_name()
    for gpu_model, peak_tflops in _PEAK_TFLOPS.items():
        if gpu_model in device_name:
            return peak_tflops
    return None
