"""Stops a two-node job, resubmits it and kills a node, then compares with a fault-free run."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Annotated

import psutil
import typer

from benchmarks.faults import SMALL_OVERRIDES, WORKER_TITLE
from benchmarks.two_nodes import UNSHARE_COMMAND, start_nodes
from stedit.models.model_card import read_card
from stedit.runs.registry import Run
from stedit.storage.path import open_store


def run_ray_job(*arguments: str) -> str:
    return subprocess.run(["ray", "job", *arguments], capture_output=True, text=True).stdout


def submit_job(job: str, run: Run) -> None:
    command = [
        "jobs/pretrain.py",
        f"--name={run.name}",
        *SMALL_OVERRIDES,
        "train.steps=225",
        "train.workers=2",
    ]
    run_ray_job("submit", "--no-wait", f"--submission-id={job}", "--working-dir=.", "--", *command)


def wait_until(job: str, condition: Callable[[], bool]) -> int:
    """Poll until `condition()` is true, and return the elapsed seconds."""
    start_time = time.monotonic()
    while not condition():
        if time.monotonic() > start_time + 400:
            raise RuntimeError(f"job {job} timed out:\n{run_ray_job('logs', job)[-4000:]}")
        time.sleep(2)
    print(f"Job {job}: condition met.", file=sys.stderr)
    return round(time.monotonic() - start_time)


def count_workers() -> int:
    titles = (" ".join(x.info["cmdline"] or ()) for x in psutil.process_iter(["cmdline"]))
    return sum(WORKER_TITLE in title or "TrainController" in title for title in titles)


def measure_recovery(node_directory: str) -> None:
    second_node = start_nodes(node_directory)
    reference, run = (Run.from_name(open_store(), name) for name in ("reference", "interrupted"))
    submit_job("reference", reference)
    wait_until("reference", reference.is_finished)

    submit_job("stopped", run)
    wait_until("stopped", lambda: run.get_checkpoint_step() >= 50)
    run_ray_job("stop", "stopped")
    report = {"seconds_until_no_worker": wait_until("stopped", lambda: not count_workers())}
    stopped_step = run.get_checkpoint_step()
    report["stopped_at"] = stopped_step

    submit_job("repeated", run)
    wait_until("repeated", lambda: run.get_checkpoint_step() >= stopped_step + 50)
    second_node.kill()
    lost_step = run.get_checkpoint_step()
    report["node_lost_at"] = lost_step
    report["seconds_to_recover"] = wait_until(
        "repeated", lambda: run.get_checkpoint_step() > lost_step + 25
    )
    wait_until("repeated", run.is_finished)
    same_weights = (
        read_card(run.model_directory).files == read_card(reference.model_directory).files
    )
    print(run_ray_job("logs", "repeated"), file=sys.stderr)
    print(json.dumps(report | {"same_weights": same_weights}))


def main(node_directory: Annotated[str | None, typer.Option(hidden=True)] = None) -> None:
    if node_directory and os.getpid() == 1:
        return measure_recovery(node_directory)
    with TemporaryDirectory() as directory:
        command = [
            *UNSHARE_COMMAND,
            sys.executable,
            "-m",
            "benchmarks.lost_node",
            f"--node-directory={directory}",
        ]
        raise typer.Exit(subprocess.call(command))


if __name__ == "__main__":
    typer.run(main)
