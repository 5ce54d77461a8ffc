"""Tests of batch streaming and placement on a cluster with three fake GPUs, which run nothing."""

import os
import re
import time
from functools import partial

import numpy as np
import pytest
import ray
import torch
from ray.train import RunConfig
from ray.train.torch import TorchTrainer

from stedit.config.loader import load_recipe
from stedit.data.sampler import GlobalBatchSampler
from stedit.distributed import dataloader
from stedit.distributed.cluster import connect_cluster
from stedit.distributed.failures import preserve_traceback, unwrap_remote_errors
from stedit.distributed.placement import Placement, place_workers
from stedit.distributed.rendezvous import create_torch_config
from stedit.distributed.retry import run_with_restarts
from stedit.errors import InputError, describe_error
from stedit.training.batches import split_columns
from tests.support import generate_training_batches, load_small_recipe

pytestmark = [pytest.mark.ray, pytest.mark.slow]
PLACEMENT = Placement(cpu_count=1, thread_count=1, gpu_count=0, selector={})


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 3}')
        with connect_cluster():
            yield


@pytest.fixture
def holders():
    """Yield two actors that reserve one GPU each, as training workers do."""

    @ray.remote(num_cpus=0, num_gpus=1)
    class Holder:
        def call_function(self, function):
            return function()

    actors = [Holder.remote() for _ in range(2)]
    ray.get([actor.call_function.remote(int) for actor in actors])
    yield actors
    for actor in actors:
        ray.kill(actor)


def test_stream_starts_at_any_step_and_idles_when_buffer_is_full(dataset, monkeypatch):
    monkeypatch.setattr(dataloader, "_BUFFER_BYTES", 1)
    recipe = load_recipe("nano", ["train.workers=2", "train.batch_size=4", "train.steps=700"])
    expected = next(generate_training_batches(dataset, recipe, "cooldown", first_step=45, rank=1))

    sampler = GlobalBatchSampler(
        dataset.list_row_groups("pairs"), recipe.train.batch_size, recipe.seed
    )
    batches = dataloader.stream_batches(sampler, recipe, "cooldown", range(45, 700), 1, PLACEMENT)
    np.testing.assert_allclose(next(batches)["target"], expected["target"], atol=0.01)
    time.sleep(3)
    cpu_time_before = time.process_time()
    time.sleep(2)
    assert time.process_time() - cpu_time_before < 0.7, "the scheduler spins while we wait"
    assert len(list(batches)) == 700 - 46  # Step 45 was consumed above.


def test_dedicated_encoder_gpu_yields_every_batch_in_order(base, dataset, holders, monkeypatch):
    monkeypatch.setattr(dataloader, "_BUFFER_BYTES", 1)
    monkeypatch.setattr(dataloader, "_BLOCK_BYTES", 1 << 20)
    overrides = [
        "train.workers=2",
        "train.encoder_gpus=1",
        "train.steps=70",
        "train.precision=fp32",
    ]
    recipe = load_small_recipe("paper", base, *overrides)
    sampler = GlobalBatchSampler(
        dataset.list_row_groups("pairs"), recipe.train.batch_size, recipe.seed
    )
    batches = dataloader.stream_batches(sampler, recipe, "cooldown", range(25, 70), 1, PLACEMENT)
    streamed = [next(batches)]
    assert ray.available_resources()["GPU"] == 0.5
    streamed += batches
    for batch, expected in zip(
        streamed, generate_training_batches(dataset, recipe, "cooldown", 25, 1), strict=True
    ):
        columns, replaced = split_columns(batch)
        assert replaced == [] and columns.keys() == expected.keys() - {"replaced"}
        for name, column in columns.items():
            np.testing.assert_allclose(column, expected[name], atol=0.01, err_msg=name)


def test_colocated_encoders_use_worker_gpu_and_reserve_none(base, holders):
    recipe = load_small_recipe("paper", base)

    def get_visible_devices():
        options = dataloader.get_encoder_options(recipe, PLACEMENT)
        probe = ray.remote(**options)(
            lambda: (os.environ["CUDA_VISIBLE_DEVICES"], ray.get_gpu_ids())
        )
        return os.environ["CUDA_VISIBLE_DEVICES"], *ray.get(probe.remote())

    results = ray.get([holder.call_function.remote(get_visible_devices) for holder in holders])
    assert all(
        worker_devices == encoder_devices and not reserved_gpus
        for worker_devices, encoder_devices, reserved_gpus in results
    )
    assert len({worker_devices for worker_devices, _, _ in results}) == 2


def test_unplaceable_run_is_rejected(base, holders, store, monkeypatch):
    get_placement = partial(place_workers, run_directory=store)
    monkeypatch.setattr("stedit.distributed.placement._GRACE_SECONDS", 2)
    assert get_placement(load_small_recipe("paper", base, "train.device=cuda")).gpu_count == 1
    with pytest.raises(InputError, match="needs 8 GPUs, and the cluster has 3"):
        get_placement(load_recipe("paper"))
    with pytest.raises(InputError, match="could not allocate 8 GPUs"):
        get_placement(load_recipe("paper", ["train.wait_minutes=0.01"]))
    with pytest.raises(InputError, match="could not allocate 2 GPUs: 1 GPUs"):
        get_placement(load_small_recipe("paper", base, "train.device=cuda", "train.workers=2"))
    oversized_overrides = ["model.heads=4000", "model.double_blocks=100"]
    with pytest.raises(InputError, match=r"does not fit the cluster: node .* of memory"):
        get_placement(load_recipe("nano", oversized_overrides))


def test_out_of_memory_in_a_worker_fails_once_with_its_location(tmp_path):
    def compute_loss():
        with preserve_traceback():
            raise torch.OutOfMemoryError("CUDA out of memory")

    def run_attempt(failure_count):
        assert failure_count == 0
        run_config = RunConfig(storage_path=str(tmp_path))
        trainer = TorchTrainer(
            compute_loss, torch_config=create_torch_config("cpu"), run_config=run_config
        )
        with unwrap_remote_errors():
            trainer.fit()

    with pytest.raises(torch.OutOfMemoryError) as raised:
        run_with_restarts(run_attempt, int, "It")
    location = r"\(at \S+test_dataloader.py:\d+ in compute_loss"
    assert re.search(f"CUDA out of memory {location}", describe_error(raised.value))
