import json

import numpy as np
import pytest
import torch

from stedit import Editor
from stedit.config.loader import load_recipe
from stedit.errors import RunError
from stedit.models.factory import create_initial_weights, load_denoiser, read_stored_weights
from stedit.models.model_card import ModelCard, read_card
from stedit.models.registry import get_model_spec
from stedit.storage.path import StoragePath
from stedit.training.batches import split_columns
from stedit.training.engine import export_model
from stedit.training.losses import compute_sample_losses, sample_randomness
from tests.support import (
    create_engine,
    generate_training_batches,
    join_process_group,
    load_small_recipe,
    render_sign,
    run_on_two_workers,
    train_phase,
)

SHORT = ["train.steps=6", "train.batch_size=4", "train.log_every=1"]
EXACT = [*SHORT, "train.precision=fp32", "train.optimizer=adamw", "train.learning_rate=1e-3"]
EXACT += ["train.gradient_clip=0.05"]  # Low enough to clip at every step.
SHARDINGS = [
    f"train.zero_stage={stage} train.micro_batch_size={micro}"
    for stage in (1, 2, 3)
    for micro in ("null", 1)
] + ["train.zero_stage=2 train.offload=optimizer", "train.offload=all"]


def train_and_export_model(dataset, directory, recipe):
    engine = create_engine(recipe)
    losses = train_phase(engine, dataset, recipe, "cooldown")
    export_model(engine, ModelCard.from_recipe(recipe, "cooldown"), directory)
    return losses


def run_reference_loop(dataset, recipe):
    """Return the losses and weights of a plain torch loop.

    It uses no DeepSpeed, gradient accumulation or activation checkpointing.
    """
    model_spec, train_config = get_model_spec(recipe.inputs, recipe.model), recipe.train
    model, objective = (
        load_denoiser(model_spec, create_initial_weights(model_spec, 0), "cpu", "fp32"),
        recipe.cooldown.objective,
    )
    optimizer = torch.optim.AdamW(
        model.parameters(),
        train_config.learning_rate,
        train_config.betas,
        weight_decay=train_config.weight_decay,
    )
    losses = []
    for step, columns in enumerate(generate_training_batches(dataset, recipe, "cooldown")):
        batch = {name: torch.tensor(column) for name, column in split_columns(columns)[0].items()}
        batch |= sample_randomness(batch["target"], objective, recipe.seed, step, range(4))
        loss = compute_sample_losses(model, batch, objective, model).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train_config.gradient_clip)
        assert norm > train_config.gradient_clip
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.get_stored_parameters()


def _run_worker(rank, workers, base, dataset, directory):
    if workers > 1:
        torch.set_num_threads(1)
        join_process_group(directory / "rendezvous", rank, workers)
    for index, sharding in enumerate(SHARDINGS):
        recipe = load_small_recipe(
            "paper", base, *EXACT, f"train.workers={workers}", *sharding.split()
        )
        losses = train_and_export_model(dataset, StoragePath.parse(directory / str(index)), recipe)
        (directory / f"{index}-{rank}.json").write_text(json.dumps(losses))
    if workers > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_every_sharding_matches_a_plain_torch_loop(process_group, base, dataset, tmp_path, workers):
    expected, trained = run_reference_loop(dataset, load_small_recipe("paper", base, *EXACT))
    if workers > 1:
        run_on_two_workers(_run_worker, workers, base, dataset, tmp_path)
    else:
        _run_worker(0, workers, base, dataset, tmp_path)
    for index, sharding in enumerate(SHARDINGS):
        losses = json.loads((tmp_path / f"{index}-0.json").read_text())
        print(f"{sharding}: losses differ by {np.abs(np.subtract(losses, expected)).max():.1e}")
        np.testing.assert_allclose(losses, expected, rtol=1e-5, err_msg=sharding)
        directory = StoragePath.parse(tmp_path / str(index))
        exported = dict(read_stored_weights(read_card(directory).model_spec, directory))
        errors = torch.cat([(exported[name] - p).flatten() for name, p in trained.items()])
        assert errors.abs().mean() < 1e-6, sharding


@pytest.mark.parametrize(
    "overrides",
    [
        "inputs.layout=canvas",
        "inputs.layout=canvas inputs.view=whole inputs.height=96 cooldown.objective.kind=bridge",
        "inputs.view=whole model.prediction=velocity cooldown.objective.time=uniform",
        "train.precision=bf16 model.level_exposure=false",
    ],
)
def test_other_settings_train_export_and_edit(process_group, dataset, store, overrides):
    assert np.isfinite(
        train_and_export_model(dataset, store, load_recipe("nano", SHORT + overrides.split()))
    ).all()
    image, box = render_sign()
    result = np.array(Editor.load(store).edit(image, "Quiet", box=box))
    rows, columns = np.nonzero((result != image).any(2))
    assert box[0] <= columns.min() < columns.max() < box[2]
    assert box[1] <= rows.min() < rows.max() < box[3]


def test_diverging_run_stops_and_names_the_step(process_group, dataset, store):
    with pytest.raises(RunError, match=r"diverged.* step \d"):
        train_and_export_model(
            dataset, store, load_recipe("nano", [*SHORT, "train.learning_rate=1e30"])
        )
    assert not store.exists()
