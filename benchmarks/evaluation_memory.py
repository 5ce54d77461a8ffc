"""The driver's peak memory in an evaluation of N images, and of ten times as many."""

import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import pyarrow.parquet as pq
import typer

from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.data.synthetic.scenes import generate_sample
from stedit.imaging.arrays import Pixels
from stedit.storage.path import StoragePath, open_store
from stedit.workflows.evaluate import evaluate_model

_SCENE_COUNT = 32
_SHARD_ROWS = 512
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def main(
    images: Annotated[int, typer.Option(min=1, help="Images in the smaller test set.")] = 2000,
) -> None:
    runs = {}
    for name, image_count in {"small": images, "large": 10 * images}.items():
        with TemporaryDirectory(prefix="stedit-benchmark-") as directory:
            store = open_store(Path(directory))
            _write_dataset(store, image_count)
            # Peak memory is per process, so each evaluation gets a new driver.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                runs[name] = pool.submit(measure_evaluation, store).result()
    ratio = runs["large"]["driver_mb"] / runs["small"]["driver_mb"]
    print(json.dumps(runs | {"large_over_small": round(ratio, 3)}))


def recognize_constant(crops: list[Pixels]) -> list[str]:
    """Return one word for every crop. OCR runs on the workers, so it only adds time."""
    return ["word"] * len(crops)


def measure_evaluation(store: StoragePath) -> dict[str, float]:
    """Evaluate the `copy` baseline with this process as the driver, and return its peak RSS."""
    start_time = time.monotonic()
    report = evaluate_model(
        "copy",
        dataset="scenes",
        recognizers={"all": "benchmarks.evaluation_memory:recognize_constant"},
        store=store,
    )
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES
    return {
        "images": report.scores.images,
        "prediction_rows": pq.read_metadata(report.predictions.path).num_rows,
        "seconds": round(time.monotonic() - start_time),
        "driver_mb": round(peak_bytes / 1e6, 1),
    }


def _write_dataset(store: StoragePath, image_count: int) -> None:
    """Write a test split that repeats a few synthetic scenes under `image_count` names."""
    scenes = [generate_sample("test", n, 0, "DejaVuSans", "en") for n in range(_SCENE_COUNT)]
    scene_rows = list(map(serialize_sample, scenes))
    dataset = Dataset.from_name(store, "scenes")
    shards = []
    for shard_index, start in enumerate(range(0, image_count, _SHARD_ROWS)):
        indices = range(start, min(start + _SHARD_ROWS, image_count))
        rows = (scene_rows[n % _SCENE_COUNT] | {"id": f"scene-{n}"} for n in indices)
        shards.append(dataset.write_shard("test", shard_index, rows))
    dataset.write_manifest(Manifest(origin={}, splits={"test": shards}))


if __name__ == "__main__":
    typer.run(main)
