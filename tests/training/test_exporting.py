"""Tests that trained weights are exported even when checkpoint writes fail."""

import errno
import re
import time
from functools import partial

import pytest

from benchmarks.flaky_s3 import FlakyS3
from stedit import Editor
from stedit.config.loader import load_recipe
from stedit.errors import RunError
from stedit.models.model_card import ModelCard, read_card
from stedit.runs.checkpoints import Checkpoint, list_complete_checkpoints
from stedit.runs.registry import Run
from stedit.storage.lease import Lease
from stedit.storage.path import StoragePath
from stedit.training import checkpoint_writer
from stedit.training.checkpoint_writer import MAX_CONSECUTIVE_FAILURES, AsyncCheckpointWriter
from stedit.training.exporting import train_and_export
from stedit.training.loop import TrainingCallbacks, run_steps
from tests.support import create_engine, generate_training_batches


@pytest.fixture
def s3_server(s3_environment):
    server = FlakyS3("bucket")
    yield server
    server.stop()


@pytest.fixture
def s3_run(s3_server):
    return Run(StoragePath("s3://bucket/runs/mine", s3_server.endpoint))


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def train_run(process_group, dataset, tmp_path, warnings):
    def run_training(run, step_count, checkpoint_every):
        overrides = [f"train.steps={step_count}", f"train.checkpoint_every={checkpoint_every}"]
        recipe = load_recipe("nano", [*overrides, "train.batch_size=2"])
        engine, lease = create_engine(recipe), Lease(run.directory / "lease", 0)
        writer = AsyncCheckpointWriter(
            engine, recipe.train, run.checkpoint_directory, tmp_path, lease, warnings.append
        )
        callbacks = TrainingCallbacks(
            save=writer.save_checkpoint, check_uploads=writer.check_uploads
        )
        batches = generate_training_batches(dataset, recipe, "cooldown")
        run_loop = partial(run_steps, engine, batches, recipe, "cooldown", callbacks)
        card = ModelCard.from_recipe(recipe, "cooldown")
        train_and_export(run_loop, engine, writer, card, run, run.model_directory, lease)

    return run_training


def test_denied_checkpoint_stops_the_run_early_with_its_weights(
    s3_server, s3_run, train_run, warnings
):
    s3_server.reject_writes("/checkpoints/", 403)
    with pytest.raises(RunError, match=r"stopped at step \d+.*ACCESS_DENIED") as raised:
        train_run(s3_run, step_count=5000, checkpoint_every=2)
    assert "upload for step 2 failed" in warnings[0] and len(warnings) == 1
    [directory] = (s3_run.directory / "steps").list_children()
    assert f"{directory}/model" in str(raised.value) and int(directory.name) < 1000
    Editor.load(directory / "model")


def test_model_is_exported_although_the_last_checkpoint_is_denied(
    s3_server, s3_run, train_run, warnings
):
    s3_server.reject_writes("/checkpoints/", 403)
    train_run(s3_run, step_count=3, checkpoint_every=10)
    assert "upload for step 3 failed" in warnings[0] and not list_complete_checkpoints(
        s3_run.checkpoint_directory
    )
    Editor.load(s3_run.model_directory)


def test_weights_are_saved_locally_if_store_rejects_all_writes(s3_server, s3_run, train_run):
    s3_server.reject_writes("/runs/", 403)
    with pytest.raises(RunError, match="neither the checkpoint nor the model") as raised:
        train_run(s3_run, step_count=3, checkpoint_every=10)
    Editor.load(StoragePath.parse(re.search(r"weights are in (\S+)", str(raised.value))[1]))


def test_transient_failures_are_each_reported_and_stop_the_run_when_they_persist(
    store, train_run, warnings, monkeypatch
):
    def raise_error(checkpoint, staged):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Checkpoint, "store_files", raise_error)
    with pytest.raises(RunError, match="Input/output error"):
        train_run(Run(store / "run"), step_count=5000, checkpoint_every=5)
    assert len(warnings) == MAX_CONSECUTIVE_FAILURES


def test_full_disk_during_checkpoint_is_reported(store, train_run, warnings, monkeypatch):
    def save_to_full_disk(state_dict, path, save_state=checkpoint_writer._save_state):
        save_state(state_dict, "/dev/full")

    monkeypatch.setattr(checkpoint_writer, "_save_state", save_to_full_disk)
    train_run(run := Run(store / "run"), step_count=2, checkpoint_every=10)
    assert "the disk is full" in warnings[0] and read_card(run.model_directory).files


def test_model_export_is_retried_after_a_transient_error(store, train_run, monkeypatch):
    write_bytes, failed_files = StoragePath.write_bytes, set()

    def fail_once(file, data):
        if "/model/" in file.path and file not in failed_files:
            failed_files.add(file)
            raise OSError(errno.ESTALE, "Stale file handle")
        write_bytes(file, data)

    monkeypatch.setattr(StoragePath, "write_bytes", fail_once)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    train_run(run := Run(store / "run"), step_count=2, checkpoint_every=10)
    assert len(failed_files) == 3
    Editor.load(run.model_directory)
