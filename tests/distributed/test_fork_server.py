"""Tests of the fork server and its client, with a script in place of Ray's worker."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stedit.distributed import fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server needs Linux")
WORKER_SCRIPT = """
import json, os, sys
is_preloaded = "numpy.random" in sys.modules
import numpy.random
state = {"pid": os.getpid(), "group": os.getpgid(0), "is_preloaded": is_preloaded}
state |= {"arguments": sys.argv[1:], "directory": os.getcwd(), "random": numpy.random.rand()}
print(json.dumps(state | {"environment": dict(os.environ)}), flush=True)
sys.stdin.read()
"""
TIMEOUT_SECONDS = 60


@pytest.fixture
def socket_path():
    with fork_server.start_fork_server(["numpy.random", "missing_module"]) as path:
        yield path


@pytest.fixture
def start_worker(tmp_path):
    """Yield a function that starts a client, and returns it with its worker's state."""
    (script := tmp_path / "worker.py").write_text(WORKER_SCRIPT)
    clients = []

    def start_process(socket_path, **context):
        command = [sys.executable, fork_server.__file__, script, "--language=PYTHON", "--id=7"]
        client = psutil.Popen(
            [*command, f"--serialized-runtime-env-context={json.dumps(context)}"],
            env=os.environ | {fork_server.SOCKET_ENV_VAR: socket_path, "FROM_CLIENT": "a"},
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        clients.append(client)
        return client, json.loads(client.stdout.readline())

    yield start_process
    for client in clients:
        client.stdin.close()
        client.stdout.close()
        client.wait(TIMEOUT_SECONDS)


def test_worker_is_preloaded_and_inherits_client_state(socket_path, start_worker, tmp_path):
    client, state = start_worker(socket_path, env_vars={"FROM_CONTEXT": "b"})
    assert state["is_preloaded"] and state["group"] == state["pid"] != client.pid
    assert (state["arguments"], state["directory"]) == (["--id=7"], str(tmp_path))
    assert {"FROM_CLIENT": "a", "FROM_CONTEXT": "b"}.items() <= state["environment"].items()
    assert start_worker(socket_path)[1]["random"] != state["random"]


def test_worker_and_client_exit_together(socket_path, start_worker):
    for is_client_killed in (True, False):
        client, state = start_worker(socket_path)
        worker = psutil.Process(state["pid"])
        (client if is_client_killed else worker).kill()
        assert not psutil.wait_procs([client, worker], TIMEOUT_SECONDS)[1]


def test_worker_exit_keeps_temporary_directories_of_imports(start_worker, tmp_path, monkeypatch):
    source = "import tempfile; directory = tempfile.TemporaryDirectory('-shared')"
    (tmp_path / "preloaded.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with fork_server.start_fork_server(["preloaded"]) as socket_path:
        start_worker(socket_path)[0].communicate(timeout=TIMEOUT_SECONDS)
        [directory] = Path(socket_path).parent.glob("*-shared")
    assert not directory.exists()


def test_worker_exits_with_the_server(start_worker):
    with fork_server.start_fork_server(["numpy.random"]) as socket_path:
        client, _ = start_worker(socket_path)
    assert client.stdout.read() == b""


def test_worker_is_not_forked_if_it_sets_a_startup_variable(socket_path, start_worker):
    client, state = start_worker(socket_path, env_vars={"MALLOC_ARENA_MAX": "1"})
    assert state["pid"] == client.pid and state["environment"]["MALLOC_ARENA_MAX"] == "1"


def test_worker_is_not_forked_if_server_is_missing(start_worker):
    client, state = start_worker("missing-socket")
    assert state["pid"] == client.pid and state["arguments"] == ["--id=7"]
