import json

import numpy as np
import pytest
import torch

from stedit.config.loader import load_recipe
from stedit.errors import InputError, RunError
from stedit.models.factory import create_initial_weights
from tests.support import create_engine, join_process_group, run_on_two_workers, train_phase

SMALL = ["model.single_blocks=1", "train.batch_size=4", "train.log_every=1", "train.workers=1"]


def _train_and_get_losses(dataset, *overrides):
    recipe = load_recipe("micro", [*SMALL, "train.steps=6", *overrides])
    return train_phase(create_engine(recipe), dataset, recipe, "cooldown")


def _run_worker(rank, dataset, directory):
    torch.set_num_threads(1)
    join_process_group(directory / "rendezvous", rank, 2)
    (directory / f"{rank}.json").write_text(
        json.dumps(_train_and_get_losses(dataset, "train.workers=2"))
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_sharding_and_accumulation_do_not_change_losses(process_group, dataset, tmp_path):
    expected = _train_and_get_losses(dataset)
    run_on_two_workers(_run_worker, dataset, tmp_path)
    sharded = json.loads((tmp_path / "0.json").read_text())
    accumulated = _train_and_get_losses(dataset, "train.zero_stage=1", "train.micro_batch_size=2")
    # Some processors orthogonalise in half precision.
    np.testing.assert_allclose([sharded, accumulated], [expected] * 2, rtol=1e-2)


def test_weight_update_has_similar_singular_values(process_group, dataset):
    recipe = load_recipe("micro", [*SMALL, "train.steps=1", "train.weight_decay=0"])
    engine = create_engine(recipe)
    train_phase(engine, dataset, recipe, "cooldown")
    initial_weight = dict(create_initial_weights(engine.module.model_spec, 0))["proj_out.weight"]
    singular_values = torch.linalg.svdvals(
        engine.module.transformer.proj_out.weight.detach() - initial_weight
    )
    assert singular_values[0] == pytest.approx(12 * recipe.train.learning_rate, rel=0.3)
    assert singular_values[10] > singular_values[0] / 2


def test_a_diverging_run_stops(process_group, dataset):
    with pytest.raises(RunError, match="diverged"):
        _train_and_get_losses(dataset, "train.learning_rate=1e30")


@pytest.mark.parametrize(
    ("override", "advice"),
    [("train.zero_stage=3", "train.optimizer=adamw"), ("train.gradient_clip=1", "gradient_clip=0")],
)
def test_settings_unsupported_by_muon_are_rejected(override, advice):
    with pytest.raises(InputError, match=advice):
        load_recipe("micro", [override])
