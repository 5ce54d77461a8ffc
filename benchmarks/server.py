"""A `stedit serve` subprocess on loopback, for use in benchmarks."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import requests

from stedit.storage.path import StoragePath

_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    process: psutil.Popen
    url: str

    def post_edit(self, image: bytes, **fields: Any) -> requests.Response:
        files = {"image": image} | {k: x for k, x in fields.items() if isinstance(x, bytes)}
        data = {name: value for name, value in fields.items() if name not in files}
        return requests.post(f"{self.url}/v1/edit", data, files=files, timeout=_TIMEOUT_SECONDS)

    def get_route(self, route: str) -> requests.Response:
        return requests.get(self.url + route, timeout=_TIMEOUT_SECONDS)

    def read_metric(self, name: str) -> float:
        return float(re.findall(rf"^stedit_{name} (.*)", self.get_route("/metrics").text, re.M)[0])

    def list_replicas(self) -> list[psutil.Process]:
        processes = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if "ServeReplica:stedit:editor" in " ".join(child.cmdline()):
                    processes.append(child)
        return processes

    def measure_memory_mib(self) -> int:
        """Return the memory of all server processes in MiB, counting shared pages once."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total >> 20

    def wait_until(self, condition: Callable[[], bool]) -> float:
        """Poll until `condition()` is true, and return the elapsed seconds."""
        start_time = time.monotonic()
        while self.process.poll() is None and time.monotonic() < start_time + _TIMEOUT_SECONDS:
            with suppress(requests.ConnectionError):
                if condition():
                    return time.monotonic() - start_time
            time.sleep(0.25)
        raise RuntimeError("the server exited, or the wait timed out")


@contextmanager
def start_server(store: StoragePath, *options: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "stedit",
        "serve",
        f"--store={store}",
        f"--port={port}",
        *options,
    ]
    server = Server(psutil.Popen(command, stdout=subprocess.DEVNULL), f"http://127.0.0.1:{port}")
    try:
        server.wait_until(lambda: server.get_route("/healthz").ok)
        yield server
    finally:
        server.process.terminate()
        server.process.wait()
