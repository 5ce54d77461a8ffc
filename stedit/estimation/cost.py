"""Estimates of the compute, time and storage of a recipe's phases on a given cluster."""

from statistics import fmean
from typing import NamedTuple

from stedit.config.schema import SPLITS, SYNTHETIC, Phase, Recipe, Split
from stedit.data.shards import Dataset, serialize_sample
from stedit.data.synthetic.generation import generate_split_sample
from stedit.estimation.memory import BYTES, estimate_training_memory
from stedit.models.spec import ModelSpec
from stedit.storage.path import StoragePath

_SAMPLED_SCENES = 16


class ComputeEstimate(NamedTuple):
    sample_count: int
    """Number of samples in the phase's split; 0 if the dataset lacks that split."""
    step_count: int
    model_flops: float
    """Forward and backward FLOPs as MFU counts them, without recomputation."""
    encoder_flops: float


def count_training_samples(store: StoragePath, recipe: Recipe, split: Split) -> int:
    """Return the number of prepared and synthetic samples in `split`."""
    data = recipe.data
    sample_count = 0
    if data.dataset != SYNTHETIC:
        sample_count += Dataset.find(store, data.dataset).count_rows(split)
    if data.uses_synthetic:
        sample_count += getattr(data, split)
    return sample_count


def estimate_training_flops(model_spec: ModelSpec) -> float:
    """Return the forward and backward FLOPs of one sample.

    A LoRA's backward pass skips the gradients of the frozen weights.
    """
    return (2 if model_spec.uses_lora else 3) * model_spec.size.flops


def estimate_compute(
    store: StoragePath, recipe: Recipe, model_spec: ModelSpec, phase: Phase
) -> ComputeEstimate:
    phase_config = recipe.get_phase_config(phase)
    sample_count = count_training_samples(store, recipe, phase_config.split)
    if not sample_count:
        return ComputeEstimate(0, 0, 0, 0)
    step_count = recipe.with_phase_length(phase, sample_count).get_step_count(phase)
    encoder_flops = model_spec.estimate_encoder_flops(phase_config)
    total_samples = step_count * recipe.train.batch_size
    return ComputeEstimate(
        sample_count,
        step_count,
        total_samples * estimate_training_flops(model_spec),
        total_samples * encoder_flops,
    )


def estimate_hours(estimate: ComputeEstimate, recipe: Recipe, flops_per_gpu: float) -> float:
    """Return the training time at `flops_per_gpu` FLOP/s. Encoder GPUs run concurrently."""
    train = recipe.train
    model_flops = estimate.model_flops / train.workers
    encoder_flops = estimate.encoder_flops / (train.encoder_gpus or train.workers)
    flops = max(model_flops, encoder_flops) if train.encoder_gpus else model_flops + encoder_flops
    return flops / flops_per_gpu / 3600


def estimate_storage(store: StoragePath, recipe: Recipe, model_spec: ModelSpec) -> dict[str, float]:
    """Return bytes by category after all phases. Latents and text embeddings are never stored."""
    train = recipe.train
    phase_count = len(recipe.phases)
    checkpoint_bytes = train.workers * estimate_training_memory(model_spec, train).checkpoint
    step_counts = [
        estimate_compute(store, recipe, model_spec, phase).step_count for phase in recipe.phases
    ]
    checkpoint_count = sum(map(train.count_stored_checkpoints, step_counts))
    return {
        "shards": _estimate_shard_bytes(store, recipe),
        # A new checkpoint is complete before the oldest is deleted.
        "checkpoints": (checkpoint_count + 1) * checkpoint_bytes,
        "models": phase_count * BYTES[train.precision] * model_spec.size.trainable_count,
    }


def _estimate_shard_bytes(store: StoragePath, recipe: Recipe) -> float:
    data = recipe.data
    prepared_bytes = 0
    if data.dataset != SYNTHETIC:
        prepared_bytes = Dataset.find(store, data.dataset).directory.compute_total_size()
    if not data.uses_synthetic:
        return prepared_bytes

    def measure_scene_bytes(split: Split, index: int) -> int:
        row = serialize_sample(generate_split_sample(recipe, split, index))
        return sum(len(value) for value in row.values() if isinstance(value, bytes))

    return prepared_bytes + sum(
        getattr(data, split) * fmean(measure_scene_bytes(split, n) for n in range(_SAMPLED_SCENES))
        for split in SPLITS
    )
