"""The Ray Serve application. A Serve config names `stedit.serving.app:build`.

The `gateway` deployment handles HTTP and selects the model. The replicas of the `editor` deployment
load the model and batch its passes.
"""

import asyncio
import os
import re
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from stedit.distributed.ray_patches import restrict_replica_grpc_to_loopback
from stedit.errors import InputError, RunError
from stedit.languages import Script
from stedit.serving.jobs import DetectedWord, EditJob, EditResult, ModelUnavailableError
from stedit.serving.model_selection import ModelSelector, ServedModel
from stedit.serving.model_watcher import ModelWatcher
from stedit.serving.settings import ServerConfig
from stedit.storage.path import open_store

_APPLICATION_NAME = "stedit"
_MAX_ATTEMPTS = 3
_REPLICA_CHECK_SECONDS = 60
# By default glibc retains each thread's peak allocation in a separate arena, so memory use grows.
_EDITOR_RUNTIME_ENV = {"env_vars": {"MALLOC_ARENA_MAX": "1"}}
_DEPLOYMENT_OPTIONS = {"health_check_period_s": 2, "logging_config": {"enable_access_log": False}}


class _Editor:
    """The `editor` deployment, which wraps a `ReplicaWorker`."""

    async def __init__(self, selector: ModelSelector, config: ServerConfig) -> None:  # type: ignore[misc]
        restrict_replica_grpc_to_loopback()
        # Ray leaves all GPUs visible to an actor that was assigned none.
        gpu_ids = ray.get_gpu_ids()
        if not gpu_ids:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from stedit.serving.replica import ReplicaWorker  # Only replicas need to import torch.

        self._generate_batch.set_max_batch_size(config.batch)
        self._worker = ReplicaWorker(self._generate_batch, "cuda" if gpu_ids else None)
        # Load the model here, so that Serve routes no request to the replica before it is ready.
        watcher = ModelWatcher(selector, self._worker.load_model)
        await watcher.refresh_model()
        if watcher.current is None:
            raise InputError(watcher.problems[0])

    # No batch timeout: the passes that arrive while one batch runs form the next batch.
    @serve.batch(max_batch_size=1, batch_wait_timeout_s=0)  # type: ignore[untyped-decorator]
    async def _generate_batch(self, passes: list[Any]) -> list[Any]:
        from stedit.serving.replica import generate_batch

        return await generate_batch(passes)

    async def call_worker(self, method: str, *arguments: Any) -> Any:
        """Call the worker's `method`. Expected errors are returned instead of raised."""
        try:
            return await getattr(self._worker, method)(*arguments)
        except (InputError, RunError, ModelUnavailableError) as error:
            return error.with_traceback(None)  # If raised, Ray would log it and wrap its message.


class _ReplicaClient:
    """An implementation of `Replicas` over the `editor` deployment's handle."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._replica_count = 0
        self._replica_count_time = 0.0

    async def load_model(self, served: ServedModel) -> None:
        # Load on one replica first, so that a broken model affects only that replica.
        await self._call_replica("load_model", served)
        broadcast = self._handle.broadcast("call_worker", "load_model", served)
        for result in await broadcast.results_async(return_exceptions=True):
            if isinstance(result, ModelUnavailableError):
                raise result

    async def edit_image(self, served: ServedModel, job: EditJob) -> EditResult:
        return await self._await_while_replicas_run(self._call_replica("edit_image", served, job))

    async def detect_words(self, image: BytesIO, script: Script) -> list[DetectedWord]:
        return await self._await_while_replicas_run(
            self._call_replica("detect_words", image, script)
        )

    async def count_replicas(self) -> int:
        """Return the number of running replicas, cached for one second."""
        if time.monotonic() > self._replica_count_time + 1:
            status = await asyncio.to_thread(serve.status)
            editor = status.applications[self._handle.app_name].deployments["editor"]
            self._replica_count = editor.replica_states.get("RUNNING", 0)
            self._replica_count_time = time.monotonic()
        return self._replica_count

    async def _await_while_replicas_run(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Await `call`, and raise `RunError` if no replica is running at a periodic check.

        Serve itself would let a request wait indefinitely for a replica.
        """
        task = asyncio.create_task(call)
        try:
            while True:
                done, _ = await asyncio.wait([task], timeout=_REPLICA_CHECK_SECONDS)
                if done:
                    return task.result()
                if not await self.count_replicas():
                    raise RunError("no replica is running: try again later")
        finally:
            task.cancel()

    async def _call_replica(self, method: str, *arguments: Any) -> Any:
        """Call `method` on a replica, and retry if the replica dies. Requests are idempotent."""
        for _ in range(_MAX_ATTEMPTS):
            try:
                result = await self._handle.call_worker.remote(method, *arguments)
            except ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError:
                continue
            except RayServeException as error:
                raise RunError(f"no replica is available: {error}") from None
            if isinstance(result, Exception):
                raise result
            return result
        raise RunError(f"{_MAX_ATTEMPTS} replicas died while processing this request")


@serve.ingress()
class _Gateway:
    """The `gateway` deployment, which serves the HTTP API and watches the store for models."""

    async def __init__(self, editor: Any, selector: ModelSelector, config: ServerConfig) -> None:  # type: ignore[misc]
        restrict_replica_grpc_to_loopback()
        from stedit.serving.admission import AdmissionController
        from stedit.serving.api import create_api

        admission = AdmissionController(config.get_token(), config.queue)
        replica_client = _ReplicaClient(editor)
        watcher = ModelWatcher(selector, replica_client.load_model)
        await watcher.refresh_model()
        self._watch_task = asyncio.create_task(watcher.poll_store())
        self._api = create_api(watcher, replica_client, admission)

    def __serve_build_asgi_app__(self) -> Any:
        return self._api


def build(args: ServerConfig) -> serve.Application:
    """Return the application for a Serve config, by default with one replica and no GPU."""
    selector = ModelSelector.from_model_name(open_store(args.store), args.model, args.base)
    return _bind_application(args, selector, max_replicas=1, gpus_per_replica=0)


def _bind_application(
    config: ServerConfig, selector: ModelSelector, max_replicas: int, gpus_per_replica: int
) -> serve.Application:
    editor = serve.deployment(
        name="editor",
        max_ongoing_requests=2 * config.batch,
        ray_actor_options={
            "num_cpus": 1,
            "num_gpus": gpus_per_replica,
            "runtime_env": _EDITOR_RUNTIME_ENV,
        },
        autoscaling_config={
            "min_replicas": 1,
            "max_replicas": max_replicas,
            "target_ongoing_requests": config.batch,
            "upscale_delay_s": 5,
            "look_back_period_s": 11,
            "downscale_delay_s": 300,
        },
        **_DEPLOYMENT_OPTIONS,
    )(_Editor)
    # `AdmissionController` returns the 429s, so Serve's limit is higher, also for health checks.
    gateway = serve.deployment(
        name="gateway",
        max_ongoing_requests=2 * config.queue + 64,
        max_queued_requests=1024,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        ray_actor_options={"num_cpus": 0},
        **_DEPLOYMENT_OPTIONS,
    )(_Gateway)
    return gateway.bind(editor.bind(selector, config), selector, config)


@contextmanager
def run_application(
    config: ServerConfig,
    selector: ModelSelector,
    host: str,
    port: int,
    max_replica_count: int,
    gpu_count: int,
) -> Iterator[None]:
    """Run the application on the current Ray cluster for the duration of the block.

    `max_replica_count` is the autoscaling maximum, and `gpu_count` is the GPU count per replica.
    """
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        logging_config=_DEPLOYMENT_OPTIONS["logging_config"],
    )
    try:
        try:
            serve.run(
                _bind_application(config, selector, max_replica_count, gpu_count),
                name=_APPLICATION_NAME,
            )
        except RuntimeError as error:
            # Serve passes a replica's error on as the text of its traceback.
            if error_match := re.search(r"stedit\.errors\.InputError: (.*)", str(error)):
                raise InputError(error_match[1]) from None
            raise
        yield
    finally:
        serve.delete(_APPLICATION_NAME)
