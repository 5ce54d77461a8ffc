"""The systems that can be compared: runs, their steps, baselines, and outside models and images."""

import shlex
from dataclasses import dataclass
from typing import Literal

from stedit.config.loader import format_overrides
from stedit.config.schema import SamplingSettings
from stedit.errors import InputError
from stedit.models.model_lookup import find_model, find_run, find_run_step
from stedit.runs.checkpoints import list_complete_checkpoints
from stedit.runs.outside_systems import (
    IMAGES_PREFIX,
    get_image_results,
    get_model_results,
    list_system_results,
    read_label,
)
from stedit.runs.registry import BEST, Run, RunStep, find_model_run, find_model_step
from stedit.runs.results import BASELINE_NAMES, EvaluationConfig, EvaluationResult, ResultStore
from stedit.storage.path import NAME_PATTERN, StoragePath


@dataclass(frozen=True)
class System:
    """A predictor whose scores a store holds, or can hold."""

    name: str
    results: ResultStore
    source: str
    """The value of `option` that makes `stedit evaluate` score it."""
    option: Literal["--model", "--images"] = "--model"

    @classmethod
    def from_results(cls, results: ResultStore) -> System:
        """Return the run, step or baseline that has `results`."""
        return cls(results.name, results, results.name)

    @property
    def run(self) -> Run | None:
        """The run that trained the system, if it is in the store."""
        if isinstance(self.results, RunStep):
            return self.results.run
        return self.results if isinstance(self.results, Run) else None

    def get_label(self, scores: EvaluationResult) -> str:
        """Return the name, with the non-default sampling settings of `scores`."""
        return self.name + self.results.get_label(scores).removeprefix(self.results.name)

    def format_evaluate_command(
        self, dataset: str, config: EvaluationConfig, sampling: SamplingSettings | None = None
    ) -> str:
        """Return the command, without `--store`, that scores the system with these settings."""
        arguments = ["stedit", "evaluate", self.option, self.source, "--dataset", dataset]
        arguments += _format_config_options(config)
        default_sampling = self.results.get_default_sampling()
        for key, value in (sampling or {}).items():
            if key == "seed":
                arguments += ["--seed", str(value)]
            elif default_sampling.get(key) != value:
                arguments += format_overrides({key: value})
        return shlex.join(arguments)


def _format_config_options(config: EvaluationConfig) -> list[str]:
    """Return the options of `stedit evaluate` that give `config`."""
    options = []
    if looks := config.looks:
        # A recipe without a base changes nothing about the model, and this one has `data.words`.
        options += ["--recipe", "diffste-nano"]
        options += format_overrides({"data.words.looks": looks.model_dump()})
    for field, value in config.model_dump(exclude={"looks"}, exclude_defaults=True).items():
        option = f"--{field.replace('_', '-')}"
        if field == "recognisers":
            for script, spec in value.items():
                options += ["--recogniser", f"{script}={spec}"]
        elif value is True:
            options.append(option)
        elif field == "split" and value == "singles":
            options += [option, "train"]
        else:
            options += [option, str(value)]
    return options


def find_system(store: StoragePath, name: str) -> System:
    """Return the system that `name` gives, without loading a model or exporting a checkpoint.

    In order of priority, `name` is a baseline, a run, RUN@STEP or `best`; the directory or label
    of an outside system that was scored; or a model's path or URI.
    """
    if name in BASELINE_NAMES:
        return System.from_results(ResultStore.from_predictor_name(store, name))
    if run_step := find_run_step(store, name):
        _check_step_exists(run_step)
        return System.from_results(run_step)
    run = Run(store / "runs" / name)
    if name == BEST or (NAME_PATTERN.fullmatch(name) and run.exists()):
        return System.from_results(find_run(store, name))
    if system := _find_scored_system(store, name):
        return system
    try:
        model = find_model(store, name)
    except InputError as error:
        raise InputError(f"{error}. {_describe_outside_systems(store, name)}") from None
    if stored := find_model_run(store, model) or find_model_step(store, model):
        return System.from_results(stored)
    from stedit.models.model_card import read_card  # Slow to import.

    return System(name, get_model_results(store, read_card(model).digest), str(model))


def _find_scored_system(store: StoragePath, name: str) -> System | None:
    """Return the outside system with the directory, label or entry of `systems/` called `name`."""
    directory = StoragePath.parse(name)
    results = get_image_results(store, directory)
    if results.directory.exists():
        return System(name, results, str(directory), "--images")
    matches = [
        results
        for results in list_system_results(store)
        if name in (results.name, read_label(results))
    ]
    if len(matches) > 1:
        raise InputError(
            f"{len(matches)} systems have the label {name!r}: pass the directory, or one of "
            + ", ".join(results.name for results in matches)
        )
    if not matches:
        return None
    is_images = matches[0].name.startswith(IMAGES_PREFIX)
    # A store records no paths outside itself, so the command needs a placeholder.
    return System(name, matches[0], "DIRECTORY", "--images" if is_images else "--model")


def _check_step_exists(run_step: RunStep) -> None:
    """Raise `InputError` if `run_step` has no stored scores, no model and no checkpoint."""
    if run_step.directory.exists():
        return
    checkpoints = list_complete_checkpoints(run_step.run.checkpoint_directory)
    steps = sorted({checkpoint.step for checkpoint in checkpoints})
    if run_step.step not in steps:
        listed_steps = ", ".join(map(str, steps)) or "none"
        raise InputError(
            f"{run_step.name} has no scores and no checkpoint (checkpoint steps: {listed_steps})"
        )


def _describe_outside_systems(store: StoragePath, name: str) -> str:
    labels = dict.fromkeys([*BASELINE_NAMES, *map(read_label, list_system_results(store))])
    description = f"Other systems: {', '.join(labels)}."
    if StoragePath.parse(name).exists():
        command = shlex.join(["stedit", "evaluate", "--images", name, "--store", str(store)])
        description += f" To compare a directory of images, score it first: {command}"
    return description
