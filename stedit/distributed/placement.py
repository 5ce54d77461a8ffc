"""Placement of workers on nodes. It rejects a run that does not fit, before any download."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util import placement_group, remove_placement_group

from stedit.config.model_schema import Model
from stedit.config.schema import Recipe
from stedit.console import logger
from stedit.distributed.cluster import TIMEOUT_SECONDS, get_cpu_count, get_gpu_count
from stedit.distributed.disks import estimate_disk_requirements, find_disk_shortage
from stedit.distributed.nodes import NODE_LABEL, Node, NodeResources, probe_nodes
from stedit.errors import InputError
from stedit.estimation.memory import (
    MemoryEstimate,
    estimate_inference_memory,
    estimate_training_memory,
    format_gib,
    suggest_memory_savings,
)
from stedit.models.model_card import ModelCard
from stedit.models.registry import get_model_spec
from stedit.models.spec import ModelSpec
from stedit.storage.hub import is_local_directory
from stedit.storage.path import StoragePath

_MAX_THREADS = 8
_NODE_LOST_REASON = "a node has disconnected"
_RUN_OVERHEAD_BYTES = 2 << 30
"""Host memory for a run's driver and data-loading processes."""
_SILENT_WAIT_SECONDS = 10
"""Wait before logging: under load, Ray takes seconds to release finished tasks' resources."""
_GRACE_SECONDS = 30
"""Minimum wait, so that the workers of a run that just ended can release their resources."""


class Placement(NamedTuple):
    cpu_count: float
    """CPUs per worker, and per data-loading task."""
    thread_count: int
    gpu_count: int
    """GPUs per worker."""
    selector: dict[str, str]
    """A Ray label selector that excludes the nodes with insufficient resources."""


def get_max_concurrent_runs(
    recipe: Recipe, run_directory: StoragePath, requested_count: int | None
) -> int:
    """Return how many runs of `recipe` can train concurrently, up to `requested_count`.

    Raise `InputError` if not even one fits the cluster.
    """
    train = recipe.train
    place_workers(recipe, run_directory)
    if train.device == "cuda":
        unsuitable_gpus = sum(
            node.gpu_count for node in _find_unsuitable_nodes(recipe, run_directory)
        )
        capacity = int(get_gpu_count() - unsuitable_gpus) // (train.workers + train.encoder_gpus)
    else:
        estimate = estimate_training_memory(get_model_spec(recipe.inputs, recipe.model), train)
        memory = ray.cluster_resources().get("memory", 0)
        run_bytes = train.workers * estimate.host + _RUN_OVERHEAD_BYTES
        capacity = int(min(get_cpu_count() // train.workers, memory // run_bytes))
    return max(1, min(capacity, requested_count or capacity))


def place_workers(
    recipe: Recipe, run_directory: StoragePath, cluster_fraction: float = 1, wait_minutes: float = 0
) -> Placement:
    """Wait until the cluster can hold the run's workers, and return their placement.

    `cluster_fraction` is the fraction of the cluster that the run may use. Wait up to
    `wait_minutes` for nodes, even if `train.wait_minutes` is lower, then raise `InputError`.
    """
    train = recipe.train
    deadline = time.monotonic() + 60 * wait_minutes
    wait_minutes = max(wait_minutes, train.wait_minutes)
    gpus_per_worker = 1 if train.device == "cuda" else 0
    if not gpus_per_worker and train.encoder_gpus:
        raise InputError(f"train.encoder_gpus={train.encoder_gpus} requires train.device=cuda")
    gpu_count = gpus_per_worker * train.workers + train.encoder_gpus
    if not wait_minutes and (gpu_count > get_gpu_count() or not get_cpu_count()):
        advice = "Lower train.workers" if get_gpu_count() else "Set train.device=cpu for a test run"
        raise InputError(
            f"this run needs {_format_amount(gpu_count, 'GPU')}, and the cluster has "
            f"{get_gpu_count():g} (and {get_cpu_count():g} CPUs). {advice}, join a larger "
            "cluster with --address, or set train.wait_minutes to wait for more nodes"
        )
    minimum_bundles: list[dict[str, float]] = (
        [{"GPU": 1}] * gpu_count if gpu_count else [{"CPU": 0.01}]
    )
    # A run that shares the cluster may have to wait for another run's evaluation.
    timeout_minutes = max(wait_minutes, TIMEOUT_SECONDS / 60 if cluster_fraction < 1 else 0)
    wait_for_resources(minimum_bundles, timeout_minutes)
    while True:
        try:
            unsuitable = _find_unsuitable_nodes(recipe, run_directory)
            break
        except InputError as error:  # Ray may have only just detected a lost node.
            if time.monotonic() > deadline:
                raise
            logger.warning(f"Waiting for nodes: {error}")
            wait_for_resources(minimum_bundles, timeout_minutes)
            time.sleep(30)
    # Workers take at most half of the cluster's CPUs, or Ray Data would starve them.
    cpu_percent = max(int(50 * cluster_fraction * get_cpu_count() / train.workers), 1)
    cpu_count = min(1.0, cpu_percent / 100)
    worker_bundle = {"CPU": cpu_count}
    if gpus_per_worker:
        worker_bundle["GPU"] = gpus_per_worker
    wait_for_resources([*[worker_bundle] * train.workers, {"CPU": cpu_count}], timeout_minutes)
    usable_cpus = int(cluster_fraction * (get_cpu_count() - 1))
    thread_count = min(max(1, usable_cpus // train.workers), _MAX_THREADS)
    return Placement(
        cpu_count, thread_count, gpus_per_worker, _create_exclusion_selector(unsuitable)
    )


def place_editors(card: ModelCard, wait_minutes: float) -> tuple[int, dict[str, Any]]:
    """Return how many replicas of a pretrained model can run, and their actors' options.

    Each takes one GPU. In a cluster without GPUs, one replica runs on a CPU if the model is small.
    """
    on_gpu = bool(get_gpu_count()) or card.model_spec.needs_gpu
    if on_gpu and not (get_gpu_count() or wait_minutes):
        raise InputError(
            "this model is too large to evaluate on a CPU, and the cluster has no GPU. Set "
            "train.wait_minutes if an autoscaler can start one"
        )
    wait_for_resources([{"GPU" if on_gpu else "CPU": 1}], wait_minutes)
    required = estimate_inference_memory(card.model_spec, card.precision, on_gpu)
    nodes = _find_candidate_nodes(card.model, on_gpu)

    def describe_shortage(resources: NodeResources) -> str | None:
        if missing_base := _describe_missing_base(resources):
            return missing_base
        available = resources.gpu_memory if on_gpu else resources.memory
        if available and available < required:
            return f"has {format_gib(available)}, but the model needs {format_gib(required)}"
        return None

    unsuitable = [node for node in nodes if describe_shortage(node.resources)]
    if len(unsuitable) == len(nodes):
        reason = _NODE_LOST_REASON
        if nodes:
            reason = f"node {nodes[0].address} {describe_shortage(nodes[0].resources)}"
        raise InputError(f"the cluster cannot run this model: {reason}")
    options = {"num_cpus": 0, "num_gpus": 1} if on_gpu else {"num_cpus": 1, "num_gpus": 0}
    actor_count = max(1, sum(node.gpu_count for node in nodes if node not in unsuitable))
    return actor_count, options | {"label_selector": _create_exclusion_selector(unsuitable)}


def _find_candidate_nodes(
    model: Model, on_gpu: bool, check_disk_space: Callable[[], str | None] = lambda: None
) -> list[Node]:
    """Probe the nodes, and return those with GPUs if `on_gpu`, else those with CPUs."""
    base_paths = [model.base] if model.base is not None and is_local_directory(model.base) else []
    return [
        node
        for node in probe_nodes(base_paths, check_disk_space)
        if (node.gpu_count if on_gpu else node.cpu_count)
    ]


def _describe_missing_base(resources: NodeResources) -> str | None:
    if not resources.missing_paths:
        return None
    advice = "Copy it to every node, or set model.base to a Hugging Face repository"
    return f"has no directory {resources.missing_paths[0]}. {advice}"


def _format_amount(amount: float, resource: str) -> str:
    """Return, for example, "1 GPU" or "0.5 CPUs"."""
    return f"1 {resource}" if amount == 1 else f"{amount:g} {resource}s"


def _create_exclusion_selector(nodes: list[Node]) -> dict[str, str]:
    """Return a label selector that excludes `nodes`, and so accepts nodes that join later."""
    node_ids = ",".join(node.id for node in nodes)
    return {NODE_LABEL: f"!in({node_ids})"} if nodes else {}


def wait_for_resources(bundles: list[dict[str, float]], timeout_minutes: float) -> None:
    """Wait until `bundles` can be scheduled, or raise `InputError` after `timeout_minutes`.

    Ray itself would wait forever. The request also makes an autoscaler start nodes.
    """
    group = placement_group(bundles)
    totals = {name: sum(bundle.get(name, 0) for bundle in bundles) for name in ("GPU", "CPU")}
    requested = " and ".join(_format_amount(total, name) for name, total in totals.items() if total)
    try:
        if group.wait(_SILENT_WAIT_SECONDS):
            return
        timeout_seconds = max(60 * timeout_minutes, _GRACE_SECONDS)
        logger.info(f"Waiting up to {timeout_seconds:g} s for {requested}")
        if group.wait(timeout_seconds):
            return
    finally:
        remove_placement_group(group)
    free = ray.available_resources()
    raise InputError(
        f"the cluster could not allocate {requested}: {free.get('GPU', 0):g} GPUs and "
        f"{free.get('CPU', 0):g} CPUs are free. Stop other jobs, or increase train.wait_minutes"
    )


def _find_unsuitable_nodes(recipe: Recipe, run_directory: StoragePath) -> list[Node]:
    """Return the nodes with insufficient resources. Raise `InputError` if too few others remain."""
    train = recipe.train
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    estimate = estimate_training_memory(model_spec, train)
    on_gpu = train.device == "cuda"
    nodes = _find_candidate_nodes(
        recipe.model,
        on_gpu,
        lambda: find_disk_shortage(estimate_disk_requirements(recipe, model_spec, run_directory)),
    )
    # On CPUs the workers are spread evenly, and on GPUs they are packed.
    workers_per_cpu_node = math.ceil(train.workers / max(len(nodes), 1))
    workers_per_node = {
        node.id: min(node.gpu_count, train.workers) if on_gpu else workers_per_cpu_node
        for node in nodes
    }
    shortages = {
        node.id: describe_missing_resources(node, workers_per_node[node.id], estimate, model_spec)
        for node in nodes
    }
    unsuitable = [node for node in nodes if shortages[node.id]]
    capacity = sum(
        node.gpu_count if on_gpu else workers_per_cpu_node
        for node in nodes
        if not shortages[node.id]
    )
    if capacity < train.workers + train.encoder_gpus:
        reason = _NODE_LOST_REASON
        if unsuitable:
            reason = f"node {unsuitable[0].address} {shortages[unsuitable[0].id]}"
        raise InputError(
            f"this run does not fit the cluster: {reason}. `stedit plan` estimates its requirements"
        )
    return unsuitable


def describe_missing_resources(
    node: Node, worker_count: int, estimate: MemoryEstimate, model_spec: ModelSpec
) -> str | None:
    """Return why `node` cannot hold `worker_count` workers, or None if it can."""
    resources = node.resources
    train = estimate.train
    if resources.missing_paths:
        return _describe_missing_base(resources)
    if train.device == "cuda" and resources.gpu_memory:
        gpu_description = f"has GPUs of {format_gib(resources.gpu_memory)}"
        if estimate.gpu > resources.gpu_memory:
            savings = suggest_memory_savings(model_spec, train)
            return f"{gpu_description}, but a worker needs {format_gib(estimate.gpu)}. {savings}"
        if estimate.encoder_gpu > resources.gpu_memory:
            required = format_gib(estimate.encoder_gpu)
            return f"{gpu_description}, but the encoders need {required}. Raise train.encoder_gpus"
    if worker_count * estimate.host > resources.memory:
        return (
            f"has {format_gib(resources.memory)} of memory, but needs {format_gib(estimate.host)} "
            f"for each of {worker_count} workers"
        )
    return resources.disk_shortage
