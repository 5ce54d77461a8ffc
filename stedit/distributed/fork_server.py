"""A fork server for the workers of an embedded Ray cluster.

Each training run starts about six Ray workers, and each would spend up to 15 s on imports. The
server imports those modules once. Ray runs this file in place of its worker setup script, as a
client that requests a fork and lives as long as the forked worker.

The file imports only the standard library at module level, so that the client starts quickly.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, NoReturn

SOCKET_ENV_VAR = "STEDIT_FORK_SERVER_SOCKET"
_SERVER_FLAG = "--preload"
_CONTEXT_OPTION = "--serialized-runtime-env-context="
_STANDARD_STREAMS = (0, 1, 2)
_POLL_INTERVAL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
"""The `prctl` option that signals a process when its parent exits."""
_PRELOAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
"""Defaults that libraries read at import. Ray sets the first in every task of at most one CPU."""
_STARTUP_VARIABLE_PREFIXES = ("LD_", "MALLOC_", "OMP_", "PYTHON")
"""Prefixes of the environment variables that have no effect if they are set after a fork."""


class _ForkRequest(NamedTuple):
    arguments: list[str]
    """The worker's `sys.argv`."""
    environment: dict[str, str]
    working_directory: str


def is_fork_server_enabled() -> bool:
    """Return whether this is Linux without a GPU, and STEDIT_FORK_SERVER is not 0.

    Imports may initialize CUDA, which a forked process cannot use.
    """
    has_gpu = any(Path("/dev", device).exists() for device in ("nvidiactl", "kfd", "dxg"))
    return sys.platform == "linux" and not has_gpu and os.environ.get("STEDIT_FORK_SERVER") != "0"


@contextmanager
def start_fork_server(modules: Sequence[str]) -> Iterator[str]:
    """Start a server that preloads `modules` in order, and yield the path of its socket.

    The server and its workers end with the context, or with this process.
    """
    with (
        tempfile.TemporaryDirectory(prefix="stedit-fork-") as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(socket_path := f"{directory}/socket")
        listener.listen(socket.SOMAXCONN)
        descriptor, search_path = listener.fileno(), json.dumps(sys.path)
        server = subprocess.Popen(
            [sys.executable, __file__, _SERVER_FLAG, str(descriptor), search_path, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor],
            process_group=0,  # Ctrl-C must reach only the driver.
        )
        listener.close()  # If the server dies, clients must fail to connect.
        with server:
            try:
                yield socket_path
            finally:
                server.kill()


def _run_server(listener: socket.socket, modules: list[str]) -> _ForkRequest:
    """Preload `modules` while no request is pending. Return only in a forked worker."""
    defaults = {name: x for name, x in _PRELOAD_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(defaults)
    # W&B creates a temporary directory at import. The driver deletes it along with the socket.
    tempfile.tempdir = str(Path(listener.getsockname()).parent)
    clients: dict[int, socket.socket] = {}
    # Wait for the first client: the raylet aborts if its agents take over 15 s to start.
    select.select([sys.stdin, listener], [], [])
    gc.disable()
    _preload_module(modules.pop(0))
    while True:
        timeout = 0 if modules else _POLL_INTERVAL_SECONDS
        readable = select.select([sys.stdin, listener, *clients.values()], [], [], timeout)[0]
        if sys.stdin in readable:  # The driver has exited.
            os._exit(0)
        for pid, client in list(clients.items()):
            if client in readable:  # The client has exited.
                os.kill(pid, signal.SIGKILL)
            if os.waitpid(pid, os.WNOHANG)[0]:
                clients.pop(pid).close()
        if listener not in readable:
            if modules:
                _preload_module(modules.pop(0))
            continue
        client = listener.accept()[0]
        try:
            descriptors, request = _receive_request(client)
        except OSError, ValueError:  # The client exited before it sent the whole request.
            client.close()
            continue
        # The only other thread is that of Arrow's allocator, which has its own fork handlers.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            break
        clients[pid] = client
        for descriptor in descriptors:
            os.close(descriptor)
    gc.enable()
    tempfile.tempdir = None
    for inherited_socket in (listener, client, *clients.values()):
        inherited_socket.close()
    for descriptor, target in zip(descriptors, _STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    for name in defaults:
        del os.environ[name]
    return request


def _preload_module(name: str) -> None:
    with suppress(Exception):  # A worker that needs the module imports it, and reports the error.
        import_module(name)
    gc.freeze()  # A collection in a worker would copy the shared pages.


def _receive_request(client: socket.socket) -> tuple[list[int], _ForkRequest]:
    """Return the descriptors of `client`'s standard streams, and its request."""
    descriptors = socket.recv_fds(client, 1, len(_STANDARD_STREAMS))[1]
    with client.makefile() as stream:
        return descriptors, _ForkRequest(*json.loads(stream.readline()))


def _run_worker(request: _ForkRequest) -> NoReturn:
    os.setpgid(0, 0)  # Ray kills a worker's process group when the worker exits.
    import_module("ctypes").CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(request.working_directory)
    os.environ.update(request.environment)
    # Unlike `random`, these libraries do not reseed their global generators after a fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    sys.argv = request.arguments
    # The inherited exit handlers and finalizers would delete files that other workers still use.
    atexit._clear()
    if ray := sys.modules.get("ray"):
        atexit.register(ray.shutdown, _exiting_interpreter=True)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        os._exit(0)  # Ray observes the client's exit, so this status is unused.


def _create_request(arguments: list[str]) -> _ForkRequest | None:
    """Return the request for Ray's setup `arguments`, or None if the worker needs a new process."""
    contexts = [x.removeprefix(_CONTEXT_OPTION) for x in arguments if x.startswith(_CONTEXT_OPTION)]
    context = json.loads(contexts[0]) if contexts else {}
    variables: dict[str, str] = context.pop("env_vars", {})
    if (
        context.pop("py_executable", sys.executable) != sys.executable
        or any(context.values())
        or any(name.startswith(_STARTUP_VARIABLE_PREFIXES) for name in variables)
        or any("$" in value for value in variables.values())  # Ray would expand it.
    ):
        return None
    worker_arguments = [x for x in arguments if not x.startswith((_CONTEXT_OPTION, "--language="))]
    return _ForkRequest(worker_arguments, dict(os.environ) | variables, str(Path.cwd()))


def _run_client(arguments: list[str]) -> NoReturn:
    """Request a worker and wait for its exit. If that is not possible, run Ray's setup script."""
    if request := _create_request(arguments):
        with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(os.environ[SOCKET_ENV_VAR])
            socket.send_fds(server, [b"\0"], _STANDARD_STREAMS)
            server.sendall(json.dumps(request).encode() + b"\n")
            server.recv(1)
            sys.exit()
    ray_spec = find_spec("ray")
    assert ray_spec and ray_spec.origin
    setup_script = Path(ray_spec.origin).parent / "_private/workers/setup_worker.py"
    os.execv(sys.executable, [sys.executable, str(setup_script), *arguments])


if __name__ == "__main__":
    if sys.argv[1] != _SERVER_FLAG:
        _run_client(sys.argv[1:])
    sys.path[:] = json.loads(sys.argv[3])
    _run_worker(_run_server(socket.socket(fileno=int(sys.argv[2])), sys.argv[4:]))
