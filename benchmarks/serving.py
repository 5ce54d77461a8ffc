"""A server under load while its model is swapped, rolled back and broken, and a replica killed.

It needs a store with the quickstart's two runs, and works on copies of them.
"""

import json
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import count, groupby
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import typer
from PIL import Image

from benchmarks.hard_edits import CASES, Sign
from benchmarks.server import Server, start_server
from stedit import Editor
from stedit.imaging.loading import encode_png
from stedit.models.model_card import read_card
from stedit.runs.best import rank_runs
from stedit.runs.registry import Run, list_runs
from stedit.serving.model_selection import pin_model
from stedit.storage.path import open_store

CLIENT_COUNT = 16
_INVALID_FIELDS: list[dict[str, Any]] = [
    {"image": b"not an image"},
    {"image": b"P6 20000 20000 255 "},
    {"polygon": None, "box": "9000,9000,9100,9040"},
    {"text": "long " * 300},
    {"seed": "-1"},
    {"colour": "red"},
]


class EditResponse(NamedTuple):
    number: int
    status: int
    model: str | None
    image: bytes
    seconds: float


def create_sign(number: int) -> Sign:
    """Return a unique scene for request `number`, so that a misrouted response is detected."""
    rng = Random(f"serving/{number}")
    return CASES[rng.choice(["12 to 3", "rotated", "two lines", "at the edge"])](rng)


def build_request_fields(number: int) -> dict[str, Any]:
    sign = create_sign(number)
    fields = {"image": encode_png(sign.image), "text": sign.target_text, "seed": number}
    return fields | {"polygon": str(sign.polygon.tolist())}


def send_request(server: Server, number: int, allow_invalid: bool = True) -> EditResponse:
    fields = build_request_fields(number)
    if allow_invalid and number % 10 == 9:
        fields |= _INVALID_FIELDS[number // 10 % len(_INVALID_FIELDS)]
    start_time = time.monotonic()
    response = server.post_edit(**fields)
    seconds = time.monotonic() - start_time
    model = response.headers.get("X-Stedit-Model")
    return EditResponse(number, response.status_code, model, response.content, seconds)


def run_load_test(
    first: Run, better: Run, request_count: int, replica_count: int
) -> dict[str, Any]:
    """Send at least `request_count` requests, continuing until all model changes have completed."""
    responses: list[EditResponse] = []
    request_counter = count()
    changes_done = Event()
    memory: list[list[int]] = []
    with TemporaryDirectory() as directory:
        store = open_store(directory)

        def publish_run(run: Run, name: str, corrupt: bool = False) -> None:
            staged = Path(directory, "staged")
            shutil.copytree(run.directory.path, staged)
            if corrupt:
                (staged / "model" / max(read_card(run.model_directory).files, key=len)).write_bytes(
                    b""
                )
            Path(directory, "runs").mkdir(exist_ok=True)
            staged.rename(Path(directory, "runs", name))

        def run_client() -> None:
            while (index := next(request_counter)) < request_count or not changes_done.is_set():
                responses.append(send_request(server, index))

        def record_memory_at(fraction: float) -> None:
            server.wait_until(lambda: len(responses) >= fraction * request_count)
            memory.append(
                [len(responses), len(server.list_replicas()), server.measure_memory_mib()]
            )

        def wait_for_model(name: str) -> float:
            seconds = server.wait_until(lambda: responses[-1].model == name)
            target_count = len(responses) + 4 * CLIENT_COUNT
            server.wait_until(lambda: len(responses) >= target_count)
            return round(seconds, 1)

        publish_run(first, first.name)
        with (
            start_server(store, f"--replicas={replica_count}") as server,
            ThreadPoolExecutor(CLIENT_COUNT) as pool,
        ):
            start_time = time.monotonic()
            clients = [pool.submit(run_client) for _ in range(CLIENT_COUNT)]
            try:
                record_memory_at(0.2)
                record_memory_at(0.4)
                publish_run(better, better.name)
                swaps = {"better": wait_for_model(better.name)}
                record_memory_at(0.6)
                pin_model(store, first.name)
                swaps["rollback"] = wait_for_model(first.name)
                publish_run(better, "broken", corrupt=True)
                pin_model(store, "broken")
                server.wait_until(lambda: bool(server.get_route("/v1/model").json()["problems"]))
                record_memory_at(0.8)
                pin_model(store, better.name)
                wait_for_model(better.name)
            finally:
                changes_done.set()
            for future in clients:
                future.result()
            seconds = time.monotonic() - start_time
            record_memory_at(1)
            batch = server.read_metric("batch_requests_sum") / server.read_metric(
                "batch_requests_count"
            )

            pending = [
                pool.submit(send_request, server, index, False) for index in range(CLIENT_COUNT)
            ]
            for replica in server.list_replicas():
                replica.kill()
            kill_time = time.monotonic()
            statuses = Counter(future.result().status for future in pending)
            server.wait_until(
                lambda: send_request(server, 0).status == 200 and server.get_route("/healthz").ok
            )
            recovery_seconds = round(time.monotonic() - kill_time, 1)

    successful = [response for response in responses if response.status == 200]
    editors = {run.name: Editor.load(run.model_directory) for run in (first, better)}
    differences = [
        _compute_max_difference(editors[str(response.model)], response) for response in successful
    ]
    # Around a swap, requests to both models are in flight at once.
    model_sequence = [
        name for name, run in groupby(x.model for x in successful) if len(list(run)) > CLIENT_COUNT
    ]
    return {
        "statuses": dict(Counter(response.status for response in responses)),
        "unexpected": sum((x.status == 400) != (x.number % 10 == 9) for x in responses),
        "models": [name for name, _ in groupby(model_sequence)],
        "seconds_to_swap": swaps,
        "identical": differences.count(0),
        "largest_difference": max(differences),
        "requests_replicas_megabytes": memory,
        "requests_per_second": round(len(responses) / seconds, 1),
        "median_seconds": round(median(response.seconds for response in successful), 2),
        "mean_batch": round(batch, 1),
        "after_kill": {"statuses": dict(statuses), "seconds": recovery_seconds},
    }


def _compute_max_difference(editor: Editor, response: EditResponse) -> int:
    sign = create_sign(response.number)
    expected = editor.edit(sign.image, sign.target_text, polygon=sign.polygon, seed=response.number)
    return int(np.abs(np.asarray(Image.open(BytesIO(response.image)), int) - expected).max())


def main(store: str | None = None, requests: int = 1000, replicas: int = 2) -> None:
    better, first, *_ = rank_runs(list_runs(open_store(store)))
    print(json.dumps(run_load_test(first, better, requests, replicas)))


if __name__ == "__main__":
    typer.run(main)
