"""Every use of Ray's private modules and attributes. Review this file when upgrading Ray.

Ray Data, Train and Serve take seconds to import, so only the functions that need them import them.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import get_cgroup_mem_stats
from ray._private.worker import get_dashboard_url

_THROTTLE_SECONDS = 0.1
_WRAPPED_ERROR_ATTRIBUTES = ("cause", "_base_exc", "controller_failure")


@contextmanager
def restrict_cluster_to_loopback() -> Iterator[None]:
    """Keep a cluster that starts in this context from using any address but 127.0.0.1."""
    with (
        # Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, which keeps it on loopback, at import.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, Ray starts this server, which then only
        # queries cloud metadata endpoints to identify the host. No setting prevents that.
        patch.object(Node, "start_api_server"),
    ):
        yield


@contextmanager
def disable_autoscaler_and_metrics() -> Iterator[None]:
    """Start a cluster in this context without the autoscaler, and with a minimal dashboard agent.

    Ray starts that agent, which exports no metrics, if the dashboard's dependencies are missing.
    """
    with (
        patch.object(Node, "start_monitor"),
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield


def replace_worker_setup_script(script_path: str) -> AbstractContextManager[Any]:
    """Return a context in which a new cluster starts each worker through `script_path`."""
    return patch.object(ray_constants, "SETUP_WORKER_FILENAME", script_path)


def restrict_replica_grpc_to_loopback() -> None:
    """Bind this Serve replica's gRPC port to 127.0.0.1 if that is the node's address.

    Serve otherwise binds it on every interface, regardless of the node's address.
    """
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


@cache
def create_file_store_backend_class() -> type:
    """Return a Ray Train backend whose workers rendezvous through a temporary file.

    `TorchConfig` supports only the TCP store, which listens on every interface.
    """
    from ray.train._internal.base_worker_group import BaseWorkerGroup
    from ray.train.torch import TorchConfig, config

    class FileStoreBackend(config._TorchBackend):
        def on_start(self, worker_group: BaseWorkerGroup, backend_config: TorchConfig) -> None:
            self._directory = TemporaryDirectory(prefix="stedit-rendezvous-")
            init_method = Path(self._directory.name, "store").as_uri()
            world_size = len(worker_group)
            worker_group.execute(config._set_torch_distributed_env_vars)
            futures = [
                worker_group.execute_single_async(
                    rank,
                    config._setup_torch_process_group,
                    backend_config.backend,
                    rank,
                    world_size,
                    init_method,
                    backend_config.timeout_s,
                )
                for rank in range(world_size)
            ]
            ray.get(futures)

        def on_shutdown(self, worker_group: BaseWorkerGroup, backend_config: TorchConfig) -> None:
            super().on_shutdown(worker_group, backend_config)
            self._directory.cleanup()

    return FileStoreBackend


def disable_placement_group_cleaner() -> AbstractContextManager[Any]:
    """Return a context in which Ray Train's placement group cleaner is a no-op.

    After each run, the cleaner waits for the dashboard server, even if the cluster has none.
    """
    from ray.train.v2._internal.execution.callback import RayTrainCallback
    from ray.train.v2.api import data_parallel_trainer

    return patch.object(data_parallel_trainer, "PlacementGroupCleanerCallback", RayTrainCallback)


@cache
def create_throttle_callback_class() -> type:
    """Return a callback class that sleeps in each iteration of Ray Data's scheduling loop.

    When the buffer is full, that loop busy-waits and takes the GIL from the training loop.
    """
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class ThrottleCallback(ExecutionCallback):
        def on_execution_step(self, executor: object) -> None:
            time.sleep(_THROTTLE_SECONDS)

    return ThrottleCallback


def has_dashboard() -> bool:
    """Return whether the connected cluster runs Ray's dashboard server."""
    return bool(get_dashboard_url())


def is_ray_train_error(error: BaseException) -> bool:
    """Return whether `error` is a Ray Train error. Their base class is private."""
    from ray.train.v2._internal.exceptions import RayTrainError

    return isinstance(error, RayTrainError)


def get_wrapped_errors(error: BaseException) -> list[BaseException]:
    """Return the errors that `error` wraps. Each Ray wrapper uses a different attribute."""
    values = [getattr(error, name, None) for name in _WRAPPED_ERROR_ATTRIBUTES]
    values += getattr(error, "worker_failures", {}).values()
    return [value for value in values if isinstance(value, BaseException)]


def get_remote_traceback(error: BaseException) -> str | None:
    """Return the traceback text in a Ray wrapper. Ray Train's attribute for it is private."""
    return getattr(error, "traceback_str", None) or getattr(error, "_traceback_str", None)


def get_node_memory() -> int:
    """Return this node's memory in bytes. Unlike psutil, Ray applies the container's limit."""
    return get_system_memory()


def get_container_memory() -> tuple[int, int] | None:
    """Return the cgroup's (used, limit) bytes, or None. psutil reports only the host's memory."""
    return get_cgroup_mem_stats()


def get_min_gpu_memory() -> int | None:
    """Return the memory of this node's smallest GPU in bytes, or None if NVML reports no GPU.

    Ray's vendored NVML binding needs no other dependency and, unlike torch, no CUDA context.
    """
    from ray._private.thirdparty import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return min((pynvml.nvmlDeviceGetMemoryInfo(gpu).total for gpu in handles), default=None)
    except pynvml.NVMLError:
        return None


def read_gpu_usage() -> list[dict[str, float]]:
    """Return the current readings of each of this node's GPUs, except those that NVML lacks."""
    from ray._private.thirdparty import pynvml

    readers = {
        "utilization_percent": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_gib": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**30,
        "power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(
            gpu, pynvml.NVML_TEMPERATURE_GPU
        ),
    }
    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpus = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    usage: list[dict[str, float]] = [{} for _ in gpus]
    for gpu, readings in zip(gpus, usage, strict=True):
        for name, read_value in readers.items():
            with suppress(pynvml.NVMLError):
                readings[name] = read_value(gpu)
    return usage


def list_serve_deployments(application: Any) -> list[Any]:
    """Return a Serve application's deployments, so that tests can check them without a cluster."""
    from ray.serve._private.build_app import build_app

    return build_app(application, name="stedit").deployments


def validate_launcher_config(config: dict[str, Any]) -> None:
    """Check `config` as `ray up` does, so that tests can validate it without starting nodes."""
    from ray.autoscaler._private.util import validate_config

    validate_config(config)
