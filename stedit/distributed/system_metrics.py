"""Periodic samples of the resource usage of the training workers' nodes.

W&B's own monitor is disabled: it queries cloud metadata endpoints, and sees only the driver's node.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import psutil
import ray
import ray.train

from stedit.distributed.ray_patches import get_container_memory, read_gpu_usage
from stedit.reporting.periodic import call_periodically

_SAMPLE_INTERVAL_SECONDS = 15
_MIB = 2**20
_GIB = 2**30


class SystemMetrics(NamedTuple):
    """The event that carries one sample of a node's resource usage."""

    node_address: str
    values: dict[str, float]


class SystemSampler:
    """A reader of this node's resource usage. Rates are averages since the previous sample."""

    def __init__(self) -> None:
        self._sample_time = time.monotonic()
        self._counters = _read_counters()

    def read_sample(self) -> dict[str, float]:
        """Return the CPU, memory, disk, network and GPU readings by name."""
        sample_time = time.monotonic()
        counters = _read_counters()
        elapsed_seconds = sample_time - self._sample_time
        values = {
            name: max(total - self._counters.get(name, total), 0) / elapsed_seconds
            for name, total in counters.items()
        }
        self._sample_time = sample_time
        self._counters = counters
        used_bytes, limit_bytes = _read_memory()
        values["memory_gib"] = used_bytes / _GIB
        values["memory_percent"] = 100 * used_bytes / limit_bytes
        values["disk_free_gib"] = psutil.disk_usage(tempfile.gettempdir()).free / _GIB
        for index, readings in enumerate(read_gpu_usage()):
            values |= {f"gpu{index}_{name}": value for name, value in readings.items()}
        return values


def monitor_node(send_event: Callable[[SystemMetrics], object]) -> AbstractContextManager[None]:
    """Return a context in which each node's first Ray Train worker sends that node's samples."""
    if ray.train.get_context().get_local_rank() != 0:
        return nullcontext()
    sampler = SystemSampler()
    node_address = ray.util.get_node_ip_address()

    def send_sample() -> None:
        with suppress(OSError, ray.exceptions.RayError):  # A lost sample must not fail the run.
            send_event(SystemMetrics(node_address, sampler.read_sample()))

    return call_periodically(send_sample, _SAMPLE_INTERVAL_SECONDS)


def _read_counters() -> dict[str, float]:
    """Return the node's cumulative counters, each named and scaled for its rate per second."""
    cpu_times = psutil.cpu_times()
    busy_seconds = cpu_times.user + cpu_times.nice + cpu_times.system
    counters = {"cpu_percent": 100 * busy_seconds / (psutil.cpu_count() or 1)}
    if disk := psutil.disk_io_counters():
        counters["disk_read_mib_per_second"] = disk.read_bytes / _MIB
        counters["disk_write_mib_per_second"] = disk.write_bytes / _MIB
    if network := psutil.net_io_counters():
        counters["network_sent_mib_per_second"] = network.bytes_sent / _MIB
        counters["network_received_mib_per_second"] = network.bytes_recv / _MIB
    return counters


def _read_memory() -> tuple[int, int]:
    """Return the (used, limit) bytes of the container, or else of the host."""
    memory = psutil.virtual_memory()
    container_memory = get_container_memory()
    if container_memory and container_memory[1] < memory.total:
        return container_memory
    return memory.total - memory.available, memory.total
