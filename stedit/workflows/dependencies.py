"""The parts of a store that other parts need, which `delete` and `prune` must leave."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from stedit.data.shards import Dataset, list_dataset_directories
from stedit.data.usage import find_validation_dataset, get_dataset_role
from stedit.errors import InputError
from stedit.runs.best import list_best_runs
from stedit.runs.lineage import RunRecords, find_source
from stedit.runs.registry import Run, read_run_records
from stedit.serving.model_selection import find_model_owner, list_pinned_models
from stedit.storage.lease import is_lease_held
from stedit.storage.path import StoragePath
from stedit.studies.search_space import SweepState


class Dependency(NamedTuple):
    """One reason why the directory of a run, a dataset or a study must stay."""

    directory: StoragePath
    reason: str
    dependent: StoragePath | None = None
    """The directory that needs it. Deleting that as well removes the dependency."""
    step: int | None = None
    """The step of the run whose model or checkpoint is needed, if it is not the final model."""


def list_dependencies(store: StoragePath) -> list[Dependency]:
    """Return the dependencies in the records of `store`. An unreadable record has none."""
    records, _ = read_run_records(store)
    unfinished_runs = [run for run in records if not run.is_finished()]
    return [
        *_iterate_source_dependencies(records, unfinished_runs),
        *_iterate_dataset_dependencies(store, {run: records[run] for run in unfinished_runs}),
        *_iterate_best_dependencies(store, records),
        *_iterate_deployment_dependencies(store),
        *_iterate_sweep_dependencies(store),
    ]


def list_running_study_dependencies(store: StoragePath, records: RunRecords) -> list[Dependency]:
    """Return what running studies need: each reads all its runs for its report.

    A sweep holds its own lease. Any other study is running while one of its runs holds a lease.
    """
    study_runs = defaultdict[str, list[Run]](list)
    for run, record in records.items():
        if record.member:
            study_runs[record.member.study].append(run)
    running_studies = {
        study
        for study, runs in study_runs.items()
        if any(is_lease_held(run.directory) for run in runs)
    }
    for directory, state in _read_sweep_states(store).items():
        if is_lease_held(directory):
            running_studies.add(directory.name)
            trial_runs = [Run(store / "runs" / trial.run) for trial in state.trials if trial.run]
            study_runs[directory.name] += trial_runs
    dependencies = []
    for study in sorted(running_studies):
        runs = study_runs[study]
        directories = [store / "studies" / study, *(run.directory for run in runs)]
        directories += [store / "datasets" / records[run].dataset for run in runs if run in records]
        reason = f"the study {study} is running"
        dependencies += [Dependency(directory, reason) for directory in directories]
    return dependencies


def _iterate_source_dependencies(
    records: RunRecords, unfinished_runs: list[Run]
) -> Iterator[Dependency]:
    """A run resumes only while its source exists. Once finished, it has all its weights."""
    for run in unfinished_runs:
        source = find_source(run, records)
        if source and source.run:
            reason = f"the unfinished run {run.name} needs {source.name} to resume"
            yield Dependency(source.run.directory, reason, run.directory, source.step)


def _iterate_dataset_dependencies(
    store: StoragePath, unfinished_records: RunRecords
) -> Iterator[Dependency]:
    for dataset in map(Dataset, list_dataset_directories(store)):
        try:
            owner_name = dataset.manifest.shards_in
        except OSError, InputError:
            continue  # No command can read this dataset.
        if owner_name:
            reason = f"it stores the shards of dataset {dataset.name}"
            yield Dependency(dataset.directory.parent / owner_name, reason, dataset.directory)
        for run, record in unfinished_records.items():
            if role := get_dataset_role(dataset, record):
                reason = f"the unfinished run {run.name} needs it for {role}"
                yield Dependency(dataset.directory, reason, run.directory)


def _iterate_best_dependencies(store: StoragePath, records: RunRecords) -> Iterator[Dependency]:
    best_runs = list_best_runs(store)
    if not best_runs:
        return
    best_run = best_runs[0]
    yield Dependency(best_run.directory, "it is the store's best model")
    if dataset := find_validation_dataset(store, best_run):
        reason = f"new runs are compared with best ({best_run.name}) on its validation split"
        yield Dependency(dataset.directory, reason)
    source = find_source(best_run, records)
    if source and source.run and source.relation == "sampled":
        reason = f"best ({best_run.name}) was sampled from it, so sampling sweeps start from it"
        yield Dependency(source.run.directory, reason)


def _iterate_deployment_dependencies(store: StoragePath) -> Iterator[Dependency]:
    for name in list_pinned_models(store)[:1]:
        if owner := find_model_owner(store, name):
            run, step = owner
            reason = f"{name} is deployed; `stedit deploy best` removes the pin"
            yield Dependency(run.directory, reason, step=step)


def _iterate_sweep_dependencies(store: StoragePath) -> Iterator[Dependency]:
    """Repeating or extending a sweep reads the run of its best trial."""
    for directory, state in _read_sweep_states(store).items():
        if state.best_trial and state.best_trial.run:
            reason = f"it is the best trial of the study {directory.name}"
            yield Dependency(store / "runs" / state.best_trial.run, reason, directory)


def _read_sweep_states(store: StoragePath) -> dict[StoragePath, SweepState]:
    states = {}
    for directory in (store / "studies").list_children():
        with suppress(FileNotFoundError, NotADirectoryError, InputError):
            states[directory] = SweepState.get_path(directory).read_record(SweepState)
    return states
