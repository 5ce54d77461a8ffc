"""Injects faults into small runs at seeded random times, and compares with a fault-free run.

Run it under `unshare --map-root-user --mount`: the full-disk fault mounts a private tmpfs.
"""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from benchmarks.flaky_s3 import FlakyS3
from benchmarks.training_run import SHUTDOWN_TIMEOUT_SECONDS, TrainingRun
from stedit.runs.checkpoints import list_complete_checkpoints
from stedit.storage.path import StoragePath

CHECKPOINT_INTERVAL = 25
SMALL_OVERRIDES = [
    "train.steps=160",
    f"train.checkpoint_every={CHECKPOINT_INTERVAL}",
    "train.log_every=1",
]
SMALL_OVERRIDES += ["data.singles=3072", "data.pairs=1", "data.validation=8", "data.test=1"]
WORKER_TITLE = "RayTrainWorker"
_DISK_MEGABYTES = 400


@dataclass
class Trial:
    """A training run, with methods that wait for a point in it or inject a fault."""

    training_run: TrainingRun
    rng: Random
    s3: FlakyS3 | None

    def wait_for_step(self) -> None:
        self.training_run.wait_for_checkpoint(CHECKPOINT_INTERVAL * self.rng.randint(2, 4))
        time.sleep(self.rng.random())

    def wait_for_save(self) -> None:
        self.training_run.wait_for_checkpoint(CHECKPOINT_INTERVAL * self.rng.randint(1, 4))
        self.training_run.list_processes()
        directory = Path(self.training_run.run.checkpoint_directory.path)

        def is_saving() -> bool:
            with suppress(FileNotFoundError):
                return any(directory.glob("*/staged-*"))
            return False

        self.training_run.wait_until(is_saving, 0.001)

    def wait_for_upload(self) -> None:
        assert self.s3
        self.training_run.wait_for_checkpoint(CHECKPOINT_INTERVAL * self.rng.randint(1, 3))
        self.s3.uploading.clear()
        self.training_run.wait_until(self.s3.uploading.is_set, 0.001)

    def wait_for_prepare(self) -> None:
        count = self.rng.randint(1, 3)
        self.training_run.wait_until(lambda: len(self.get_shard_mtimes()) >= count, 0.01)

    def get_shard_mtimes(self) -> dict[Path, int]:
        """Return the modification time of each shard file, in nanoseconds."""
        files = Path(self.training_run.store.path).glob("datasets/*/*/*.parquet")
        return {file: file.stat().st_mtime_ns for file in files}

    def kill_process(self, title: str = WORKER_TITLE) -> None:
        """Kill a random process of the run whose command line contains `title`."""
        while not (processes := self.training_run.list_processes(title)):
            self.training_run.wait_until(lambda: self.training_run.list_processes(title), 0.01)
        self.rng.choice(processes).kill()

    def stop_driver(self, signal_number: int = signal.SIGKILL) -> None:
        """Send `signal_number` to the driver. Except for SIGKILL, require a clean exit."""
        status = self.training_run.signal_driver(signal_number)
        if signal_number != signal.SIGKILL and (
            status != 130 or self.training_run.list_leftover_processes()
        ):
            leftovers = self.training_run.list_leftover_processes(0)
            raise RuntimeError(f"driver exit status {status}; leftover processes: {leftovers}")

    def restart_driver(self, signal_number: int = signal.SIGKILL) -> None:
        self.stop_driver(signal_number)
        self.training_run.start()

    def restart_prepare(self) -> None:
        self.stop_driver()
        before = self.get_shard_mtimes()
        self.training_run.start()
        self.training_run.wait_for_checkpoint(CHECKPOINT_INTERVAL)
        if not before.items() <= self.get_shard_mtimes().items():
            raise RuntimeError("a shard was written again")

    def truncate_checkpoint(self) -> None:
        self.stop_driver()
        self.training_run.list_leftover_processes(title=WORKER_TITLE)
        files = list_complete_checkpoints(self.training_run.run.checkpoint_directory)[
            0
        ].directory.list_files()
        file = self.rng.choice(files)
        data = file.read_bytes()
        file.write_bytes(data[: self.rng.randrange(len(data))])
        self.training_run.start()

    def simulate_s3_outage(self) -> None:
        assert self.s3
        self.s3.simulate_outage(30)

    def fill_disk(self) -> None:
        filler_file = Path(self.training_run.store.path, "filler")
        with suppress(OSError), filler_file.open("wb", buffering=0) as file:
            for _ in range(_DISK_MEGABYTES):
                file.write(bytes(1 << 20))
        if (
            not self.training_run.wait_for_exit()
            or "disk is full" not in self.training_run.log.read_text()
        ):
            raise RuntimeError(
                f"the run did not fail with 'disk is full':\n"
                f"{self.training_run.log.read_text()[-2000:]}"
            )
        filler_file.unlink()
        self.training_run.start()


FAULTS: dict[str, tuple[str, Callable[[Trial], None], Callable[[Trial], None]]] = {
    "worker killed in a step": ("local", Trial.wait_for_step, Trial.kill_process),
    "driver killed in a step": ("local", Trial.wait_for_step, Trial.restart_driver),
    "worker killed in a save": ("local", Trial.wait_for_save, Trial.kill_process),
    "worker killed in an upload": ("s3", Trial.wait_for_upload, Trial.kill_process),
    "driver killed in an upload": ("s3", Trial.wait_for_upload, Trial.restart_driver),
    "driver killed in prepare": ("local", Trial.wait_for_prepare, Trial.restart_prepare),
    "task killed in prepare": (
        "local",
        Trial.wait_for_prepare,
        lambda trial: trial.kill_process("Map(call)"),
    ),
    "S3 away for 30 s": ("s3", Trial.wait_for_step, Trial.simulate_s3_outage),
    "truncated checkpoint": ("local", Trial.wait_for_step, Trial.truncate_checkpoint),
    "full disk": ("tmpfs", Trial.wait_for_step, Trial.fill_disk),
    "Ctrl-C": ("local", Trial.wait_for_step, lambda trial: trial.restart_driver(signal.SIGINT)),
    "SIGTERM": ("local", Trial.wait_for_step, lambda trial: trial.restart_driver(signal.SIGTERM)),
}


@contextmanager
def start_trial(store_type: str, worker_count: int, rng: Random) -> Iterator[Trial]:
    """Start a run and yield its trial. `store_type` is the store type: local, s3 or tmpfs."""
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(TemporaryDirectory()))
        s3 = None
        store = StoragePath.parse(directory / "store")
        if store_type == "s3":
            s3 = FlakyS3("bucket")
            cleanup.callback(s3.stop)
            store = StoragePath(f"s3://bucket/{directory.name}", s3.endpoint)
        elif store_type == "tmpfs":
            (directory / "store").mkdir()
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", f"size={_DISK_MEGABYTES}m", "none", store.path],
                check=True,
            )
            cleanup.callback(subprocess.run, ["umount", "--lazy", store.path])
        training_run = TrainingRun(
            store, directory / "log", [*SMALL_OVERRIDES, f"train.workers={worker_count}"]
        )

        def terminate_driver() -> None:
            if training_run.driver.poll() is None:
                training_run.signal_driver(signal.SIGTERM)

        cleanup.callback(terminate_driver)
        yield Trial(training_run, rng, s3)


def main(
    faults: int = 20,
    first: Annotated[int, typer.Option(help="The number of the first fault to run.")] = 0,
    seed: int = 0,
    parallel: int = 2,
    only: Annotated[str, typer.Option(help="Only faults whose name contains this text.")] = "",
) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Children inherit SIG_IGN.
    os.environ |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    names = [name for name in FAULTS if only in name]

    def run_reference(worker_count: int) -> tuple[dict[str, str], dict[int, float]]:
        with start_trial("local", worker_count, Random()) as trial:
            trial.training_run.wait_for_success()
            return trial.training_run.get_weight_checksums(), trial.training_run.get_losses()

    def run_with_fault(number: int) -> dict[str, Any]:
        round_index, fault_index = divmod(number, len(names))
        name = names[fault_index]
        store_type, wait, inject_fault = FAULTS[name]
        workers = 1 + (fault_index + round_index) % 2
        with start_trial(store_type, workers, Random(f"{seed}/{number}")) as trial:
            try:
                wait(trial)
                inject_fault(trial)
                trial.training_run.wait_for_success()
            except Exception as error:  # Keep the results of the other trials.
                return {"fault": name, "workers": workers, "error": repr(error)}
            training_run = trial.training_run
            weights, losses = references[workers - 1]
            log_lines = training_run.log.read_text().splitlines()
            notices = ("Skipping", "Resuming", "Run run was", "stedit:")
            return {
                "fault": name,
                "workers": workers,
                "commands": training_run.start_count,
                "same_weights": training_run.get_weight_checksums() == weights,
                "same_losses": training_run.get_losses() == losses,
                "strays": training_run.list_leftover_processes(SHUTDOWN_TIMEOUT_SECONDS),
                "said": [line[:99] for line in log_lines if line.startswith(notices)],
            }

    def run_with_worker_change(start: int) -> dict[str, Any]:
        with start_trial("local", start, Random(f"{seed}/{start}")) as trial:
            trial.wait_for_step()
            trial.training_run.overrides[-1] = f"train.workers={3 - start}"
            trial.restart_driver(signal.SIGINT)
            step = trial.training_run.wait_for_success()
            losses = trial.training_run.get_losses()
        errors = [abs(losses[n] - x) for n, x in references[start - 1][1].items() if n > step]
        return {"workers": [start, 3 - start], "steps": len(errors), "loss_error": max(errors)}

    with ThreadPoolExecutor(parallel) as pool:
        references = list(pool.map(run_reference, (1, 2)))
        for results in (
            pool.map(run_with_fault, range(first, faults)),
            pool.map(run_with_worker_change, () if only else (1, 2)),
        ):
            for result in results:
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
