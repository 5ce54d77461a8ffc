"""Encoding, training, validation and editing at FLUX-Fill's true shape, with random weights.

Prints the time and peak memory of each beside the estimate of `stedit plan`. On a GPU the
peak is torch's own count. On a CPU it is the growth of the process, and --blocks reduces the depth.

python -m benchmarks.full_size --recipe lora
python -m benchmarks.full_size --blocks 1,2 train.device=cpu train.workers=2 train.batch_size=4
"""

import gc
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import torch
import torch.distributed as dist
import typer
from torch.multiprocessing.spawn import spawn

from benchmarks.miniature import create_random_pipeline
from stedit.cli import options
from stedit.cli.terminal import align_columns
from stedit.config.loader import load_recipe
from stedit.config.schema import Recipe
from stedit.data.sampler import GlobalBatchSampler
from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.data.synthetic.scenes import generate_sample
from stedit.estimation.memory import (
    GIB,
    estimate_inference_tensors,
    estimate_training_memory,
    get_inference_batch_size,
)
from stedit.inference.editor import Editor
from stedit.inference.model_passes import edit_in_single_pass
from stedit.models.factory import create_initial_weights, load_frozen_encoders
from stedit.models.flux.component_configs import FILL_DEV_CONFIG
from stedit.models.model_card import ModelCard
from stedit.models.registry import get_model_spec
from stedit.storage.path import StoragePath
from stedit.training.batches import encode_examples, read_examples
from stedit.training.engine import export_model, start_engine
from stedit.training.loop import TrainingCallbacks, run_steps
from stedit.training.validation import Validator


class Profiler:
    """Profiler that appends the time and peak memory of each block to a file in `directory`."""

    def __init__(self, directory: Path, device: str, rank: int) -> None:
        self._file = directory / f"rank-{rank}.jsonl"
        self._on_gpu = device == "cuda"
        self._baseline_bytes = self._read_status_bytes("VmRSS")

    @contextmanager
    def measure_block(self, name: str, planned: float | None = None) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the process's peak.
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        yield
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start_time
        rss_growth = self._read_status_bytes("VmHWM") - self._baseline_bytes
        peak_bytes = torch.cuda.max_memory_allocated() if self._on_gpu else rss_growth
        with self._file.open("a") as file:
            print(json.dumps([name, seconds, peak_bytes, planned]), file=file)

    @staticmethod
    def _read_status_bytes(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _write_base(rank: int, directory: Path, device: str, blocks: str) -> None:
    double, single = map(int, blocks.split(","))
    flux, _, t5 = FILL_DEV_CONFIG
    t5_layers = max(1, round(t5.num_layers * (double + single) / flux.block_count))
    config = FILL_DEV_CONFIG._replace(
        transformer=flux.model_copy(update={"num_layers": double, "num_single_layers": single}),
        t5=t5.model_copy(update={"num_layers": t5_layers}),
    )
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        create_random_pipeline(config).save_pretrained(directory, max_shard_size="200MB")


def _measure_encoding(rank: int, recipe: Recipe, directory: Path) -> None:
    import stedit.models.flux.pretrained_encoders  # noqa: F401  # Import before measuring.

    train = recipe.train
    dataset = Dataset(StoragePath.parse(directory / "data"))
    scenes = (generate_sample("pairs", n, 0, "DejaVuSans", "en") for n in range(train.batch_size))
    shard = dataset.write_shard("pairs", 0, map(serialize_sample, scenes))
    scene_indices = range(train.validation_samples)
    scenes = (generate_sample("validation", n, 0, "DejaVuSans", "en") for n in scene_indices)
    held_out = dataset.write_shard("validation", 0, map(serialize_sample, scenes))
    dataset.write_manifest(Manifest(origin={}, splits={"pairs": [shard], "validation": [held_out]}))
    sampler = GlobalBatchSampler(dataset.list_row_groups("pairs"), train.batch_size, 0)
    [examples] = read_examples(sampler, range(1), range(train.local_batch_size), recipe, "cooldown")
    estimate = estimate_training_memory(get_model_spec(recipe.inputs, recipe.model), train)
    profiler = Profiler(directory, train.device, rank)
    encoders = load_frozen_encoders(
        get_model_spec(recipe.inputs, recipe.model), train.device, train.precision
    )
    with profiler.measure_block(f"encode {len(examples)} samples", estimate.encoders):
        np.savez(directory / "batch.npz", **encode_examples(examples, encoders, recipe, "cooldown"))  # type: ignore[arg-type]


def _measure_training(rank: int, recipe: Recipe, directory: Path) -> None:
    train = recipe.train
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(train.workers)}
    os.environ["DS_ACCELERATOR"] = train.device
    import deepspeed  # noqa: F401

    if train.device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // train.workers))
    backend = "nccl" if train.device == "cuda" else "gloo"
    init_method = (directory / "group").as_uri()
    dist.init_process_group(backend, init_method, rank=rank, world_size=train.workers)
    card = ModelCard.from_recipe(recipe, "cooldown")
    batch = dict(np.load(directory / "batch.npz"))
    estimate = estimate_training_memory(card.model_spec, train)
    profiler = Profiler(directory, train.device, rank)
    planned = sum(estimate.tensors.values()) + (estimate.offloaded if train.device == "cpu" else 0)

    validator = None
    if train.device == "cuda":  # On a CPU, its sampling would take hours.
        dataset = Dataset(StoragePath.parse(directory / "data"))
        encoders = load_frozen_encoders(card.model_spec, train.device, train.precision)
        validator = Validator(dataset, recipe, "cooldown", card, encoders)
        del encoders
        gc.collect()

    with profiler.measure_block("load and shard"):
        engine = start_engine(card.model_spec, create_initial_weights(card.model_spec, 0), train)
    # The first step allocates the optimizer states, so only the second is representative.
    for step, name in enumerate(("first step", f"step of {train.batch_size} samples"), 1):
        step_recipe = load_recipe(recipe, [f"train.steps={step}"])
        with profiler.measure_block(name, planned if step == 2 else None):
            run_steps(engine, [batch], step_recipe, "cooldown", TrainingCallbacks())
    if validator:
        with profiler.measure_block(f"validate {validator.sample_count} samples"):
            validator.validate_engine(engine)
    with profiler.measure_block("export"):
        export_model(engine, card, StoragePath.parse(directory / "model"))
    dist.barrier()
    dist.destroy_process_group()


def _measure_editing(rank: int, recipe: Recipe, directory: Path) -> None:
    import stedit.models.flux.pretrained_encoders  # noqa: F401

    model_spec = get_model_spec(recipe.inputs, recipe.model)
    device = recipe.train.device
    scene = generate_sample("test", 0, 0, "DejaVuSans", "en")
    profiler = Profiler(directory, device, rank)
    with profiler.measure_block("load to edit"):
        editor = Editor.load(directory / "model", device=device)
    planned = estimate_inference_tensors(model_spec, recipe.train.precision)
    edit = scene.create_edit(scene.labels[0])
    for count in (1, 1, get_inference_batch_size(model_spec)):
        name = f"edit {count} in {recipe.sampler.steps} steps"
        with profiler.measure_block(name, planned if count > 1 else None):
            editor.run_pipelines(
                [edit_in_single_pass(scene.source, edit, 0, editor.card) for _ in range(count)]
            )


def main(
    overrides: options.Overrides = None,
    recipe: options.Recipe = "paper",
    blocks: Annotated[str, typer.Option(help="Block counts, as DOUBLE,SINGLE.")] = "19,38",
    base: Annotated[Path | None, typer.Option(help="Keep the random base here for reuse.")] = None,
    parts: Annotated[
        str, typer.Option(help="The parts to measure. Each requires the earlier ones.")
    ] = "encode,train,edit",
) -> None:
    # glibc must return freed tensors to the OS, or the resident size does not reflect them.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    with TemporaryDirectory(prefix="stedit-full-size-") as temporary_directory:
        directory = Path(temporary_directory)
        base = (base or directory / "base").absolute()
        resolved_recipe = load_recipe(recipe, [f"model.base={base}", *(overrides or ())])
        if not base.exists():
            spawn(_write_base, (base, resolved_recipe.train.device, blocks))
        jobs: dict[str, Callable[..., Any]] = {
            "encode": _measure_encoding,
            "train": _measure_training,
            "edit": _measure_editing,
        }
        for part in parts.split(","):
            process_count = resolved_recipe.train.workers if part == "train" else 1
            spawn(jobs[part], (resolved_recipe, directory), process_count)
        model_spec = get_model_spec(resolved_recipe.inputs, resolved_recipe.model)
        print(
            f"{model_spec.size.parameter_count:,} parameters, {model_spec.sequence_length:,} tokens"
        )
        rows = [["", "seconds", "peak GiB", "planned GiB"]]
        # A name that comes twice keeps its second, warm measurement.
        lines = map(json.loads, (directory / "rank-0.jsonl").read_text().splitlines())
        for name, (seconds, peak_bytes, planned) in {name: rest for name, *rest in lines}.items():
            estimate_text = f"{planned / GIB:.2f}" if planned else ""
            rows.append([name, f"{seconds:.2f}", f"{peak_bytes / GIB:.2f}", estimate_text])
        print("\n".join(align_columns(rows)))


if __name__ == "__main__":
    typer.run(main)
