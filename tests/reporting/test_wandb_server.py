"""Tests of the real W&B client against a loopback server that stalls.

Each case runs in a subprocess, because the time to exit must be bounded too.
"""

import gzip
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread

import pytest

from tests.support import record_run

ROOT = Path(__file__).parents[2]
API_KEY = "0" * 40
PROCESS_TIMEOUT_SECONDS = 60
PROGRAM = """
import sys
from pathlib import Path
import psutil
from stedit.config.schema import WandbConfig
from stedit.runs.history import StepLog
from stedit.runs.registry import Run
from stedit.storage.path import open_store
from stedit.reporting import wandb_logger

wandb_logger.TIMEOUT_SECONDS = float(sys.argv[3])
wandb_logger._GRACE_SECONDS = 3
store = open_store(sys.argv[1])
run = Run.from_name(store, "mine")
settings = WandbConfig(mode=sys.argv[2], project="tests")
with wandb_logger.track_run(store, run, "pretrain", settings) as tracker:
    if sys.argv[4] == "freeze":
        for child in psutil.Process().children():
            Path("frozen.pid").write_text(str(child.pid))
            child.suspend()
    for step in range(3):
        tracker.log_step(
            StepLog(step=step, loss=1, learning_rate=1, samples_per_second=9, data_wait=0)
        )
    tracker.log_model(run)
print("finished")
"""


class GraphqlHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append(body)
        if self.server.stall_on is not None and self.server.stall_on in body.lower():
            self.server.stopped.wait()
            return
        project = {"name": "tests", "entity": {"name": "team"}}
        data = {
            "viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"},
            "upsertBucket": {"bucket": {"id": "1", "name": "run", "project": project}},
        }
        response = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def do_GET(self):
        self.server.requests.append(self.path.encode())
        self.send_error(404)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), GraphqlHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.stall_on = None
        server.stopped = Event()
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()


@pytest.fixture
def run_program(store, tmp_path):
    """Yield a function that runs PROGRAM with a temporary HOME and returns its output."""
    record_run(store, "mine")

    def run_subprocess(mode="auto", timeout=2, fault="none", **environment):
        inherited = {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"}
        environment |= {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", PROGRAM, str(store), mode, str(timeout), fault]
        with (tmp_path / "output").open("w") as output:
            subprocess.run(
                command,
                env=inherited | environment,
                cwd=tmp_path,
                stdout=output,
                stderr=output,
                timeout=PROCESS_TIMEOUT_SECONDS,
                check=True,
            )
        return (tmp_path / "output").read_text()

    yield run_subprocess
    with suppress(FileNotFoundError, ProcessLookupError):
        os.kill(int((tmp_path / "frozen.pid").read_text()), signal.SIGKILL)


def save_login(home, url, api_key):
    """Write the two files that `wandb login --host URL` writes."""
    (home / ".config/wandb").mkdir(parents=True)
    (home / ".config/wandb/settings").write_text(f"[default]\nbase_url = {url}\n")
    if api_key:
        host = url.removeprefix("http://")
        (home / ".netrc").write_text(f"machine {host}\n  login user\n  password {api_key}\n")
        (home / ".netrc").chmod(0o600)


def count_offline_runs(store):
    return len(list(Path(store.path).glob("wandb/offline-run-*")))


def test_self_hosted_login_selects_online_mode(run_program, server, store, tmp_path):
    save_login(tmp_path, server.url, API_KEY)
    run_program(timeout=5)
    assert any(b"upsertBucket" in request for request in server.requests)
    assert count_offline_runs(store) == 0


def test_stalled_artifact_requests_block_neither_training_nor_exit(run_program, server, store):
    server.stall_on = b"artifact"
    output = run_program(WANDB_BASE_URL=server.url, WANDB_API_KEY=API_KEY)
    assert "finished" in output
    assert "sending dataset small did not return" in output
    assert count_offline_runs(store) == 0


def test_unresponsive_server_falls_back_to_offline_mode(run_program, server, store):
    server.stall_on = b""
    output = run_program(timeout=1, WANDB_BASE_URL=server.url, WANDB_API_KEY=API_KEY)
    assert "kept offline" in output
    assert count_offline_runs(store) == 1


@pytest.mark.slow
def test_frozen_service_process_does_not_block_exit(run_program):
    output = run_program(mode="offline", timeout=1, fault="freeze")
    assert "finished" in output
    assert "wandb.finish did not return" in output


@pytest.mark.parametrize("mode", ["online", "auto"])
def test_missing_credentials_are_reported(run_program, server, store, tmp_path, mode):
    save_login(tmp_path, server.url, api_key=None)
    assert f"no credentials for {server.url}" in run_program(mode)
    assert server.requests == []
    assert count_offline_runs(store) == 1
