"""Optimizer steps on the recipes' global batch, with the encoders counted.

Both sides start from pixels in memory: each would load and render them in other processes.
"""

import os
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import torch.distributed as dist

from benchmarks.speed import baseline
from benchmarks.speed.bench import Bench, create_job
from benchmarks.speed.timing import Row, Rows, measure_interleaved
from stedit.config.loader import load_recipe
from stedit.config.schema import Recipe
from stedit.data.sampler import GlobalBatchSampler
from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.data.synthetic.scenes import generate_sample
from stedit.estimation.cost import estimate_training_flops
from stedit.models.factory import load_frozen_encoders
from stedit.models.flux.component_configs import FILL_DEV, FILL_DEV_CONFIG
from stedit.models.registry import get_model_spec
from stedit.storage.path import StoragePath
from stedit.training.batches import TrainingExample, encode_examples, read_examples
from stedit.training.engine import start_engine
from stedit.training.loop import TrainingCallbacks, run_steps

_SIDE = 512


def _init_single_process_group(bench: Bench) -> None:
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    backend = "nccl" if bench.device == "cuda" else "gloo"
    dist.init_process_group(backend, (bench.directory / "group").as_uri(), rank=0, world_size=1)


def measure_rows(bench: Bench, names: list[str]) -> Rows:
    """Yield a row per recipe in `names`.

    One worker runs all workers' micro-batches, which preserves the optimizer's fraction of time.
    """
    _init_single_process_group(bench)
    for name in names:
        micro_batch_size = bench.load_recipe(name).train.effective_micro_batch_size
        overrides = [
            "train.workers=1",
            f"train.micro_batch_size={micro_batch_size}",
            "train.steps=1000",
        ]
        recipe = bench.load_recipe(name, *overrides)
        paper_strip_height = recipe.inputs.image_size[1] - _SIDE
        strip = paper_strip_height if name == "paper" else baseline.get_strip_height(_SIDE)
        yield name, _compare_with_baseline(bench, recipe, strip)
        bench.release_memory()
    dist.destroy_process_group()


def _compare_with_baseline(bench: Bench, recipe: Recipe, strip: int) -> Row:
    train = recipe.train
    architecture = get_model_spec(recipe.inputs, recipe.model)
    engine = start_engine(architecture, bench.get_weights(recipe), train)
    frozen_encoders = load_frozen_encoders(architecture, train.device, train.precision)
    examples = create_examples(recipe, bench.directory)

    def run_step() -> None:
        batch = encode_examples(examples, frozen_encoders, recipe, "pretrain")
        run_steps(engine, [batch], recipe, "pretrain", TrainingCallbacks(), engine.global_steps + 1)

    baseline_trainer = baseline.Trainer(bench.create_pipeline(), train)
    baseline_batch = [baseline_trainer.preprocess_job(create_job(_SIDE), strip)] * train.batch_size
    seconds = measure_interleaved(
        {"baseline": partial(baseline_trainer.run_step, baseline_batch), "ours": run_step},
        bench.repetition_count,
    )
    engine.destroy()
    baseline_trainer.engine.destroy()
    full_size_flops = _estimate_flops(load_recipe(recipe, [f"model.base={FILL_DEV}"]))
    ratio = baseline.estimate_flops(FILL_DEV_CONFIG, _SIDE, strip, pass_count=3) / full_size_flops
    return Row(
        seconds["baseline"], seconds["ours"], ratio, train.batch_size * _estimate_flops(recipe)
    )


def create_examples(recipe: Recipe, directory: Path) -> list[TrainingExample]:
    """Return one global batch of synthetic examples."""
    count = recipe.train.batch_size
    dataset = Dataset(StoragePath.parse(mkdtemp(dir=directory)))
    scenes = (generate_sample("singles", n, 0, "DejaVuSans", "en") for n in range(count))
    shard = dataset.write_shard("singles", 0, map(serialize_sample, scenes))
    dataset.write_manifest(Manifest(origin={}, splits={"singles": [shard]}))
    sampler = GlobalBatchSampler(dataset.list_row_groups("singles"), count, 0)
    return next(read_examples(sampler, range(1), range(count), recipe, "pretrain"))


def _estimate_flops(recipe: Recipe) -> float:
    architecture = get_model_spec(recipe.inputs, recipe.model)
    return estimate_training_flops(architecture) + architecture.estimate_encoder_flops(
        recipe.pretrain
    )
