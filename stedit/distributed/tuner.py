"""Sweeps on Ray Tune: Optuna proposes the trials, and ASHA stops low scorers at each rung."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from stedit.console import log_to_console, track_progress
from stedit.distributed.cluster import create_driver_context
from stedit.distributed.study_runner import get_failure_reason
from stedit.distributed.sweep_trials import SweepContext
from stedit.errors import RunError
from stedit.runs.checkpoints import delete_unpinned_checkpoints
from stedit.runs.registry import Run
from stedit.runs.results import MetricValues
from stedit.studies.graph import get_study_directory
from stedit.studies.search_space import Range, Sweep, SweepState, Trial, Values

_ERROR_PREFIX = "trial failed: "


def run_trials(context: SweepContext, state: SweepState, max_concurrent: int | None) -> SweepState:
    """Resume the sweep from `state`, and return its final state.

    Trials that have ended are not rerun: they only replay their scores to Optuna and ASHA.
    """
    sweep = context.sweep
    if (
        state.best_trial is None
    ):  # Likely a cluster fault that may be fixed now: retry failed trials.
        trials = [
            Trial(values=trial.values) if trial.error or trial.score is None else trial
            for trial in state.trials
        ]
        state = state.model_copy(update={"trials": trials})
    if len(state.trials) >= sweep.trials and _count_ended_trials(state) == len(state.trials):
        return state
    state = state.discard_outdated_scores()
    previous_trials = list(state.trials)
    ended_trials = [trial for trial in previous_trials if trial.status != "running"]
    context.check_measurable()
    concurrency = context.get_max_concurrent_trials(max_concurrent)
    context = replace(context, cluster_fraction=1 / concurrency)
    recipe_values = sweep.get_baseline_values(context.recipe)
    initial_values = [trial.values for trial in previous_trials]
    if not initial_values and recipe_values:
        initial_values = [recipe_values]
    initial_values += [values for values in _list_grid(sweep) if values not in initial_values]

    def run_trial(config: dict[str, Any]) -> None:
        log_to_console()  # Ray forwards this process's stderr to the driver.
        values = _decode_config(sweep, config)
        cached = next((trial for trial in ended_trials if trial.values == values), None)
        reports = (
            [(cached.run, scores) for scores in cached.scores]
            if cached
            else context.iterate_rung_metrics(values)
        )
        try:
            with create_driver_context():
                for budget, (run, metrics) in zip(sweep.budgets, reports, strict=False):
                    metrics_json = metrics.model_dump_json(include=set(MetricValues.model_fields))
                    tune.report(
                        {
                            "budget": budget,
                            "score": metrics.score,
                            "run": run,
                            "metrics_json": metrics_json,
                        }
                    )
        except Exception as error:
            raise RuntimeError(f"{_ERROR_PREFIX}{get_failure_reason(error)}") from None
        if cached and cached.error:
            raise RuntimeError(f"{_ERROR_PREFIX}{cached.error}")

    # Offset the seed, or Optuna would propose the previous trials again.
    sampler = optuna.samplers.TPESampler(
        seed=sweep.seed + len(previous_trials), n_startup_trials=max(4, sweep.trials // 3)
    )
    searcher = OptunaSearch(
        {key: _create_distribution(values) for key, values in sweep.space.items()},
        metric="score",
        mode="max",
        sampler=sampler,
        points_to_evaluate=[_encode_values(sweep, values) for values in initial_values],
    )
    scheduler = ASHAScheduler("budget", "score", "max", sweep.budgets[-1], 1, sweep.reduction)
    trial_count = max(sweep.trials, len(initial_values))
    # By default, Tune changes a trial's working directory and treats Ctrl-C as a normal exit.
    with (
        patch.dict(os.environ, RAY_CHDIR_TO_TRIAL_DIR="0", TUNE_DISABLE_SIGINT_HANDLER="1"),
        TemporaryDirectory(prefix="stedit-tune-") as temp_directory,
        track_progress("sweep", trial_count) as update_progress,
    ):
        callback = _SweepStateCallback(context, state, update_progress)
        tune.Tuner(
            # A trial is only a driver. Pin it to the node with the logs and `temp_directory`.
            tune.with_resources(run_trial, {f"node:{ray.util.get_node_ip_address()}": 0.001}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=trial_count,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=temp_directory, verbose=0, callbacks=[callback]),
        ).fit()
    ended_count = _count_ended_trials(callback.state)
    if ended_count < trial_count:
        raise RunError(
            f"Tune ended after {ended_count} of {trial_count} trials: repeat the command to resume"
        )
    return callback.state


class _SweepStateCallback(tune.Callback):
    """A Tune callback that stores the `SweepState` after each trial event.

    Trials are matched by index, because Tune starts them in the order in which they were queued.
    """

    def __init__(
        self, context: SweepContext, state: SweepState, update_progress: Callable[[int, str], None]
    ) -> None:
        self._context = context
        self._update_progress = update_progress
        self.state = state
        self._trials = dict(enumerate(state.trials))
        self._replayed_indices = {
            index for index, trial in self._trials.items() if trial.status != "running"
        }

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles callbacks in order to resume, but `SweepState` replaces that.

    def on_trial_start(self, trials: list[Any], trial: Any, **_: Any) -> None:
        values = _decode_config(self._context.sweep, trial.config)
        self._update_trial(trials.index(trial), values=values, scores=[])

    def on_trial_result(
        self, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        index = trials.index(trial)
        rung = self._context.sweep.budgets.index(result["budget"])
        metrics = MetricValues.model_validate_json(result["metrics_json"])
        scores = [*self._trials[index].scores[:rung], metrics]
        self._update_trial(index, run=result["run"], scores=scores)

    def on_trial_complete(self, trials: list[Any], trial: Any, **_: Any) -> None:
        index = trials.index(trial)
        is_complete = len(self._trials[index].scores) == len(self._context.sweep.budgets)
        self._update_trial(index, status="finished" if is_complete else "stopped")
        self._delete_checkpoints(index)

    def on_trial_error(self, trials: list[Any], trial: Any, **_: Any) -> None:
        message = str(trial.get_error()).strip().rpartition(_ERROR_PREFIX)[2]
        reason = message.splitlines()[-1]
        self._update_trial(trials.index(trial), status="failed", error=reason)

    def _delete_checkpoints(self, index: int) -> None:
        """Delete the checkpoints of trial `index`, unless another user of its run may resume it.

        That user is another trial, another study or a command outside any study.
        """
        run_name = self._trials[index].run
        if run_name and sum(trial.run == run_name for trial in self._trials.values()) == 1:
            run = Run.from_name(self._context.store, run_name)
            if not run.exists():  # A replayed trial's run may have been deleted.
                return
            record = run.read_record()
            if not record.competes and record.member and record.member.study == self._context.study:
                delete_unpinned_checkpoints(run.checkpoint_directory)

    def _update_trial(self, index: int, **changes: Any) -> None:
        if index not in self._replayed_indices:
            previous = self._trials.get(index, Trial(values={}))
            self._trials[index] = previous.model_copy(update=changes)
            trials = [self._trials[key] for key in sorted(self._trials)]
            self.state = self.state.model_copy(update={"trials": trials})
            directory = get_study_directory(self._context.store, self._context.study)
            SweepState.get_path(directory).write_record(self.state)
        best_trial = self.state.best_trial
        status = f"trials; best score {best_trial.score:.3f}" if best_trial else "trials"
        self._update_progress(_count_ended_trials(self.state), status)


def _list_grid(sweep: Sweep) -> list[Values]:
    """Return every combination of choices if there are enough trials for all, else none.

    Optuna would repeat some combinations and miss others.
    """
    choices = [value_range.choice or [] for value_range in sweep.space.values()]
    if math.prod(map(len, choices)) > sweep.trials:
        return []
    return [dict(zip(sweep.space, values, strict=True)) for values in product(*choices)]


def _count_ended_trials(state: SweepState) -> int:
    return sum(trial.status != "running" for trial in state.trials)


def _create_distribution(value_range: Range) -> optuna.distributions.BaseDistribution:
    distributions = optuna.distributions
    if value_range.choice:  # Encoded as JSON, because an Optuna choice cannot be a list.
        return distributions.CategoricalDistribution(
            [json.dumps(value) for value in value_range.choice]
        )
    low, high = value_range.boundary_values
    if value_range.integer:
        return distributions.IntDistribution(low, high)
    return distributions.FloatDistribution(low, high, log=bool(value_range.log_uniform))


def _encode_values(sweep: Sweep, values: Values) -> dict[str, Any]:
    """Return `values` as a Tune config, in which categorical values are JSON strings."""
    choices = {key: space.choice for key, space in sweep.space.items() if space.choice}
    return values | {
        key: json.dumps(options[options.index(values[key])]) for key, options in choices.items()
    }


def _decode_config(sweep: Sweep, config: dict[str, Any]) -> Values:
    return {
        key: json.loads(config[key]) if space.choice else config[key]
        for key, space in sweep.space.items()
    }
