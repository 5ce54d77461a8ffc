"""Shared test helpers: small real inputs, and training without Ray."""

import asyncio
import json
import os
import shutil
import struct
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw, ImageFont
from wandb.proto.wandb_internal_pb2 import Record

from stedit.cli import main
from stedit.config.loader import load_recipe
from stedit.data.sampler import GlobalBatchSampler, get_rank_batch_indices, split_into_rounds
from stedit.data.shards import Dataset, Manifest, deserialize_sample, serialize_sample
from stedit.data.synthetic.generation import generate_split_sample
from stedit.data.synthetic.scenes import generate_sample
from stedit.evaluation.aggregation import aggregate_outcomes
from stedit.evaluation.protocols import build_evaluation_sample
from stedit.evaluation.scoring import score_predictions
from stedit.models.factory import create_initial_weights, load_frozen_encoders, read_stored_weights
from stedit.models.registry import get_model_spec
from stedit.runs.registry import MODEL_CARD, Run, RunRecord, StudyMembership
from stedit.runs.results import Evaluation, EvaluationConfig, EvaluationResult
from stedit.serving.admission import AdmissionController
from stedit.serving.api import create_api
from stedit.serving.model_selection import ModelSelector
from stedit.serving.model_watcher import ModelWatcher
from stedit.serving.replica import ReplicaWorker, generate_batch
from stedit.training.batches import encode_examples, read_examples
from stedit.training.engine import start_engine
from stedit.training.loop import TrainingCallbacks, run_steps

BLUE, YELLOW = (25, 60, 150), (250, 215, 70)


def render_sign(text="Market", background=BLUE, foreground=YELLOW, height=44, pad=4):
    """Return an RGB array with `text` in a font that no model trains on, and the text's box."""
    image = Image.new("RGB", (8 * height, 3 * height), background)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(height)
    layout = {"xy": (4 * height, 1.5 * height), "font": font, "anchor": "mm", "stroke_width": 1}
    draw.text(text=text, fill=foreground, **layout)
    box = np.add(draw.textbbox(text=text or "Market", **layout), [-pad, -pad, pad, pad])
    return np.asarray(image), tuple(box.round().astype(int).tolist())


def generate_scenes(split, count, first=0, language="en"):
    """Return `count` synthetic samples of `split`, starting at index `first`."""
    return [generate_sample(split, first + n, 0, "DejaVuSans", language) for n in range(count)]


def write_dataset(store, recipe="nano", **rows):
    dataset = Dataset.from_name(store, "small")
    generate = partial(generate_split_sample, load_recipe(recipe))
    splits = {
        split: [
            dataset.write_shard(
                split, 0, (serialize_sample(generate(split, n)) for n in range(count))
            )
        ]
        for split, count in rows.items()
    }
    dataset.write_manifest(Manifest(origin={}, splits=splits))
    return dataset


def read_samples(dataset, split):
    return [
        deserialize_sample(row)
        for group in dataset.list_row_groups(split)
        for row in group.read_rows()
    ]


def evaluate_samples(answer, samples, **setup):
    """Return the scores of `answer`, which maps evaluation samples to edited images."""
    setup = EvaluationConfig(**setup)
    evaluation_samples = [build_evaluation_sample(sample, setup, sample.id) for sample in samples]
    return aggregate_outcomes(
        score_predictions(evaluation_samples, answer(evaluation_samples), setup).images,
        setup,
        "any",
        "any",
    )


def join_process_group(file, rank=0, worker_count=1):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(worker_count)}
    dist.init_process_group("gloo", file.as_uri(), rank=rank, world_size=worker_count)


def run_on_two_workers(function, *arguments):
    """Call `function(rank, *arguments)` in two processes, which fork from a preloaded server."""
    preloaded = ["tests.support", "stedit.models.flux.denoiser", "deepspeed", "peft"]
    os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed reads it at import.
    torch.multiprocessing.set_forkserver_preload(preloaded)
    # An import may initialize CUDA, which a forked process cannot use.
    start_method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.start_processes(function, arguments, 2, start_method=start_method)


def load_small_recipe(name, base, *overrides):
    """Load the FLUX-Fill recipe `name` with model `base`, small sizes and the CPU device."""
    sizes = ["inputs.width=96", "inputs.height=48", "inputs.margin=[8, 4]", "model.text_tokens=16"]
    sizes += ["train.workers=1", "train.batch_size=2", "train.steps=3", "train.log_every=1"]
    return load_recipe(name, [f"model.base={base}", "train.device=cpu", *sizes, *overrides])


def get_small_diffste_overrides(base):
    """Return overrides for the diffste recipe: model `base`, small sizes and the CPU device."""
    sizes = ["inputs.width=64", "inputs.height=64", "train.batch_size=4", "train.steps=3"]
    return [f"model.base={base}", "train.device=cpu", "train.workers=1", *sizes]


def create_engine(recipe, start=None):
    """Start an engine with the weights in directory `start`, or with initial weights."""
    architecture = get_model_spec(recipe.inputs, recipe.model)
    weights = (
        read_stored_weights(architecture, start)
        if start
        else create_initial_weights(architecture, 0)
    )
    return start_engine(architecture, weights, recipe.train)


def generate_training_batches(dataset, recipe, phase, first_step=0, rank=0):
    train_config = recipe.train
    sampler = GlobalBatchSampler(
        dataset.list_row_groups(recipe.get_phase_config(phase).split),
        train_config.batch_size,
        recipe.seed,
    )
    batch_indices = get_rank_batch_indices(rank, train_config.workers, train_config.batch_size)
    frozen_encoders = load_frozen_encoders(
        get_model_spec(recipe.inputs, recipe.model), "cpu", train_config.precision
    )
    for steps in split_into_rounds(first_step, recipe.get_step_count(phase)):
        for examples in read_examples(sampler, steps, batch_indices, recipe, phase):
            yield encode_examples(examples, frozen_encoders, recipe, phase)


def train_phase(engine, dataset, recipe, phase, save=lambda step, needed: None):
    """Train `phase` to its last step and return the logged losses."""
    batches = generate_training_batches(
        dataset, recipe, phase, engine.global_steps, engine.global_rank
    )
    logs = []
    run_steps(engine, batches, recipe, phase, TrainingCallbacks(logs.append, save))
    return [log.loss for log in logs]


def create_evaluation_result(
    accuracy=0.9, ink_error=20.0, split="validation", protocol="replace", fingerprint="a"
):
    """Return an `EvaluationResult` with the given metrics and placeholders for the rest."""
    return EvaluationResult(
        setup=EvaluationConfig(split=split, protocol=protocol),
        dataset="small",
        fingerprint=fingerprint,
        **dict.fromkeys(("samples", "images"), 10),
        **dict.fromkeys(("unmeasured", "missing", "copy_rate"), 0),
        **dict.fromkeys(("psnr", "ssim")),
        **{name: {} for name in ("intervals", "recognisers", "backbones", "not_comparable")},
        missing_images=[],
        by_language={},
        by_length={},
        accuracy=accuracy,
        ned=accuracy,
        ink_error=ink_error,
        ceiling=1,
    )


def record_run(store, name, *results, day=0, finished=True, validation_set="a", study=None):
    """Write a run's record and evaluation `results`, without weights, and return the run."""
    run, start_time = Run.from_name(store, name), datetime(2027, 1, 1, tzinfo=UTC) + timedelta(day)
    record = RunRecord(
        phase="pretrain",
        recipe=load_recipe(),
        dataset="small",
        data_digest="any",
        validation_set=validation_set,
        parent=None,
        parent_digest=None,
        member=study and StudyMembership(study=study, title="cell", labels={}),
        competes=study is None,
        started=start_time,
        finished=start_time if finished else None,
    )
    run.save_record(record)
    if finished and not run.has_model():
        (run.model_directory / MODEL_CARD).write_bytes(b'{"files": {}}')
    for result in results:
        run.save_evaluation(Evaluation(scores=result, examples=[]))
    return run


def run_command(capfd, *arguments):
    """Run a `stedit` command in this process and return its JSON result."""
    with pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments), "--json"])
    output, errors = capfd.readouterr()
    assert exit_info.value.code == 0, errors
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def read_wandb_records(file):
    """Yield the records of an offline W&B log. A record may span several 32 KiB blocks."""
    data, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (block_remainder := -position % 32768) and block_remainder < 7:
            position += block_remainder
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += 7 + length
        pending += data[position - length : position]
        if kind in (1, 4):  # A complete record, or the last fragment of one.
            yield Record.FromString(pending)
            pending = b""


def read_history_rows(records):
    rows = (
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for items in (record.history.item for record in records)
    )
    return [row for row in rows if row]


def get_curve(rows, key):
    return [(row["step"], row[key]) for row in rows if key in row]


def create_finished_run(store, name, model, accuracy, **record):
    """Record a run with a copy of `model` and the given validation `accuracy`."""
    shutil.copytree(model.path, Run.from_name(store, name).model_directory.path)
    return record_run(
        store,
        name,
        create_evaluation_result(accuracy, fingerprint=record.get("validation_set", "a")),
        **record,
    )


def create_test_api(store, token=None, queue=16):
    """Return the HTTP app, backed by one in-process worker, and its `ModelWatcher`."""

    async def generate_unbatched(request):
        return (await generate_batch([request]))[0]

    worker = ReplicaWorker(generate_unbatched, None)
    watcher = ModelWatcher(ModelSelector.from_model_name(store, "best", None), worker.load_model)
    asyncio.run(watcher.refresh_model())
    return create_api(watcher, worker, AdmissionController(token, queue)), watcher
