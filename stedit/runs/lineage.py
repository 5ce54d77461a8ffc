"""The lineage of runs: which run each one started, branched or was sampled from."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from stedit.errors import InputError
from stedit.runs.registry import Run, RunRecord

type Relation = Literal["started", "branched", "sampled"]
type RunRecords = Mapping[Run, RunRecord]


class RunSource(NamedTuple):
    """What a run took its initial weights from."""

    relation: Relation
    name: str
    """RUN, RUN@STEP, or the name of a model's directory."""
    run: Run | None
    """None if that run was deleted, or the model is not from this store."""
    step: int | None


def find_source(run: Run, records: RunRecords) -> RunSource | None:
    """Return the source of `run` among `records`, or None if it has no initial model."""
    record = records[run]
    relation: Relation = "branched" if record.branched_from else "started"
    if record.sampled_from:  # The other lineage fields are copies of its source's.
        relation = "sampled"
        record = record.model_copy(update={"parent": record.sampled_from, "branched_from": None})
    name = record.parent_name
    if name is None:
        return None
    run_name, _, step_text = name.partition("@")
    step = int(step_text) if step_text.isdecimal() else None
    candidate = Run(run.directory.parent / run_name)
    if candidate == run or candidate not in records:
        return RunSource(relation, name, None, step)
    # The name may also be that of another store's run, or of a deleted run's successor.
    digest = _read_digest(candidate, step) if relation == "started" else None
    if digest:
        is_source = digest == record.parent_digest
    else:
        is_source = record.finished is None or records[candidate].started <= record.started
    return RunSource(relation, name, candidate if is_source else None, step)


def list_ancestors(run: Run, records: RunRecords) -> list[RunSource]:
    """Return the source of `run`, then that run's source, and so on."""
    ancestors = []
    visited = {run}
    while source := find_source(run, records):
        ancestors.append(source)
        if source.run is None or source.run in visited:
            break
        run = source.run
        visited.add(run)
    return ancestors


def find_children(run: Run, records: RunRecords) -> dict[Run, RunSource]:
    """Return the runs whose source is `run` or one of its steps."""
    sources = {other: find_source(other, records) for other in records}
    return {other: source for other, source in sources.items() if source and source.run == run}


def _read_digest(run: Run, step: int | None) -> str | None:
    """Return the digest of the model of `run` or of its `step`, or None if it is unreadable."""
    model_owner = run if step is None else Run(run.get_step_directory(step))
    try:
        return model_owner.read_model_digest()
    except OSError, InputError:
        return None
