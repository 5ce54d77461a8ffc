"""Hyperparameter sweeps over recipe keys: the sweep file, the trial state and the report."""

import json
import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, ValidationError, model_validator

from stedit.config.loader import flatten_settings, format_overrides, load_recipe, read_yaml
from stedit.config.schema import SYNTHETIC, Recipe
from stedit.errors import InputError
from stedit.reporting.plots import plot_lines
from stedit.reporting.study_report import Gallery, StudyReport, Table
from stedit.runs.results import METRICS_VERSION, ExampleEdit, MetricValues
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel
from stedit.training.data_checks import find_unused_data_keys

Values = dict[str, JsonValue]
SAMPLING_KEYS = ("sampler.", "model.guidance")
PRETRAINING_KEYS = ("seed", "data.", "inputs.", "model.", "pretrain.")


class Range(StrictModel):
    """The distribution of one key. Exactly one field is set."""

    choice: list[JsonValue] | None = Field(None, min_length=1)
    integer: tuple[int, int] | None = None
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _validate_distribution(self) -> Self:
        set_fields = [name for name, value in self if value is not None]
        if len(set_fields) != 1:
            raise ValueError(
                "set exactly one of choice, integer, uniform and log_uniform, "
                f"got {' and '.join(set_fields) or 'none'}"
            )
        if not self.choice and self.boundary_values[0] >= self.boundary_values[1]:
            raise ValueError(
                f"the lower bound must be less than the upper bound, got {self.boundary_values}"
            )
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError(f"log_uniform bounds must be above 0, got {self.boundary_values}")
        return self

    @property
    def boundary_values(self) -> list[Any]:
        """All choices, or the lower and upper bound."""
        return list(self.choice or self.integer or self.uniform or self.log_uniform or ())

    def contains_value(self, value: Any) -> bool:
        """Return whether `value` is one of the choices or lies within the bounds."""
        if self.choice:
            return value in self.choice
        return (
            isinstance(value, int | float)
            and self.boundary_values[0] <= value <= self.boundary_values[1]
        )


class Sweep(StrictModel):
    """The contents of a sweep file."""

    phase: Literal["pretrain", "cooldown", "sampling"]
    recipe: str | None = None
    overrides: Values = Field(default={})
    trials: int = Field(ge=1, le=10_000)
    rungs: int = Field(3, ge=1, le=10)
    """The number of evaluations per trial. Each is at `reduction` times the previous step."""
    reduction: PositiveInt = Field(2, ge=2)
    seed: int = Field(0, ge=0, lt=2**31)
    space: dict[str, Range] = Field(min_length=1)

    @classmethod
    def from_file(cls, file: Path) -> Sweep:
        """Parse `file`, or raise `InputError`. A `recipe` file relative to `file` has priority."""
        if not file.is_file():
            raise InputError(f"{file}: no such file; see sweeps/ in the repository for examples")
        try:
            sweep = cls.model_validate(read_yaml(file))
        except ValidationError as error:
            detail = error.errors()[0]
            location = ".".join(map(str, detail["loc"]))
            reason = detail["msg"].removeprefix("Value error, ")
            raise InputError(f"{file}: {location}: {reason}") from None
        for key in sweep.space:
            if sweep.phase == "sampling" and not key.startswith(SAMPLING_KEYS):
                raise InputError(
                    f"{file}: a sampling sweep does not train, so it cannot vary {key}"
                )
        if sweep.recipe:
            recipe_file = file.parent / sweep.recipe
            if recipe_file.is_file():
                return sweep.model_copy(update={"recipe": str(recipe_file)})
        return sweep

    @property
    def budgets(self) -> list[int]:
        """The cumulative training budget at each rung, in units of the first rung's."""
        rung_count = 1 if self.phase == "sampling" else self.rungs
        return [self.reduction**rung for rung in range(rung_count)]

    def get_rung_steps(self, step_count: int) -> list[int]:
        """Return the training step of each rung, for a trial of `step_count` steps in total."""
        return [math.ceil(step_count * budget / self.budgets[-1]) for budget in self.budgets]

    def validate_space(self, recipe: Recipe, file: Path, has_start: bool = False) -> None:
        """Raise `InputError` for an unknown or unused key, an invalid bound or no valid choice.

        `has_start` says whether a cooldown sweep starts from an existing model.
        """
        unused_prefixes: tuple[str, ...] = ("cooldown.",) if self.phase == "pretrain" else ()
        if self.phase == "cooldown" and has_start:
            unused_prefixes = ("pretrain.", "inputs.", "model.")
        if recipe.data.dataset != SYNTHETIC and "data.dataset" not in self.space:
            unused_prefixes += tuple(find_unused_data_keys(recipe, list(self.space)))
        settings = dict(flatten_settings(recipe.model_dump()))
        for key, value_range in self.space.items():
            if key.startswith((*unused_prefixes, "wandb.", "name")):
                raise InputError(f"{file}: {key} has no effect in this {self.phase} sweep")
            errors = []
            # pydantic would accept the bounds 8.0 and 32.0 as integers, but no sampled float.
            if (value_range.uniform or value_range.log_uniform) and type(settings.get(key)) is int:
                raise InputError(f"{file}: {key} is an integer: use integer or choice")
            for value in value_range.boundary_values:
                try:
                    apply_overrides(recipe, {key: value})
                except InputError as error:
                    errors.append(error)
            # A choice may be valid only in combination with another key's value.
            max_error_count = len(value_range.boundary_values) - 1 if value_range.choice else 0
            if len(errors) > max_error_count:
                raise InputError(f"{file}: space: {errors[0]}")

    def get_baseline_values(self, recipe: Recipe) -> Values | None:
        """Return `recipe`'s values, the first trial and baseline, or None if outside `space`."""
        settings = dict(flatten_settings(recipe.model_dump(mode="json")))
        recipe_values = {key: settings.get(key) for key in self.space}
        if all(self.space[key].contains_value(value) for key, value in recipe_values.items()):
            return recipe_values
        return None


def apply_overrides(recipe: Recipe | str, values: Values) -> Recipe:
    """Return `recipe` with `values` applied as overrides."""
    return load_recipe(recipe, format_overrides(values))


class Trial(StrictModel):
    """One sampled configuration and its results."""

    values: Values
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    run: str | None = None
    scores: list[MetricValues] = Field(default=[])
    """The validation metrics at each rung that the trial reached."""
    error: str | None = None

    @property
    def score(self) -> float | None:
        return self.scores[-1].score if self.scores else None


class SweepState(StrictModel):
    """The stored state from which an interrupted sweep resumes."""

    format_version: Literal[1, 2] = 2
    metrics_version: int = 1
    """The `METRICS_VERSION` of the trials' scores."""
    settings: dict[str, Any]
    trials: list[Trial] = Field(default=[])

    @property
    def best_trial(self) -> Trial | None:
        """The finished trial with the highest score, if any."""
        finished = [trial for trial in self.trials if trial.status == "finished"]
        scored = [trial for trial in finished if trial.score is not None]
        return max(scored, key=lambda trial: trial.score or 0, default=None)

    def discard_outdated_scores(self) -> SweepState:
        """Return a state in which every trial runs again, if its scores are from older metrics."""
        if self.metrics_version == METRICS_VERSION:
            return self
        trials = [Trial(values=trial.values) for trial in self.trials]
        return SweepState(metrics_version=METRICS_VERSION, settings=self.settings, trials=trials)

    @staticmethod
    def get_path(directory: StoragePath) -> StoragePath:
        return directory / "trials.json"


def build_report(
    name: str, sweep: Sweep, state: SweepState, examples: dict[str, list[ExampleEdit]]
) -> StudyReport:
    """Return the table of trials, their validation curves and a gallery of `examples`."""
    metric_names = ("accuracy", "copy_rate", "ink_error", "style_match")
    rows = []
    for number, trial in enumerate(state.trials, 1):
        last_scores = trial.scores[-1] if trial.scores else None
        trained_fraction = (
            sweep.budgets[len(trial.scores) - 1] / sweep.budgets[-1] if last_scores else None
        )
        values = [_format_value(trial.values.get(key)) for key in sweep.space]
        status = "best" if trial is state.best_trial else trial.status
        metrics = [getattr(last_scores, metric, None) for metric in metric_names]
        results = [status, trained_fraction, trial.score, *metrics]
        rows.append([number, *values, *results, trial.run, trial.error])
    columns = ["trial", *sweep.space, "status", "length", "score", *metric_names, "run", "error"]
    note = "Length is the fraction of steps completed. Metrics are on the validation set."
    curves = {
        str(number): [
            (budget / sweep.budgets[-1], metrics.score)
            for budget, metrics in zip(sweep.budgets, trial.scores, strict=False)
        ]
        for number, trial in enumerate(state.trials, 1)
    }
    plot = plot_lines(curves, "Fraction of the steps", "Validation score")
    table = Table("trials", "Trials", columns, rows, note)
    return StudyReport(name, [table], {"trials": plot}, Gallery(examples))


def _format_value(value: JsonValue) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.4g}"
    return json.dumps(value)
