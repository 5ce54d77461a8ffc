from pathlib import Path

import pytest

from stedit.config.loader import format_recipe_file, load_recipe
from stedit.errors import InputError
from stedit.studies.search_space import Sweep, SweepState, apply_overrides

SWEEP_FILES = sorted((Path(__file__).parents[2] / "sweeps").glob("*.yaml"))


@pytest.mark.parametrize("file", SWEEP_FILES, ids=lambda file: file.stem)
def test_bundled_sweep_is_valid_and_includes_nano_defaults(file):
    (sweep := Sweep.from_file(file)).validate_space(load_recipe(), file)
    assert apply_overrides("nano", sweep.get_baseline_values(load_recipe())) == load_recipe()


def test_default_rung_budgets_and_steps():
    sweep = Sweep(phase="pretrain", trials=1, space={"seed": {"integer": (0, 9)}})
    assert (sweep.budgets, sweep.get_rung_steps(700)) == ([1, 2, 4], [175, 350, 700])


@pytest.mark.parametrize(
    ("phase", "space", "message"),
    [
        ("pretrain", "train.lr: {uniform: [0.1, 1]}", "unknown key 'train.lr'"),
        ("pretrain", "train.decay: {uniform: [0, 2]}", "less than or equal to 1"),
        ("pretrain", "train.decay: {uniform: [1, 0]}", "less than the upper bound"),
        ("pretrain", "train.decay: {log_uniform: [0, 1]}", "above 0"),
        ("pretrain", "train.decay: {unifrom: [0, 1]}", "unifrom"),
        ("pretrain", "train.batch_size: {uniform: [8, 32]}", "use integer or choice"),
        ("pretrain", "cooldown.steps: {integer: [1, 9]}", "no effect"),
        ("sampling", "train.decay: {uniform: [0, 1]}", "does not train"),
        ("training", "seed: {integer: [1, 9]}", "phase"),
    ],
)
def test_invalid_sweep_file_error_names_location(tmp_path, phase, space, message):
    (file := tmp_path / "mine.yaml").write_text(f"phase: {phase}\ntrials: 2\nspace:\n  {space}\n")
    with pytest.raises(InputError, match=f"mine.yaml.*{message}"):
        Sweep.from_file(file).validate_space(load_recipe(), file)


@pytest.mark.parametrize("name", ["nano", "paper", "lora"])
def test_best_trial_recipe_round_trips_through_file(tmp_path, name):
    values = {"train.learning_rate": 3e-05, "train.betas": [0.8, 0.9], "cooldown.steps": 7}
    best_recipe = apply_overrides(name, values | {"wandb.project": "no: #"})
    (file := tmp_path / f"{name}.yaml").write_text(
        format_recipe_file(best_recipe, "A remark\nseed: 9")
    )
    assert load_recipe(str(file)) == best_recipe and f"base: {name}" in file.read_text()


def test_trials_with_scores_from_older_metrics_run_again():
    trial = {"values": {"seed": 1}, "status": "finished", "run": "old"}
    state = SweepState.model_validate({"format_version": 1, "settings": {}, "trials": [trial]})
    current_state = state.discard_outdated_scores()
    assert [(t.values, t.status) for t in current_state.trials] == [({"seed": 1}, "running")]
    resumed_state = current_state.model_copy(update={"trials": state.trials})
    assert resumed_state.discard_outdated_scores().trials == state.trials
