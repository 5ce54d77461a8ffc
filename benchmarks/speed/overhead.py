"""The overhead of Ray Data, Ray Train and DeepSpeed for `nano`, with which they share the cores."""

import time
from pathlib import Path
from shutil import rmtree
from statistics import fmean

import torch

from benchmarks.speed.timing import Row
from benchmarks.speed.training import create_examples
from benchmarks.training_run import TrainingRun
from stedit.config.loader import load_recipe
from stedit.config.schema import Recipe
from stedit.models.factory import create_initial_weights, load_denoiser, load_frozen_encoders
from stedit.models.registry import get_model_spec
from stedit.storage.path import StoragePath
from stedit.training.batches import encode_examples, split_columns
from stedit.training.losses import compute_sample_losses, sample_randomness

_STEP_COUNT = 600
_WARMUP_STEPS = 100
_SETTINGS = [f"train.steps={_STEP_COUNT}", "data.pairs=1", "data.validation=1", "data.test=1"]


def measure_row(directory: Path, repetition_count: int) -> Row:
    """Return the seconds per step of a plain torch loop and of `stedit pretrain`."""
    recipe = load_recipe("nano", _SETTINGS)
    baseline_seconds = []
    stedit_seconds = []
    for _ in range(repetition_count):
        baseline_seconds.append(_time_plain_loop(recipe, directory))
        run = TrainingRun(StoragePath.parse(directory / "store"), directory / "log", _SETTINGS)
        run.wait_for_success()
        steady_rates = [
            log.samples_per_second for log in run.run.read_step_logs() if log.step > _WARMUP_STEPS
        ]
        stedit_seconds.append(fmean(recipe.train.batch_size / rate for rate in steady_rates))
        rmtree(run.run.directory.path)
    return Row(baseline_seconds, stedit_seconds)


def _time_plain_loop(recipe: Recipe, directory: Path) -> float:
    train = recipe.train
    objective = recipe.pretrain.objective
    architecture = get_model_spec(recipe.inputs, recipe.model)
    batch_indices = range(train.batch_size)
    frozen_encoders = load_frozen_encoders(architecture, "cpu", train.precision)
    examples = create_examples(recipe, directory)
    columns, _ = split_columns(encode_examples(examples, frozen_encoders, recipe, "pretrain"))
    batch = {name: torch.tensor(column) for name, column in columns.items()}
    batch |= sample_randomness(batch["target"], objective, recipe.seed, 0, batch_indices)
    network = load_denoiser(
        architecture, create_initial_weights(architecture, 0), "cpu", train.precision
    )
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    step_end_times = []
    for _ in range(_STEP_COUNT):
        compute_sample_losses(network, batch, objective, network).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), train.gradient_clip)
        optimizer.step()
        optimizer.zero_grad()
        step_end_times.append(time.perf_counter())
    return (step_end_times[-1] - step_end_times[_WARMUP_STEPS - 1]) / (_STEP_COUNT - _WARMUP_STEPS)
