"""The entry point of each Ray Train worker."""

from collections.abc import Iterator

import ray
import torch
from ray.util.queue import Queue

from stedit.config.schema import Recipe
from stedit.distributed.dataloader import stream_batches
from stedit.distributed.disks import get_staging_directory
from stedit.distributed.placement import Placement
from stedit.distributed.system_metrics import monitor_node
from stedit.errors import InputError
from stedit.training.attempt import TrainingAttempt
from stedit.training.batches import Columns
from stedit.training.worker import run_attempt


def run_train_worker(attempt: TrainingAttempt, placement: Placement, events: Queue) -> None:
    """Run this rank's part of `attempt` on Ray Data's batches, and put its events in `events`."""
    if placement.gpu_count and not torch.cuda.is_available():
        raise InputError(
            f"Ray reports GPUs on node {ray.util.get_node_ip_address()}, but torch cannot use "
            f"them: check that the NVIDIA driver supports CUDA {torch.version.cuda}, and that it "
            "is mounted in the container, if any"
        )
    torch.set_num_threads(placement.thread_count)
    rank = torch.distributed.get_rank()

    def stream_rank_batches(recipe: Recipe, steps: range) -> Iterator[Columns]:
        return stream_batches(attempt.sampler, recipe, attempt.spec.phase, steps, rank, placement)

    staging_directory = get_staging_directory(attempt.spec.run.directory)
    with monitor_node(events.put):
        run_attempt(attempt, stream_rank_batches, events.put, staging_directory)
