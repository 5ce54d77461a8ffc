"""Probes of each cluster node's memory, disk space and access to local paths."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ray

from stedit.distributed.ray_patches import get_min_gpu_memory, get_node_memory
from stedit.errors import InputError, RunError
from stedit.storage.path import StoragePath

NODE_LABEL = "ray.io/node-id"
_PROBE_TIMEOUT_SECONDS = 300


class NodeResources(NamedTuple):
    """The result of probing one node. Memory sizes are in bytes."""

    memory: int
    gpu_memory: int | None
    """The memory of the node's smallest GPU, or None if NVML reports none."""
    disk_shortage: str | None
    """A description of the node's disk space shortage, if it has one."""
    missing_paths: list[str]
    """The probed paths that do not exist on the node."""


class Node(NamedTuple):
    id: str
    address: str
    cpu_count: float
    gpu_count: int
    resources: NodeResources


def probe_nodes(
    paths: Sequence[str], check_disk_space: Callable[[], str | None] = lambda: None
) -> list[Node]:
    """Return every live node, after looking for `paths` and calling `check_disk_space` on it."""
    live_nodes = [entry for entry in ray.nodes() if entry["Alive"]]
    local_id = ray.get_runtime_context().get_node_id()
    # Within a Tune trial, a task would otherwise be bound to the trial's own node.
    remote_probe = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(_probe_local_node)
    pending_probes = {}
    for entry in live_nodes:
        node_id = entry["NodeID"]
        if node_id != local_id:
            node_probe = remote_probe.options(label_selector={NODE_LABEL: node_id})
            pending_probes[node_id] = node_probe.remote(paths, check_disk_space)
    nodes = []
    for entry in live_nodes:
        node_id = entry["NodeID"]
        address = entry["NodeManagerAddress"]
        try:
            probe_result = (
                _probe_local_node(paths, check_disk_space)
                if node_id == local_id
                else _wait_for_probe(node_id, pending_probes[node_id])
            )
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise RunError(f"node {address} cannot run stedit: {reason}") from error
        if probe_result:
            cpu_count = entry["Resources"].get("CPU", 0)
            gpu_count = int(entry["Resources"].get("GPU", 0))
            nodes.append(Node(node_id, address, cpu_count, gpu_count, probe_result))
    return nodes


def _wait_for_probe(node_id: str, task: ray.ObjectRef[NodeResources]) -> NodeResources | None:
    """Return `task`'s result, or None if its node is lost, which Ray detects in about 30 s."""
    deadline = time.monotonic() + _PROBE_TIMEOUT_SECONDS
    while any(entry["Alive"] and entry["NodeID"] == node_id for entry in ray.nodes()):
        try:
            return ray.get(task, timeout=2)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) or time.monotonic() > deadline:
                raise
            time.sleep(1)
    ray.cancel(task)
    return None


def _probe_local_node(
    paths: Sequence[str], check_disk_space: Callable[[], str | None]
) -> NodeResources:
    missing_paths = [path for path in paths if not Path(path).exists()]
    return NodeResources(get_node_memory(), get_min_gpu_memory(), check_disk_space(), missing_paths)


def check_shared_paths(label: str, directory: StoragePath, probe_path: Path | None = None) -> None:
    """Raise `InputError` if `directory` is a local path that some node cannot access.

    If `probe_path` is given, look for that path instead. `label` starts the error message.
    """
    if not directory.is_local:
        return
    for node in probe_nodes([str(probe_path or directory)]):
        if node.resources.missing_paths:
            raise InputError(
                f"{label} {directory} is a local path that node {node.address} cannot access: with "
                "several nodes, use an s3:// URI or a filesystem that all of them mount"
            )
