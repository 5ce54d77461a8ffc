"""Deletion of runs, datasets and studies that nothing else needs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stedit.data.shards import Dataset
from stedit.errors import InputError
from stedit.runs.best import acquire_best_lease, remove_from_best_record
from stedit.runs.deletion import delete_run_files
from stedit.runs.lineage import RunRecords
from stedit.runs.registry import BEST, Run, read_run_records
from stedit.serving.model_selection import remove_fallbacks
from stedit.storage.lease import acquire_lease, is_lease_held
from stedit.storage.path import NAME_PATTERN, StoragePath, open_store
from stedit.storage.record import compute_hash
from stedit.studies.search_space import SweepState
from stedit.workflows.arguments import StoreLike
from stedit.workflows.dependencies import (
    Dependency,
    list_dependencies,
    list_running_study_dependencies,
)

type ItemKind = Literal["run", "dataset", "study"]
_DIRECTORIES: dict[ItemKind, str] = {"study": "studies", "run": "runs", "dataset": "datasets"}
_USAGES: dict[ItemKind, str] = {"run": "", "dataset": "--dataset ", "study": "--study "}


@dataclass(frozen=True)
class DeletedItem:
    kind: ItemKind
    name: str
    size_bytes: int


@dataclass(frozen=True)
class DeletionResult:
    deleted: list[DeletedItem]
    dry_run: bool
    """True if `deleted` only lists what would be deleted."""

    @property
    def freed_bytes(self) -> int:
        return sum(item.size_bytes for item in self.deleted)


class _Item(NamedTuple):
    """A run, dataset or study to delete."""

    store: StoragePath
    kind: ItemKind
    name: str

    @property
    def directory(self) -> StoragePath:
        return self.store / _DIRECTORIES[self.kind] / self.name

    @property
    def lease_directory(self) -> StoragePath:
        """Return the directory whose lease a writer of this item holds."""
        if self.kind == "dataset":
            return Dataset(self.directory).scratch_directory
        return self.directory

    def exists(self) -> bool:
        return (
            self.directory.is_symlink() or self.directory.exists() or self.lease_directory.exists()
        )


def delete_items(
    runs: str | Sequence[str] = (),
    *,
    datasets: str | Sequence[str] = (),
    studies: str | Sequence[str] = (),
    dry_run: bool = False,
    store: StoreLike = None,
) -> DeletionResult:
    """Delete runs, datasets and studies: all of them, or none. Repeat an interrupted call.

    Args:
        runs: The names of runs.
        datasets: The names of prepared datasets.
        studies: The names of studies. Their runs are deleted too, unless eligible for `best`.
        dry_run: Whether to only check and measure the items.

    Returns:
        The deleted items with their sizes.

    Raises:
        InputError: An item does not exist, is being written, or is needed by `best`, by the
            deployment or by something that is not deleted with it. The message has every reason.
    """
    store = open_store(store)
    named_items = _parse_items(store, {"study": studies, "run": runs, "dataset": datasets})
    # While this file exists, a repeated call accepts the names that are deleted already.
    marker = store / ".deleting" / compute_hash(sorted(item[1:] for item in named_items))
    records, _ = read_run_records(store)
    memberships = _get_memberships(store, records)
    if not marker.exists():
        for item in named_items:
            if item not in memberships.values():
                _check_exists(item)
    study_runs = [run_item for run_item, study in memberships.items() if study in named_items]
    items = _sort_dependents_first([*named_items, *study_runs], records)

    dependencies = [
        *_list_writer_dependencies(store, items),
        *list_running_study_dependencies(store, records),
        *list_dependencies(store),
    ]
    _check_dependencies(items, dependencies)
    deleted = [DeletedItem(item.kind, item.name, _compute_size(item)) for item in items]
    if not dry_run:
        _delete_under_leases(store, items, marker)
    return DeletionResult(deleted, dry_run)


def _parse_items(store: StoragePath, names: dict[ItemKind, str | Sequence[str]]) -> list[_Item]:
    items = [
        _Item(store, kind, name)
        for kind, value in names.items()
        for name in ([value] if isinstance(value, str) else value)
    ]
    if not items:
        raise InputError("pass at least one run, --dataset or --study to delete")
    for item in items:
        if not NAME_PATTERN.fullmatch(item.name) or (item.kind, item.name) == ("run", BEST):
            hint = ". `stedit prune` deletes the steps of a run" if "@" in item.name else ""
            raise InputError(f"{item.name!r} is not the name of a {item.kind}{hint}")
    return items


def _get_memberships(store: StoragePath, records: RunRecords) -> dict[_Item, _Item]:
    """Return the study of each run that only a study has requested."""
    return {
        _Item(store, "run", run.name): _Item(store, "study", record.member.study)
        for run, record in records.items()
        if record.member and not record.competes
    }


def _check_exists(item: _Item) -> None:
    if item.exists():
        return
    message = f"{item.kind} {item.name!r} is not in {item.store}"
    for kind, usage in _USAGES.items():
        if item._replace(kind=kind).exists():
            message += f". To delete the {kind} of that name: stedit delete {usage}{item.name}"
    raise InputError(message)


def _sort_dependents_first(items: list[_Item], records: RunRecords) -> list[_Item]:
    """Return `items` in an order in which an interruption leaves none without what it needs."""
    kinds = list(_DIRECTORIES)
    newest_first = {run.directory: index for index, run in enumerate(reversed(list(records)))}

    def get_sort_key(item: _Item) -> tuple[int, int, int]:
        # A language subset's name extends the name of the dataset that stores its shards.
        return kinds.index(item.kind), newest_first.get(item.directory, -1), -len(item.name)

    return sorted(dict.fromkeys(items), key=get_sort_key)


def _list_writer_dependencies(store: StoragePath, items: list[_Item]) -> list[Dependency]:
    dependencies = []
    for item in items:
        if is_lease_held(item.lease_directory):
            reason = "another process holds its lease: wait for it, or stop it"
            dependencies.append(Dependency(item.directory, reason))
        elif item.kind == "dataset" and _may_be_in_preparation(store, item):
            reason = "it is incomplete, and a running command may be writing it"
            dependencies.append(Dependency(item.directory, reason))
    return dependencies


def _may_be_in_preparation(store: StoragePath, item: _Item) -> bool:
    """Return whether a dataset is incomplete while any command holds a lease.

    The writer of a dataset that is named by a hash holds no lease under that name.
    """
    if Dataset(item.directory).exists() or not item.directory.exists():
        return False
    directories = (
        directory for name in _DIRECTORIES.values() for directory in (store / name).list_children()
    )
    return any(not directory.is_file() and is_lease_held(directory) for directory in directories)


def _check_dependencies(items: list[_Item], dependencies: list[Dependency]) -> None:
    """Raise `InputError` with each dependency on `items` from anything that is not among them."""
    directories = {item.directory for item in items}
    lines = [
        f"  {item.kind} {item.name}: {dependency.reason}"
        for item in items
        for dependency in dict.fromkeys(dependencies)
        if dependency.directory == item.directory and dependency.dependent not in directories
    ]
    if lines:
        raise InputError("\n".join(["nothing was deleted, because these are in use:", *lines]))


def _compute_size(item: _Item) -> int:
    if item.directory.is_symlink():
        return 0
    directories = {item.directory, item.lease_directory}
    return sum(directory.compute_total_size() for directory in directories)


def _delete_under_leases(store: StoragePath, items: list[_Item], marker: StoragePath) -> None:
    runs = [Run(item.directory) for item in items if item.kind == "run"]
    with ExitStack() as stack:
        for item in items:
            if not item.directory.is_symlink():
                description = f"{item.kind} {item.name!r}"
                stack.enter_context(acquire_lease(item.lease_directory, description))
        with acquire_best_lease(store):
            # Another command may have started a run or changed `best` in the meantime.
            _check_dependencies(items, list_dependencies(store))
            marker.write_bytes(b"")
            remove_from_best_record(store, runs)
            remove_fallbacks(store, runs)
        for item in items:
            _delete_contents(item)
    for item in items:
        if not is_lease_held(item.lease_directory):  # A new command may have taken the name.
            item.lease_directory.delete()
    marker.delete()


def _delete_contents(item: _Item) -> None:
    """Delete the data of `item`. Its lease stays, because the heartbeat would write it again."""
    if item.directory.is_symlink():  # Another store may share the link's target.
        item.directory.delete()
    elif item.kind == "run":
        delete_run_files(Run(item.directory))
    elif item.kind == "dataset":
        Dataset(item.directory).delete()
    else:
        SweepState.get_path(item.directory).delete()
