"""A run's `provenance.json`: the code, libraries and hardware of each training attempt."""

from datetime import datetime
from typing import Literal

from stedit.console import warn_once
from stedit.errors import InputError
from stedit.runs.code_version import CodeVersion, GitState, get_code_version
from stedit.runs.registry import Run
from stedit.storage.record import StrictModel

_FILE_NAME = "provenance.json"


class NodeGroup(StrictModel):
    """`count` cluster nodes with the same resources, as Ray schedules them."""

    count: int
    cpus: float
    gpus: float
    gpu_type: str | None

    def describe(self) -> str:
        nodes = "1 node" if self.count == 1 else f"{self.count} nodes, each"
        gpu_name = f"{self.gpu_type} GPU" if self.gpu_type else "GPU"
        gpus = f" and {self.gpus:g} × {gpu_name}" if self.gpus else ""
        return f"{nodes} with {self.cpus:g} × CPU{gpus}"


class Environment(StrictModel):
    """What a training attempt ran on. It has no host name, address or path."""

    code: CodeVersion
    project: GitState | None
    """The repository of the working directory, if that is not stedit's own."""
    python: str
    platform: str
    cpu_model: str | None
    """The CPU of the driver's node."""
    libraries: dict[str, str]
    nodes: list[NodeGroup]

    def describe(self) -> dict[str, str]:
        """Return one line of text for each of the code, project, software and hardware."""
        lines = {"code": self.code.describe()}
        if self.project:
            lines["project"] = self.project.describe()
        lines["system"] = ", ".join(
            filter(None, [f"Python {self.python}", self.platform, self.cpu_model])
        )
        lines["cluster"] = "; ".join(group.describe() for group in self.nodes)
        lines["libraries"] = ", ".join(map(" ".join, self.libraries.items()))
        return lines


class Attempt(StrictModel):
    time: datetime
    start_step: int
    environment: Environment


class _Provenance(StrictModel):
    format_version: Literal[1] = 1
    attempts: list[Attempt]


def read_attempts(run: Run) -> list[Attempt]:
    """Return the run's attempts, oldest first; none if the file is missing or unreadable."""
    try:
        return (run.directory / _FILE_NAME).read_record(_Provenance).attempts
    except FileNotFoundError:
        pass
    except InputError as error:
        warn_once(f"Ignoring the run's provenance: {error}")
    return []


def save_attempts(run: Run, attempts: list[Attempt]) -> None:
    (run.directory / _FILE_NAME).write_record(_Provenance(attempts=attempts))


def list_environment_changes(attempts: list[Attempt]) -> list[Attempt]:
    """Return the first of `attempts`, and each whose environment differs from the previous."""
    return [
        attempt
        for index, attempt in enumerate(attempts)
        if index == 0 or attempt.environment != attempts[index - 1].environment
    ]


def warn_if_code_differs(run: Run) -> None:
    """Warn if any stored step of `run` was trained by other stedit code, or by unrecorded code."""
    if not run.exists():
        return
    record = run.read_record()
    first_step = record.branched_from.step if record.branched_from else 0
    stored_step = record.recipe.get_step_count(record.phase)
    if not run.has_model():
        stored_step = run.get_checkpoint_step()
    if stored_step <= first_step:
        return

    current = get_code_version()
    other_versions = []
    for attempt in reversed(read_attempts(run)):
        # An attempt that stored no step before the next one started has no effect on the weights.
        if attempt.start_step < stored_step:
            stored_step = attempt.start_step
            if attempt.environment.code.source_digest != current.source_digest:
                other_versions.append(attempt.environment.code.describe())
    if stored_step > first_step:
        other_versions.append("an earlier stedit, which recorded no version")
    if other_versions:
        warn_once(
            f"Run {run.name} was trained by {' and '.join(dict.fromkeys(other_versions))}. This is "
            f"{current.describe()}: to train with this code alone, pass another --name."
        )
