"""The main job on real photos, as the docs describe it, with an S3 server on loopback.

Runs the quickstart, `prepare`, a cooldown and `evaluate` through `ray job submit`, and then checks
that `serve` answers with `best`, before and after a restart. DATASET_DIRECTORY holds PaddleOCR's
train.txt and test.txt.

python -m benchmarks.main_job DATASET_DIRECTORY OUTPUT_DIRECTORY [train.device=cuda ...]
"""

import json
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import requests
import typer
from moto.server import ThreadedMotoServer

from benchmarks.server import start_server
from stedit.cli import options
from stedit.storage.path import open_store

_CHECKOUT = Path(__file__).parents[1]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_s3_server() -> Iterator[None]:
    """Start moto, and point the AWS variables and STEDIT_STORE at an empty bucket."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    requests.put(f"{endpoint}/bucket", timeout=60).raise_for_status()
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "STEDIT_STORE": "s3://bucket/stedit",
    }
    try:
        yield
    finally:
        server.stop()


@contextmanager
def start_ray_head(home_directory: Path) -> Iterator[str]:
    """Start a head node on loopback, and yield the address of its job server."""
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {
        "HOME": str(home_directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    dashboard_port = find_free_port()
    command = ["ray", "start", "--head", "--block", f"--temp-dir={home_directory}/ray"]
    command += [f"--port={find_free_port()}", f"--dashboard-port={dashboard_port}"]
    head = psutil.Popen(command, stdout=subprocess.DEVNULL)
    address = f"http://127.0.0.1:{dashboard_port}"
    try:
        list_jobs = ["ray", "job", "list", f"--address={address}"]
        while subprocess.run(list_jobs, capture_output=True).returncode:
            if head.poll() is not None:
                raise RuntimeError(f"`ray start` exited with status {head.returncode}")
        yield address
    finally:
        head.terminate()
        head.wait()


def submit_job(address: str, command: str, *arguments: str) -> dict[str, Any]:
    """Run `jobs/COMMAND.py` through `ray job submit`, and return its JSON result."""
    start_time = time.monotonic()
    submit = ["ray", "job", "submit", f"--address={address}", "--working-dir=.", "--"]
    job = [f"jobs/{command}.py", "--json", *arguments]
    process = subprocess.run([*submit, *job], cwd=_CHECKOUT, capture_output=True, text=True)
    result = re.search(r"(?m)^\{.*", process.stdout)
    if process.returncode or result is None:
        raise RuntimeError(f"{command} failed:\n{process.stdout}{process.stderr}")
    print(f"{command}: {time.monotonic() - start_time:.0f} s", flush=True)
    return json.loads(result[0])


def run_stedit(*arguments: str) -> str:
    command = [sys.executable, "-m", "stedit", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def request_edit(dataset_directory: Path, output_file: Path) -> str:
    """Start a server, edit the first test region through it, and return the model's name."""
    first_line = (dataset_directory / "test.txt").read_text().splitlines()[0]
    image_name, _, labels = first_line.partition("\t")
    polygon = ",".join(str(value) for point in json.loads(labels)[0]["points"] for value in point)
    image = (dataset_directory / image_name).read_bytes()
    with start_server(open_store(), "--replicas=1") as server:
        response = server.post_edit(image, polygon=polygon, text="PORT")
    response.raise_for_status()
    output_file.write_bytes(response.content)
    return response.headers["X-Stedit-Model"]


def main(
    dataset_directory: Path,
    output_directory: Path,
    overrides: options.Overrides = None,
    cooldown_steps: Annotated[int, typer.Option(help="Steps on the real photos.")] = 500,
    make_pairs: Annotated[int, typer.Option(help="Pairs to make from the photos.")] = 1000,
) -> None:
    dataset_directory = dataset_directory.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    with start_s3_server(), TemporaryDirectory() as home_directory:
        with start_ray_head(Path(home_directory)) as address:
            parent = submit_job(address, "quickstart", *(overrides or ()))
            sources = [f"paddle:{dataset_directory}/train.txt"]
            sources += [f"--test=paddle:{dataset_directory}/test.txt"]
            dataset = submit_job(
                address, "prepare", *sources, "--name=photos", f"--make-pairs={make_pairs}"
            )
            print(f"Splits: {dataset['splits']}")
            cooldown = [f"--model={parent['run']}", "--dataset=photos", "--name=tuned"]
            submit_job(address, "cooldown", *cooldown, f"train.steps={cooldown_steps}")
            for run_name in (parent["run"], "tuned"):
                scores = submit_job(address, "evaluate", f"--model={run_name}", "--dataset=photos")
                rows = {run_name: scores} | scores["references"]
                for name, row in rows.items():
                    metrics = ", ".join(
                        f"{key} {row[key]:.3f}" for key in ("accuracy", "ink_error", "score")
                    )
                    print(f"  {name}: {metrics}, on {row['samples']} test regions")
        print(run_stedit("runs"), flush=True)
        best = json.loads(run_stedit("runs", "--json"))["best"]
        for label in ("first-start", "restart"):
            served = request_edit(dataset_directory, output_directory / f"{label}.png")
            print(f"Served after the {label}: {served}", flush=True)
            if served != best:
                raise RuntimeError(f"the server answered with {served}, but best is {best}")


if __name__ == "__main__":
    typer.run(main)
