"""The same requests to `stedit serve` from many clients, and one at a time.

The server never waits to fill a batch, so for a lone client batching is off.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.server import Server, start_server
from benchmarks.serving import CLIENT_COUNT, build_request_fields
from benchmarks.speed.timing import Row, measure_interleaved
from stedit.config.loader import load_recipe
from stedit.models.factory import create_initial_weights, load_denoiser
from stedit.models.model_card import ModelCard, publish_model
from stedit.storage.path import StoragePath

_REQUEST_COUNT = 400


def measure_row(directory: Path, repetition_count: int) -> Row:
    """Measure with an untrained `nano`, which has the same latency as a trained one."""
    card = ModelCard.from_recipe(load_recipe("nano"), "cooldown")
    store = StoragePath.parse(directory)
    weights = dict(create_initial_weights(card.model_spec, 0))
    network = load_denoiser(card.model_spec, iter(weights.items()), "cpu", card.precision)
    publish_model(network.serialize_files(iter(weights.items())), card, store / "model")
    requests = [build_request_fields(index) for index in range(_REQUEST_COUNT)]
    with start_server(store, f"--model={store / 'model'}") as server:
        client_counts = {"baseline": 1, "ours": CLIENT_COUNT}
        jobs = {
            name: partial(_send_requests, server, requests, client_count)
            for name, client_count in client_counts.items()
        }
        seconds = measure_interleaved(jobs, repetition_count)
    return Row(seconds["baseline"], seconds["ours"])


def _send_requests(server: Server, requests: list[dict[str, Any]], client_count: int) -> None:
    with ThreadPoolExecutor(client_count) as pool:
        for response in pool.map(lambda fields: server.post_edit(**fields), requests):
            response.raise_for_status()
