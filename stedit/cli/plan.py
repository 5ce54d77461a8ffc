"""The `plan` command, which estimates a run's memory, storage and time."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from stedit.cli.options import Dataset, Json, Overrides, Recipe, Store
from stedit.cli.terminal import align_columns, print_result
from stedit.workflows.defaults import ASSUMED_MFU, GPU_MEMORY_GB, GPU_TFLOPS

if TYPE_CHECKING:
    from stedit.workflows.plan import PhaseEstimate, ResourceEstimate


def show_plan(
    overrides: Overrides = None,
    recipe: Recipe = "nano",
    dataset: Dataset = None,
    gpus: Annotated[
        int | None, Option(min=1, help="GPUs to train on. [default: the recipe's; 8 for paper]")
    ] = None,
    gpu_memory: Annotated[float, Option(metavar="GB", help="Memory of each GPU.")] = GPU_MEMORY_GB,
    tflops: Annotated[
        float, Option(help="Each GPU's dense bf16 peak: 312 for an A100, 989 for an H100.")
    ] = GPU_TFLOPS,
    mfu: Annotated[
        float, Option(help="Model FLOPs utilisation: the fraction of --tflops achieved.")
    ] = ASSUMED_MFU,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Estimate a run's memory, storage and time, without loading any weights."""
    from stedit.workflows.plan import estimate_resources

    estimate = estimate_resources(
        recipe,
        dataset=dataset,
        overrides=overrides,
        gpus=gpus,
        gpu_memory=gpu_memory,
        tflops=tflops,
        mfu=mfu,
        store=store,
    )
    print_result(asdict(estimate), as_json, *_format_estimate(estimate))


def _format_estimate(estimate: ResourceEstimate) -> list[str]:
    cluster = estimate.cluster
    gpu_noun = "GPUs" if cluster.gpus > 1 else "GPU"
    gpus = f"{cluster.gpus} {gpu_noun} of {cluster.gpu_memory:g} GB"
    phase_rows = [[name.title(), _format_phase(phase)] for name, phase in estimate.phases.items()]
    lines = [
        f"Recipe {estimate.recipe} with the dataset {estimate.dataset}, on {gpus}",
        *align_columns([*_build_size_rows(estimate), *phase_rows]),
        f"The hours assume {cluster.mfu:.0%} of {cluster.tflops:g} TFLOP/s on each GPU.",
    ]
    if estimate.device == "cpu":
        lines.append("These estimates are for GPUs, but train.device is cpu.")
    return lines + (estimate.problems or ["It fits."])


def _build_size_rows(estimate: ResourceEstimate) -> list[list[str]]:
    trainable = f"{estimate.trainable:,}" if estimate.trainable < estimate.parameters else "all"
    tokens = f"{estimate.tokens:,} for a sample, {estimate.image_tokens:,} of them its image"
    rows = [
        ["Parameters", f"{estimate.parameters:,}, of which {trainable} train"],
        ["Tokens", tokens],
        ["FLOPs", f"{estimate.flops_per_sample:.3g} for a sample, {estimate.flops:.3g} in all"],
        ["Each GPU", _format_size_breakdown(estimate.gpu_memory_gib, estimate.gpu_memory_parts)],
    ]
    if estimate.encoder_gpu_memory_gib:
        rows.append(["Encoder GPU", f"{estimate.encoder_gpu_memory_gib:,.1f} GiB"])
    return [
        *rows,
        ["Host memory", f"{estimate.host_memory_gib:,.1f} GiB for each worker"],
        ["To edit", f"{estimate.edit_memory_gib:,.1f} GiB on one GPU"],
        ["Storage", _format_size_breakdown(estimate.storage_gib, estimate.storage_parts)],
    ]


def _format_size_breakdown(total_gib: float, parts: dict[str, float]) -> str:
    sizes = ", ".join(f"{part} {size:,.1f}" for part, size in parts.items() if size)
    return f"{total_gib:,.1f} GiB: {sizes}"


def _format_phase(phase: PhaseEstimate) -> str:
    if not phase.samples:
        return "no samples in the dataset"
    epochs = f"{phase.epochs:.3g} × {phase.samples:,} samples"
    return f"{phase.steps:,} steps, {epochs}, {phase.hours:,.1f} hours"
