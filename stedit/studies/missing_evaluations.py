"""Why two systems have no paired differences, and the commands that would produce them."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from stedit.config.schema import SYNTHETIC
from stedit.metrics.paired_differences import read_predictions
from stedit.runs.checkpoints import list_complete_checkpoints
from stedit.runs.registry import Run
from stedit.runs.results import METRICS_VERSION, EvaluationConfig
from stedit.storage.path import StoragePath
from stedit.studies.comparison import EvaluationGroups, PairedComparison, ScoredSystem
from stedit.studies.systems import System


@dataclass(frozen=True)
class MissingEvaluation:
    reason: str
    commands: list[str]
    """The `stedit evaluate` commands after which the systems can be compared."""

    def describe(self) -> str:
        """Return the reason, and each command on its own line."""
        if not self.commands:
            return f"{self.reason}."
        return "\n  ".join([f"{self.reason}. Run:", *self.commands])


def find_missing_evaluations(
    store: StoragePath,
    systems: Sequence[System],
    groups: EvaluationGroups,
    comparisons: Sequence[PairedComparison],
) -> list[MissingEvaluation]:
    """Return what prevents paired differences between the first of `systems` and each other one."""
    reference, *others = systems
    missing = []
    sharing_systems = []
    for name, (first, *entries) in groups.items():
        if first.system != reference:
            continue
        sharing_systems += [entry.system for entry in entries]
        compared_labels = [entry.system for entry in comparisons if entry.evaluation == name]
        if uncompared := [entry for entry in entries if entry.label not in compared_labels]:
            missing.append(_explain_missing_predictions(store, [first, *uncompared]))
    for system in others:
        if system not in sharing_systems:
            missing.append(_explain_missing_evaluation(store, [reference, system], groups))
    return missing


def _explain_missing_predictions(
    store: StoragePath, entries: Sequence[ScoredSystem]
) -> MissingEvaluation:
    """Return the commands that repeat those of `entries` that have no usable predictions."""
    outdated = [entry for entry in entries if not _is_reusable(entry)] or entries
    scores = entries[0].scores
    dataset = _find_dataset_argument(store, entries[0])
    commands = [
        entry.system.format_evaluate_command(dataset, scores.setup, entry.scores.sampling)
        for entry in outdated
    ]
    reason = (
        f"No paired differences on {scores.dataset}, {scores.setup.split}, {scores.setup.title}: "
        f"the scores of {', '.join(entry.label for entry in outdated)} have no per-region "
        "predictions"
    )
    return MissingEvaluation(reason, _add_store_option(store, commands))


def _explain_missing_evaluation(
    store: StoragePath, pair: Sequence[System], groups: EvaluationGroups
) -> MissingEvaluation:
    """Return the commands that give `pair` one shared evaluation, reusing a stored one if any."""
    reason = f"{pair[0].name} and {pair[1].name} share no evaluation"
    entries = [entry for group in groups.values() for entry in group if entry.system in pair]
    # A directory of images answers only the tasks that it was made for, so those have priority.
    entries.sort(
        key=lambda entry: (
            entry.system.option != "--images",
            entry.scores.setup.split != "test",
            entry.system != pair[0],
        )
    )
    if entries:
        template = entries[0]
        dataset = _find_dataset_argument(store, template)
        config = template.scores.setup
        # Both have scores under this key if their recognizers or metric versions differed.
        is_conflicting = any(
            entry.scores.key == template.scores.key and entry.system != template.system
            for entry in entries
        )
        if _is_reusable(template) and not is_conflicting:
            pair = [system for system in pair if system != template.system]
    else:
        runs = [system.run for system in pair if system.run]
        dataset = _get_run_dataset(store, runs[0]) if runs else SYNTHETIC
        config = EvaluationConfig()
    for system in pair:
        if isinstance(system.results, Run) and not system.results.has_model():
            return MissingEvaluation(f"{reason}, and {_explain_missing_model(system.results)}", [])
    commands = [system.format_evaluate_command(dataset, config) for system in pair]
    return MissingEvaluation(reason, _add_store_option(store, commands))


def _explain_missing_model(run: Run) -> str:
    steps = [checkpoint.step for checkpoint in list_complete_checkpoints(run.checkpoint_directory)]
    if not steps:
        return f"{run.name} has no model and no checkpoint to evaluate"
    return f"{run.name} has no final model: compare its checkpoint {run.name}@{max(steps)}"


def _is_reusable(entry: ScoredSystem) -> bool:
    """Return whether `entry` can be paired with an evaluation that is run now."""
    if entry.scores.metrics_version != METRICS_VERSION:
        return False
    return read_predictions(entry.system.results, entry.scores) is not None


def _find_dataset_argument(store: StoragePath, entry: ScoredSystem) -> str:
    """Return the `--dataset` for `entry`'s samples: a name in `store`, or else its run's path."""
    run = entry.system.run
    if run and run.read_record().dataset == entry.scores.dataset:
        return _get_run_dataset(store, run)
    return entry.scores.dataset


def _get_run_dataset(store: StoragePath, run: Run) -> str:
    record = run.read_record()
    is_in_store = (store / "datasets" / record.dataset).exists()
    if is_in_store or record.recipe.data.dataset == SYNTHETIC:
        return record.dataset
    return record.recipe.data.dataset


def _add_store_option(store: StoragePath, commands: Sequence[str]) -> list[str]:
    return [f"{command} --store {shlex.quote(str(store))}" for command in commands]
