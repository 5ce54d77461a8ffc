"""One worker's slice of every global batch, streamed from the shards by Ray Data."""

import pickle
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import ray
import ray.data
import torch

from stedit.config.schema import Phase, Recipe
from stedit.data.sampler import GlobalBatchSampler, get_rank_batch_indices, split_into_rounds
from stedit.distributed.cluster import create_task_dataset
from stedit.distributed.nodes import NODE_LABEL
from stedit.distributed.placement import Placement
from stedit.distributed.ray_patches import create_throttle_callback_class
from stedit.models.factory import load_frozen_encoders
from stedit.models.registry import get_model_spec
from stedit.training.batches import Columns, TrainingExample, encode_examples, read_examples

_BUFFER_BYTES = 512 << 20
_BLOCK_BYTES = 16 << 20


class _EncoderWorker:
    """A Ray Data callable that encodes one step's examples with the frozen encoders."""

    def __init__(self, recipe: Recipe, phase: Phase, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        model_spec = get_model_spec(recipe.inputs, recipe.model)
        self._encoders = load_frozen_encoders(
            model_spec, recipe.train.device, recipe.train.precision
        )
        self._recipe = recipe
        self._phase = phase

    def encode_batch(self, examples: list[TrainingExample]) -> Columns:
        return encode_examples(examples, self._encoders, self._recipe, self._phase)

    def __call__(self, row: dict[str, bytes]) -> Columns:
        return self.encode_batch(pickle.loads(row["examples"]))


def stream_batches(
    sampler: GlobalBatchSampler,
    recipe: Recipe,
    phase: Phase,
    steps: range,
    rank: int,
    placement: Placement,
) -> Iterator[Columns]:
    """Yield `rank`'s encoded local batch for each of `steps`.

    Ray Data's own split assigns whole blocks, which would make batches depend on the worker count.
    """
    train = recipe.train
    batch_indices = get_rank_batch_indices(rank, train.workers, train.batch_size)
    step_ranges = split_into_rounds(steps.start, steps.stop)
    if not step_ranges:
        return

    def read_batches(task: Columns) -> Iterator[list[TrainingExample]]:
        cv2.setNumThreads(1)
        for task_index in task["id"]:
            yield from read_examples(sampler, step_ranges[task_index], batch_indices, recipe, phase)

    def read_encoded(task: Columns) -> Columns:
        encoder = _EncoderWorker(recipe, phase, thread_count=1)
        batches = [encoder.encode_batch(examples) for examples in read_batches(task)]
        return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}

    def read_pickled(task: Columns) -> Iterator[dict[str, list[bytes]]]:
        return ({"examples": [pickle.dumps(batch)]} for batch in read_batches(task))

    stream = create_task_dataset(len(step_ranges))
    read_options = {"batch_size": None, "num_cpus": placement.cpu_count}
    # In both branches, the resulting stream has one row per step.
    if recipe.model.base is None:
        stream = stream.map_batches(
            read_encoded, compute=ray.data.TaskPoolStrategy(2), **read_options
        )
    else:
        stream.context.target_max_block_size = _BLOCK_BYTES
        stream = stream.map_batches(
            read_pickled, compute=ray.data.TaskPoolStrategy(1), **read_options
        )
        stream = stream.map(
            _EncoderWorker,
            fn_constructor_args=(recipe, phase, placement.thread_count),
            compute=ray.data.ActorPoolStrategy(size=1),
            **get_encoder_options(recipe, placement),
        )
    limits = stream.context.execution_options.resource_limits
    stream.context.execution_options.resource_limits = limits.copy(
        object_store_memory=_BUFFER_BYTES
    )
    stream.context.custom_execution_callback_classes = [create_throttle_callback_class()]
    for block in stream.iter_batches(batch_size=None):
        for row in range(len(block["target"])):
            yield {name: column[row] for name, column in block.items()}


def get_encoder_options(recipe: Recipe, placement: Placement) -> dict[str, Any]:
    """Return the Ray options of a worker's encoder actor.

    Without `train.encoder_gpus`, it runs on the worker's node and GPU. That GPU is not requested as
    a fraction, since Ray might put several fractions on one GPU, or assign them to another job.
    """
    if recipe.train.encoder_gpus:
        gpu_fraction = int(1000 / recipe.train.encoders_per_gpu) / 1000
        return {"num_cpus": 0, "num_gpus": gpu_fraction, "label_selector": placement.selector}
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids())),
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    return {
        "num_cpus": 0,
        "label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()},
        "runtime_env": {"env_vars": environment},
    }
