import json
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch

from stedit.config.loader import load_recipe
from stedit.errors import InputError, RunError
from stedit.models.factory import create_initial_weights
from stedit.models.registry import get_model_spec
from stedit.runs.checkpoints import Checkpoint, list_checkpoints, list_complete_checkpoints
from stedit.storage.lease import Lease
from stedit.storage.path import StoragePath, open_store
from stedit.training import checkpoint_writer
from stedit.training.checkpoint_loader import resume_engine
from stedit.training.checkpoint_writer import AsyncCheckpointWriter
from tests.support import join_process_group, run_on_two_workers, train_phase
from tests.training.attempts import load_short_recipe

EXACT = "train.precision=fp32 train.optimizer=adamw"


def resume_from(recipe, starts, staging, notices=None, fresh=False):
    """Return an engine resumed from `starts`. Without `notices`, a notice fails the test."""
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    notify = pytest.fail if notices is None else notices.append
    weights = create_initial_weights(model_spec, 0)
    return resume_engine(model_spec, weights, recipe.train, starts, staging, notify, fresh)


def resume_and_train(checkpoints, recipe, dataset, run, staging, warn=pytest.fail, **how):
    """Resume from `checkpoints`, train while checkpointing to `run`, and return the losses."""
    engine = resume_from(recipe, checkpoints, staging, **how)
    writer = AsyncCheckpointWriter(
        engine, recipe.train, run, staging, Lease(run / "lease", 0), warn
    )
    losses = train_phase(
        engine, dataset, recipe, "cooldown", lambda step, _: writer.save_checkpoint(step, True)
    )
    writer.finish_upload()
    writer.check_uploads()
    return losses


def list_midpoint_checkpoints(run):
    return [checkpoint for checkpoint in list_complete_checkpoints(run) if checkpoint.step == 3]


@pytest.mark.parametrize(
    "settings",
    [
        "nano",
        "micro train.workers=1",
        "paper",
        "paper train.offload=all",
        "lora",
        "lora train.zero_stage=3",
    ],
)
@pytest.mark.slow
def test_resumed_losses_are_bit_identical(process_group, base, dataset, store, tmp_path, settings):
    recipe = load_short_recipe(settings, base=base)
    uninterrupted = resume_and_train([], recipe, dataset, store, tmp_path / "staging")
    assert (
        resume_and_train(
            list_midpoint_checkpoints(store), recipe, dataset, store, tmp_path / "staging"
        )
        == uninterrupted[3:]
    )


RESHARDING_SETTINGS = [
    ("nano", "nano"),
    (f"paper {EXACT}", f"paper {EXACT}"),
    (f"lora {EXACT} train.zero_stage=3", f"lora {EXACT} train.zero_stage=1"),
    ("paper train.precision=fp32",) * 2,
    ("micro model.single_blocks=1",) * 2,
]
"""Pairs of settings: for one worker, and for two workers."""


def _run_worker(rank, base, dataset, directory):
    torch.set_num_threads(1)
    join_process_group(directory / "rendezvous", rank, 2)
    for index, (_, settings) in enumerate(RESHARDING_SETTINGS):
        recipe, runs = (
            load_short_recipe(f"{settings} train.workers=2", base=base),
            StoragePath.parse(directory),
        )
        fresh = recipe.train.optimizer != "adamw"
        initial_arguments = recipe, dataset, runs / f"two-{index}", directory / "staging"
        uninterrupted = resume_and_train([], *initial_arguments)
        resume_arguments = recipe, dataset, runs / f"again-{index}", directory / "staging"
        assert (
            resume_and_train(list_midpoint_checkpoints(runs / f"two-{index}"), *resume_arguments)
            == uninterrupted[3:]
        )
        checkpoints = list_midpoint_checkpoints(runs / f"one-{index}")
        losses = resume_and_train(
            checkpoints, recipe, dataset, runs / f"more-{index}", directory / "staging", fresh=fresh
        )
        (directory / f"{index}-{rank}.json").write_text(json.dumps(losses))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_resume_on_two_workers_and_across_worker_counts(process_group, base, dataset, tmp_path):
    runs, staging = StoragePath.parse(tmp_path), tmp_path / "staging"
    recipes = [
        load_short_recipe(f"{settings} train.workers=1", base=base)
        for settings, _ in RESHARDING_SETTINGS
    ]
    uninterrupted = [
        resume_and_train([], r, dataset, runs / f"one-{n}", staging) for n, r in enumerate(recipes)
    ]
    run_on_two_workers(_run_worker, base, dataset, tmp_path)
    for index, recipe in enumerate(recipes):
        fresh, checkpoints = (
            recipe.train.optimizer != "adamw",
            list_midpoint_checkpoints(runs / f"two-{index}"),
        )
        one_worker_losses = resume_and_train(
            checkpoints, recipe, dataset, runs / f"fewer-{index}", staging, fresh=fresh
        )
        two_worker_losses = json.loads((tmp_path / f"{index}-0.json").read_text())
        errors = np.abs(
            np.subtract([one_worker_losses, two_worker_losses], uninterrupted[index][3:])
        )
        print(RESHARDING_SETTINGS[index], errors.max(0))
        # With a fresh optimizer, only the first step has the same weights.
        assert errors[:, 0].max() < 1e-3 if fresh else errors.max() < 1e-5


@pytest.mark.parametrize("store_type", ["folder", "s3"])
@pytest.mark.parametrize("fault", ["truncated", "missing", "list"])
def test_corrupt_checkpoint_falls_back_to_previous(
    process_group, dataset, tmp_path, request, store_type, fault
):
    run = (
        open_store(request.getfixturevalue("s3_bucket") if store_type == "s3" else tmp_path) / "run"
    )
    recipe, notices = load_short_recipe("nano"), []
    uninterrupted = resume_and_train([], recipe, dataset, run, tmp_path / "staging")
    checkpoints = list_complete_checkpoints(run)
    [file] = [
        x
        for x in checkpoints[0].directory.list_files()
        if ("-of-" if fault == "list" else "optim") in x.name
    ]
    file.delete() if fault == "missing" else file.write_bytes(file.read_bytes()[:100])
    resumed_losses = resume_and_train(
        checkpoints, recipe, dataset, run, tmp_path / "staging", notices=notices
    )
    assert resumed_losses == uninterrupted[3:]
    assert len(notices) == 1 and "step 6" in notices[0] and file.name in notices[0]
    assert [(x.step, x.read_state()) for x in list_checkpoints(run)] == [
        (6, "complete"),
        (3, "complete"),
    ]


def test_newer_checkpoint_format_raises_instead_of_falling_back(
    process_group, dataset, store, tmp_path
):
    resume_and_train([], recipe := load_short_recipe("nano"), dataset, store, tmp_path / "staging")
    [manifest_file] = Path(
        (checkpoints := list_complete_checkpoints(store))[0].directory.path
    ).glob("rank-*")
    manifest_file.write_text(
        manifest_file.read_text().replace('"format_version": 1', '"format_version": 2')
    )
    with pytest.raises(InputError, match="newer stedit"):
        resume_from(recipe, checkpoints, tmp_path / "staging")


def test_slow_upload_does_not_block_training_or_drop_required_checkpoint(
    process_group, dataset, store, tmp_path, monkeypatch
):
    released, publish = Event(), Checkpoint.write_manifest
    monkeypatch.setattr(Checkpoint, "write_manifest", lambda *a: released.wait(60) and publish(*a))
    recipe = load_recipe(load_short_recipe("nano"), ["train.checkpoint_every=1"])
    engine = resume_from(recipe, [], tmp_path / "staging")
    monkeypatch.setattr(checkpoint_writer, "_UPLOAD_GRACE_SECONDS", 0.1)
    warnings = []
    writer = AsyncCheckpointWriter(
        engine, recipe.train, store, tmp_path, Lease(store / "lease", 0), warnings.append
    )
    saved = []

    def save_checkpoint(step, needed):
        if needed:
            assert [checkpoint.read_state() for checkpoint in list_checkpoints(store)] == [
                "partial"
            ]
            released.set()
        saved.append(writer.save_checkpoint(step, needed))

    train_phase(engine, dataset, recipe, "cooldown", save_checkpoint)
    writer.finish_upload()
    assert saved == [True, False, False, False, False, True]
    assert len(warnings) == 4 and "checkpoint of step 2: that of step 1" in warnings[0]
    assert [checkpoint.step for checkpoint in list_complete_checkpoints(store)] == [6, 1]


def test_failed_upload_does_not_interrupt_training(
    process_group, dataset, store, tmp_path, monkeypatch
):
    store_checkpoint = Checkpoint.store_files

    def fail_at_step_3(checkpoint, staged):
        if checkpoint.step == 3:
            raise ConnectionError("the store is away")
        return store_checkpoint(checkpoint, staged)

    monkeypatch.setattr(Checkpoint, "store_files", fail_at_step_3)
    recipe, warnings = load_short_recipe("nano"), []
    assert (
        len(resume_and_train([], recipe, dataset, store, tmp_path / "staging", warnings.append))
        == 6
    )
    assert len(warnings) == 1 and "step 3 failed" in warnings[0]
    assert [(x.step, x.read_state()) for x in list_checkpoints(store)] == [(6, "complete")]


def test_workers_publish_no_checkpoint_after_losing_lease(process_group, dataset, store, tmp_path):
    (store / "lease" / "00000001").write_bytes(b"")
    with pytest.raises(RunError, match="taken over"):
        resume_and_train([], load_short_recipe("nano"), dataset, store, tmp_path / "staging", print)
    assert not list_complete_checkpoints(store) and not list(Path(store.path).rglob("*.pt"))
