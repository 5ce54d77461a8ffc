"""Tests that need a CUDA device."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from stedit import Editor
from stedit.config.loader import format_recipe_file
from stedit.runs.history import StepLog, ValidationResult
from stedit.runs.registry import Run
from tests.support import render_sign, write_dataset
from tests.training.attempts import load_short_recipe, select_events, train_run

pytestmark = [pytest.mark.gpu, pytest.mark.ray, pytest.mark.slow]
CHECKOUT = Path(__file__).parents[1]
TINY = ["data.singles=16", "data.pairs=2", "data.validation=2", "data.test=2"]
TINY += ["inputs.width=96", "inputs.height=48", "inputs.margin=[8, 4]", "model.text_tokens=16"]
TINY += ["train.batch_size=2", "train.steps=3", "train.log_every=1", "wandb.mode=disabled"]


def run_subprocess(store, *arguments):
    """Run a command in a subprocess: this process may have imported DeepSpeed for the CPU."""
    command = [sys.executable, "-m", "stedit", *arguments, f"--store={store}", "--json"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, timeout=900))


def test_paper_has_the_gradients_of_a_cpu_and_validates(process_group, base, store, tmp_path):
    dataset = write_dataset(store, singles=16, pairs=1, validation=2, test=2)
    settings = "paper train.validate_every=3 train.ema_decay=0.9 sampler.steps=2"
    settings += " plugins.losses=examples.edge_loss:compute_edge_loss wandb.mode=disabled"
    recipe = load_short_recipe(settings, dataset, base)
    events = train_run(store, "cpu", recipe)
    recipe_file = tmp_path / "recipe.yaml"
    recipe_file.write_text(format_recipe_file(recipe, "").replace("device: cpu", "device: cuda"))
    run_subprocess(store, "pretrain", f"--recipe={recipe_file}", "--name=cuda")

    history = Run.from_name(store, "cuda").read_history()
    for name in ("loss", "gradient_norm"):
        expected = [getattr(log, name) for log in select_events(events, StepLog)]
        assert [getattr(log, name) for log in history.logs] == pytest.approx(expected, rel=0.02)
    expected = [result.log.loss for result in select_events(events, ValidationResult)]
    assert [log.loss for log in history.validations] == pytest.approx(expected, rel=0.02)
    assert run_subprocess(store, "evaluate", "--model=cuda@3", "--no-references")["samples"] == 2


def test_lora_trains_and_edits_on_cuda(base, store):
    overrides = [f"model.base={base}", "train.device=cuda", *TINY]
    result = run_subprocess(store, "pretrain", "--recipe=lora", *overrides)
    losses = [log.loss for log in Run.from_name(store, result["run"]).read_step_logs()]
    assert len(losses) == 3 and np.isfinite(losses).all()
    assert result["validation"]["samples"] == 2

    allocated_bytes = torch.cuda.memory_allocated()
    editor = Editor.load(result["model"], device="cuda")
    assert torch.cuda.memory_allocated() > allocated_bytes
    image, box = render_sign()
    rows, columns = np.nonzero((np.array(editor.edit(image, "Quiet", box=box)) != image).any(2))
    assert box[0] <= columns.min() < columns.max() < box[2]
    assert box[1] <= rows.min() < rows.max() < box[3]
