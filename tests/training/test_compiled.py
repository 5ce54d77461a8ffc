"""Tests of block compilation as used on GPUs, with the aot_eager backend to save minutes."""

import json
import os

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stedit.models.factory import read_model_weights
from stedit.models.model_card import ModelCard
from stedit.storage.path import StoragePath
from stedit.training.engine import export_model
from tests.support import (
    create_engine,
    join_process_group,
    load_small_recipe,
    run_on_two_workers,
    train_phase,
)

EXACT = ["train.steps=3", "train.batch_size=4", "train.micro_batch_size=1", "train.workers=2"]
EXACT += ["train.precision=fp32", "train.optimizer=adamw", "train.learning_rate=1e-3"]


def _run_worker(rank, recipe, dataset, directory):
    torch.set_num_threads(1)
    join_process_group(directory / "rendezvous", rank, 2)
    compiler = CompileCounterWithBackend("aot_eager")
    torch.compiler.set_stance(force_backend=compiler)
    for compiled in "10":
        os.environ["STEDIT_COMPILE"] = compiled
        engine = create_engine(recipe)
        losses = train_phase(engine, dataset, recipe, "cooldown")
        export_model(
            engine,
            ModelCard.from_recipe(recipe, "cooldown"),
            StoragePath.parse(directory / compiled),
        )
        (directory / f"{compiled}-{rank}.json").write_text(
            json.dumps([losses, compiler.frame_count])
        )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["paper", "lora"])
@pytest.mark.slow
def test_compiled_training_matches_eager_training(base, dataset, tmp_path, name):
    recipe = load_small_recipe(name, base, *EXACT)
    run_on_two_workers(_run_worker, recipe, dataset, tmp_path)
    (eager, _), (compiled, graph_count) = (
        json.loads((tmp_path / f"{x}-0.json").read_text()) for x in "01"
    )
    assert 2 <= graph_count <= 4, "a block is one graph, and only the first of its kind may differ"
    np.testing.assert_allclose(compiled, eager, rtol=1e-5)
    expected, trained = (dict(read_model_weights(StoragePath.parse(tmp_path / x))) for x in "01")
    for key, weight in expected.items():
        assert (trained[key] - weight).abs().mean() < 2e-5, key
