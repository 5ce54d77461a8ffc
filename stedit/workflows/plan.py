"""Estimates of a run's memory, storage and time, computed without loading weights."""

from dataclasses import dataclass

from stedit.config.loader import DEFAULT_RECIPE, load_recipe
from stedit.config.schema import SYNTHETIC, Device, Phase, Recipe
from stedit.errors import InputError
from stedit.estimation.cost import (
    estimate_compute,
    estimate_hours,
    estimate_storage,
    estimate_training_flops,
)
from stedit.estimation.memory import (
    GIB,
    MemoryEstimate,
    estimate_inference_memory,
    estimate_training_memory,
    suggest_memory_savings,
)
from stedit.models.registry import get_model_spec
from stedit.models.spec import ModelSpec
from stedit.storage.hub import is_local_directory
from stedit.storage.path import StoragePath, open_store
from stedit.training.data_checks import check_data
from stedit.workflows.arguments import (
    DatasetLike,
    Overrides,
    RecipeLike,
    StoreLike,
    collect_overrides,
    resolve_recipe,
)
from stedit.workflows.defaults import ASSUMED_MFU, GPU_MEMORY_GB, GPU_TFLOPS


@dataclass(frozen=True)
class ClusterAssumptions:
    """The assumed hardware. `gpu_memory` (GB) and `tflops` (dense bf16 peak) are per GPU."""

    gpus: int
    gpu_memory: float
    tflops: float
    mfu: float


@dataclass(frozen=True)
class PhaseEstimate:
    samples: int
    steps: int
    epochs: float
    flops: float
    hours: float


@dataclass(frozen=True)
class ResourceEstimate:
    """A recipe's estimated requirements. Sizes are in GiB, and token counts are per sample."""

    recipe: str
    dataset: str
    device: Device
    cluster: ClusterAssumptions
    parameters: int
    trainable: int
    tokens: int
    image_tokens: int
    flops_per_sample: float
    gpu_memory_gib: float
    gpu_memory_parts: dict[str, float]
    encoder_gpu_memory_gib: float
    host_memory_gib: float
    edit_memory_gib: float
    storage_gib: float
    storage_parts: dict[str, float]
    phases: dict[Phase, PhaseEstimate]
    flops: float
    hours: float
    fits: bool
    problems: list[str]


def estimate_resources(
    recipe: RecipeLike = DEFAULT_RECIPE,
    *,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    gpus: int | None = None,
    gpu_memory: float = GPU_MEMORY_GB,
    tflops: float = GPU_TFLOPS,
    mfu: float = ASSUMED_MFU,
    store: StoreLike = None,
) -> ResourceEstimate:
    """Estimate the memory, storage and time that all phases of `recipe` need on GPUs.

    Args:
        gpus: The total GPU count, including encoder GPUs. Defaults to the recipe's.
        gpu_memory: The memory per GPU, in GB.
        tflops: The dense bf16 peak per GPU, in TFLOP/s.
        mfu: The model FLOPs utilization: the fraction of `tflops` that training achieves.

    Returns:
        The estimate. If the run does not fit the GPUs, `fits` is False and `problems` says why.

    Raises:
        InputError: `gpu_memory`, `tflops` or `mfu` is out of range, or the recipe, the dataset or
            a local base model cannot be read.
    """
    if not (0 < gpu_memory < 1e6 and 0 < tflops < 1e9 and 0 < mfu <= 1):
        raise InputError(
            "--gpu-memory and --tflops must be above 0, and --mfu from 0 to 1; "
            f"got {gpu_memory:g}, {tflops:g} and {mfu:g}"
        )
    store = open_store(store)
    resolved_recipe = resolve_recipe(store, recipe, overrides, dataset)
    if gpus is not None:
        worker_count = max(1, gpus - resolved_recipe.train.encoder_gpus)
        override_list = collect_overrides(store, overrides, dataset)
        resolved_recipe = load_recipe(
            str(recipe), [f"train.workers={worker_count}", *override_list]
        )
    if resolved_recipe.data.dataset == SYNTHETIC:
        check_data(store, resolved_recipe, "singles")
    model_spec = get_model_spec(resolved_recipe.inputs, resolved_recipe.model)
    if resolved_recipe.model.base is not None and is_local_directory(resolved_recipe.model.base):
        model_spec.check_base(trained=False)

    train_config = resolved_recipe.train.model_copy(update={"device": "cuda"})
    memory = estimate_training_memory(model_spec, train_config)
    storage = estimate_storage(store, resolved_recipe, model_spec)
    edit_memory = estimate_inference_memory(model_spec, train_config.precision, on_gpu=True)
    gpu_count = train_config.workers + train_config.encoder_gpus
    cluster = ClusterAssumptions(gpu_count, gpu_memory, tflops, mfu)
    problems = _list_problems(model_spec, memory, cluster, gpus)
    phases = {
        phase: _estimate_phase(store, resolved_recipe, model_spec, phase, cluster)
        for phase in resolved_recipe.phases
    }
    return ResourceEstimate(
        recipe=resolved_recipe.name,
        dataset=resolved_recipe.data.dataset,
        device=resolved_recipe.train.device,
        cluster=cluster,
        parameters=model_spec.size.parameter_count,
        trainable=model_spec.size.trainable_count,
        tokens=model_spec.sequence_length,
        image_tokens=model_spec.sequence_length - model_spec.text_tokens,
        flops_per_sample=estimate_training_flops(model_spec),
        gpu_memory_gib=memory.gpu / GIB,
        gpu_memory_parts={part: size / GIB for part, size in memory.gpu_breakdown.items()},
        encoder_gpu_memory_gib=memory.encoder_gpu / GIB,
        host_memory_gib=memory.host / GIB,
        edit_memory_gib=edit_memory / GIB,
        storage_gib=sum(storage.values()) / GIB,
        storage_parts={part: size / GIB for part, size in storage.items()},
        phases=phases,
        flops=sum(phase.flops for phase in phases.values()),
        hours=sum(phase.hours for phase in phases.values()),
        fits=not problems,
        problems=problems,
    )


def _estimate_phase(
    store: StoragePath,
    recipe: Recipe,
    model_spec: ModelSpec,
    phase: Phase,
    cluster: ClusterAssumptions,
) -> PhaseEstimate:
    compute = estimate_compute(store, recipe, model_spec, phase)
    return PhaseEstimate(
        samples=compute.sample_count,
        steps=compute.step_count,
        epochs=compute.step_count * recipe.train.batch_size / max(compute.sample_count, 1),
        flops=compute.model_flops + compute.encoder_flops,
        hours=estimate_hours(compute, recipe, cluster.mfu * cluster.tflops * 1e12),
    )


def _list_problems(
    model_spec: ModelSpec,
    memory: MemoryEstimate,
    cluster: ClusterAssumptions,
    gpu_limit: int | None,
) -> list[str]:
    problems = []
    if gpu_limit is not None and cluster.gpus > gpu_limit:
        problems.append(f"It needs {cluster.gpus} GPUs, not {gpu_limit}.")
    if memory.gpu > cluster.gpu_memory * GIB:
        advice = suggest_memory_savings(model_spec, memory.train)
        problems.append(f"It does not fit in {cluster.gpu_memory:g} GB. {advice}.")
    if memory.encoder_gpu > cluster.gpu_memory * GIB:
        problems.append("The encoders do not fit on their GPUs: increase train.encoder_gpus.")
    return problems
