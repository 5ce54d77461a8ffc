"""Interleaved timing, so that background load slows the baseline and stedit equally."""

import time
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from typing import NamedTuple

import torch


class Spread(NamedTuple):
    median: float
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, values: list[float]) -> Spread:
        return cls(median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.3g} [{self.minimum:.3g}, {self.maximum:.3g}]"


class Row(NamedTuple):
    """Seconds for the same job in each repetition, for the baseline and for stedit."""

    baseline: list[float]
    ours: list[float]
    flop_ratio: float | None = None
    """Baseline FLOPs over stedit's at 12 B parameters, including the encoders."""
    our_flops: float | None = None
    """stedit's FLOPs for the job, at the measured model size."""

    @property
    def ratio(self) -> Spread:
        return Spread.from_values(
            [slow / fast for slow, fast in zip(self.baseline, self.ours, strict=True)]
        )


type Rows = Iterator[tuple[str, Row]]


def measure_seconds(job: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_interleaved(
    jobs: Mapping[str, Callable[[], object]], repetition_count: int
) -> dict[str, list[float]]:
    """Time `jobs` alternately, `repetition_count` times each, and return the seconds by job name.

    On a GPU, each job first runs one warmup to compile and select kernels.
    """
    warmup_count = 1 if torch.cuda.is_available() else 0
    seconds = [
        {name: measure_seconds(job) for name, job in jobs.items()}
        for _ in range(warmup_count + repetition_count)
    ]
    return {name: [repetition[name] for repetition in seconds[warmup_count:]] for name in jobs}
