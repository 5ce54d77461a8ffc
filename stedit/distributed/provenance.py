"""Recording of the code, libraries and cluster that a training attempt runs on."""

import platform
import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import ray

from stedit.runs.code_version import get_code_version, read_project_state
from stedit.runs.provenance import Attempt, Environment, NodeGroup, read_attempts, save_attempts
from stedit.runs.registry import Run

_LIBRARIES = (
    *("torch", "deepspeed", "ray", "diffusers", "transformers", "peft", "bitsandbytes", "triton"),
    *("numpy", "pillow", "opencv-python-headless", "pyarrow", "onnxruntime", "rapidocr"),
)
"""The distributions that affect the weights, the batches or the validation scores."""
_ACCELERATOR_PREFIX = "accelerator_type:"


def record_provenance(run: Run) -> None:
    """Append an attempt to the run's provenance. Call it on the driver, under the run's lease."""
    environment = Environment(
        code=get_code_version(),
        project=read_project_state(),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        cpu_model=_read_cpu_model(),
        libraries=_read_library_versions(),
        nodes=_list_node_groups(),
    )
    branch_point = run.read_record().branched_from
    start_step = max(run.get_checkpoint_step(), branch_point.step if branch_point else 0)
    attempt = Attempt(time=datetime.now(UTC), start_step=start_step, environment=environment)
    save_attempts(run, [*read_attempts(run), attempt])


def _read_library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _read_cpu_model() -> str | None:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return None


def _list_node_groups() -> list[NodeGroup]:
    """Return the live nodes, grouped by their resources. This needs no task on any node."""
    counts = Counter[tuple[float, float, str]]()
    for node in ray.nodes():
        if node["Alive"]:
            resources = node["Resources"]
            accelerators = (name for name in resources if name.startswith(_ACCELERATOR_PREFIX))
            gpu_type = next(accelerators, "").removeprefix(_ACCELERATOR_PREFIX)
            counts[resources.get("CPU", 0), resources.get("GPU", 0), gpu_type] += 1
    return [
        NodeGroup(count=count, cpus=cpus, gpus=gpus, gpu_type=gpu_type or None)
        for (cpus, gpus, gpu_type), count in sorted(counts.items())
    ]
