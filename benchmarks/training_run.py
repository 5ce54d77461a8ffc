"""A `stedit pretrain` subprocess that a benchmark can monitor, interrupt and restart."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from stedit.models.model_card import read_card
from stedit.runs.registry import Run
from stedit.storage.path import StoragePath

_TIMEOUT_SECONDS = 900
SHUTDOWN_TIMEOUT_SECONDS = 90
"""Two idle agents of Ray spend a minute trying to report that their cluster was killed."""


class TrainingRun:
    def __init__(self, store: StoragePath, log: Path, overrides: Sequence[str]) -> None:
        self.store = store
        self.run = Run.from_name(store, "run")
        self.overrides = list(overrides)
        self.log = log
        self.start_count = 0
        self._children: set[psutil.Process] = set()
        self.start()

    @property
    def command(self) -> list[str]:
        command = [sys.executable, "-m", "stedit", "pretrain", "--name=run", "--json"]
        return [*command, f"--store={self.store}", *self.overrides]

    def start(self) -> None:
        endpoint = ["env", f"AWS_ENDPOINT_URL={self.store.endpoint}"] if self.store.endpoint else []
        with self.log.open("a") as log:
            self.driver = psutil.Popen(
                [*endpoint, *self.command], stdout=subprocess.PIPE, stderr=log
            )
        self.start_count += 1

    def wait_until(self, condition: Callable[[], object], interval: float = 0.1) -> None:
        """Poll every `interval` seconds until `condition()`. Raise on timeout or driver exit."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                log_tail = self.log.read_text()[-2000:]
                raise RuntimeError(f"the driver exited or the wait timed out:\n{log_tail}")
            time.sleep(interval)

    def wait_for_checkpoint(self, step: int) -> None:
        self.wait_until(lambda: self.run.get_checkpoint_step() >= step)

    def list_processes(self, title: str = "") -> list[psutil.Process]:
        """Return the live descendants whose command line contains `title`."""
        matching = []
        with suppress(psutil.Error):
            self._children |= set(self.driver.children(recursive=True))
        for child in self._children:
            with suppress(psutil.Error):
                alive = child.is_running() and child.status() != psutil.STATUS_ZOMBIE
                if alive and title in " ".join(child.cmdline()):
                    matching.append(child)
        return matching

    def signal_driver(self, signal_number: int) -> int:
        self.list_processes()
        self.driver.send_signal(signal_number)
        return self.wait_for_exit()

    def wait_for_exit(self) -> int:
        """Wait for the driver to exit, killing it on timeout, and return its status."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.driver.poll() is None:
            self.list_processes()
            if time.monotonic() > deadline:
                self.driver.kill()
            time.sleep(0.5)
        return int(self.driver.returncode)

    def list_leftover_processes(self, seconds: float = 15, title: str = "") -> list[str]:
        """Return the names of observed descendants that are still alive after `seconds`."""
        deadline = time.monotonic() + seconds
        while (remaining := self.list_processes(title)) and time.monotonic() < deadline:
            time.sleep(0.5)
        return [process.name() for process in remaining]

    def wait_for_success(self) -> int:
        """Wait for the run to succeed, and return the step from which it last resumed."""
        if self.wait_for_exit():
            raise RuntimeError(f"the run failed:\n{self.log.read_text()[-2000:]}")
        return int(json.load(self.driver.stdout)["resumed_from"])

    def get_weight_checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each model file."""
        return read_card(self.run.model_directory).files

    def get_losses(self) -> dict[int, float]:
        return {log.step: log.loss for log in self.run.read_step_logs()}
