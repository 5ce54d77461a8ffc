"""Connection to a Ray cluster, existing or embedded (local only), and a distributed `map`."""

import os
import pickle
import secrets
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import cv2
import ray
import ray.data

from stedit.distributed import fork_server
from stedit.distributed.failures import unwrap_remote_errors
from stedit.distributed.ray_patches import (
    disable_autoscaler_and_metrics,
    disable_placement_group_cleaner,
    replace_worker_setup_script,
    restrict_cluster_to_loopback,
)
from stedit.errors import InputError

TIMEOUT_SECONDS = 4 * 3600
"""How long a worker waits for a live peer, which may be downloading a 34 GB base model."""
# Ray reads the token once per process, so a second embedded cluster must use the same one.
_AUTH_TOKEN = secrets.token_hex(32)
_EMBEDDED_ENV_VAR = "STEDIT_EMBEDDED_CLUSTER"
_TRAINING_MODULES = (
    "stedit.distributed.dataset_writer",
    "stedit.distributed.study_runner",
    "stedit.distributed.train_worker",
    "stedit.models.flux.denoiser",
    "deepspeed",
    "stedit.models.flux.pretrained_encoders",
    "stedit.models.diffste.denoiser",
    "rapidocr.main",
)
"""The fork server's imports, in the order in which a training run first needs them."""
_MODULES_BY_WORKFLOW = {
    "prepare": ("stedit.distributed.dataset_writer",),
    "serve": ("stedit.serving.app",),
}
"""The fork server's imports for workflows whose forked workers run no model."""
_open_result_iterators: WeakSet[Generator[Any]] = WeakSet()


@contextmanager
def connect_cluster(
    address: str | None = None, many_runs: bool = False, workflow_name: str = ""
) -> Iterator[None]:
    """Connect to a Ray cluster for the duration of the context.

    Use this process's existing connection, else the cluster at `address` or RAY_ADDRESS, else an
    embedded one. `many_runs` tunes an embedded cluster for concurrent runs, and `workflow_name`
    selects the modules that it preloads.
    """
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with _join_cluster(address) if address else _start_embedded_cluster(many_runs, workflow_name):
        try:
            yield
        finally:
            # An iterator left open by an error would later try to reconnect, and hang the process.
            for results in list(_open_result_iterators):
                results.close()
            ray.shutdown()


def get_cpu_count() -> float:
    return float(ray.cluster_resources().get("CPU", 0))


def get_gpu_count() -> float:
    return float(ray.cluster_resources().get("GPU", 0))


def create_task_dataset(count: int) -> ray.data.Dataset:
    """Return an order-preserving dataset of `range(count)`, with one row per block."""
    dataset = ray.data.range(count, override_num_blocks=count)
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = TIMEOUT_SECONDS
    dataset.context.raise_original_map_exception = True
    return dataset


def map_distributed[Result](
    function: Callable[[int], Result], indices: range, actor_count: int = 0, **options: Any
) -> Iterator[Result]:
    """Return an iterator over `function(i)` for each i in `indices`, in order, run on Ray Data.

    Each call is a task or, with `actor_count` > 0, runs on a pool of that size, which ends with the
    iterator. `options` go to `Dataset.map`.
    """

    def run_task(task: dict[str, Any]) -> dict[str, bytes]:
        cv2.setNumThreads(1)
        return {"result": pickle.dumps(function(indices[task["id"]]))}

    class TaskRunner:
        def __call__(self, task: dict[str, Any]) -> dict[str, bytes]:
            return run_task(task)

    def iterate_results() -> Generator[Result]:
        if not indices:
            return
        dataset = create_task_dataset(len(indices))
        if actor_count:
            # An actor that queued several tasks would leave the others idle.
            pool = ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=actor_count,
                max_size=actor_count,
                max_tasks_in_flight_per_actor=1,
            )
            dataset = dataset.map(TaskRunner, compute=pool, **options)
        else:
            dataset = dataset.map(run_task, **options)
        with unwrap_remote_errors():
            for row in dataset.iter_rows():
                yield pickle.loads(row["result"])

    results = iterate_results()
    _open_result_iterators.add(results)
    return results


def create_driver_context() -> AbstractContextManager[Any]:
    """Return the context that every process must enter before it starts Ray Train.

    On an embedded cluster, it disables the placement group cleaner, which would wait for the
    dashboard server after each run. That cluster has no such server, and ends with the command.
    """
    if _EMBEDDED_ENV_VAR not in os.environ:
        return nullcontext()
    return disable_placement_group_cleaner()


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    try:
        ray.init(address=address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
    yield


@contextmanager
def _start_embedded_cluster(many_runs: bool, workflow_name: str) -> Iterator[None]:
    environment = {
        _EMBEDDED_ENV_VAR: "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
        "RAY_worker_niceness": "0",
        # A new worker may have to wait for one of the fork server's imports.
        "RAY_worker_register_timeout_seconds": "300",
        # With concurrent runs, Ray would kill a data reader after one idle second, and the next
        # would repeat the imports. Idle workers cost memory, so a single run keeps Ray's default.
        "RAY_idle_worker_killing_time_threshold_ms": "60000" if many_runs else "1000",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        # glibc would return each step's tensor memory to the kernel, then page-fault it in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with (
        patch.dict(os.environ, environment),
        restrict_cluster_to_loopback(),
        create_driver_context(),
        _fork_workers(workflow_name) if fork_server.is_fork_server_enabled() else nullcontext(),
    ):
        with disable_autoscaler_and_metrics():
            ray.init(address="local", include_dashboard=False)
        yield


@contextmanager
def _fork_workers(workflow_name: str) -> Iterator[None]:
    """Make a cluster that starts within the context fork its workers from a preloaded server."""
    modules = _MODULES_BY_WORKFLOW.get(workflow_name, _TRAINING_MODULES)
    with (
        fork_server.start_fork_server(modules) as socket_path,
        patch.dict(os.environ, {fork_server.SOCKET_ENV_VAR: socket_path}),
        replace_worker_setup_script(fork_server.__file__),
    ):
        yield
