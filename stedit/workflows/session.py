"""Running part of a workflow on a Ray cluster."""

import errno
import os
import platform
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from importlib.metadata import version
from threading import Thread
from typing import TYPE_CHECKING

from stedit.console import console, escape_control_characters, logger, redirect_output
from stedit.errors import InputError, RunError, describe_error

if TYPE_CHECKING:
    from stedit.storage.path import StoragePath
    from stedit.workflows.session_log import SessionLog

_JOB_ENV_VAR = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets it for the entry point of a submitted job."""
owns_process = ContextVar("owns_process", default=False)
"""Set by the `stedit` command. A session then takes over stdout, stderr and SIGTERM."""


@contextmanager
def open_ray_session(
    store: StoragePath, address: str | None, workflow_name: str, many_runs: bool = False
) -> Iterator[None]:
    """Use this process's cluster, else the one at `address` or RAY_ADDRESS, else an embedded one.

    Args:
        store: Every node must be able to reach it.
        address: The HOST:PORT of a cluster to join.
        workflow_name: For the name of the log file.
        many_runs: Keep idle Ray workers alive for longer, for runs that train side by side.
    """
    # These import pyarrow, which `stedit --help` must not.
    from stedit.storage.path import get_local_directory
    from stedit.workflows.session_log import SessionLog

    start_time = time.strftime("%Y%m%d-%H%M%S")
    log_name = f"{start_time}-{workflow_name}-{os.getpid()}.log"
    log_file = get_local_directory(store) / "logs" / log_name
    log_file.parent.mkdir(parents=True, exist_ok=True)
    log_file.touch()
    log = SessionLog(store, log_file)
    try:
        with (
            log.record_messages(),
            _capture_process(log, workflow_name) if owns_process.get() else _log_failure(log),
        ):
            from stedit.distributed.cluster import connect_cluster
            from stedit.distributed.nodes import check_shared_paths

            with connect_cluster(address, many_runs, workflow_name):
                if owns_process.get():
                    _interrupt_on_sigterm(log)  # Ray has installed a handler that exits at once.
                check_shared_paths("store", store, probe_path=log_file)
                yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(
            f"the disk is full at {error.filename or store}: free some space, and repeat the "
            "command to resume"
        ) from error
    finally:
        with suppress(OSError):
            if not log_file.stat().st_size:
                log_file.unlink()


def _interrupt_on_sigterm(log: SessionLog) -> None:
    """Treat SIGTERM, which `ray job stop` and schedulers send, like Ctrl-C."""

    def handle_sigterm(*_: object) -> None:
        log.append_text("Received SIGTERM.")
        # `ray job stop` kills the process 3 s later, which may be before the cleanup ends.
        Thread(target=log.upload_file, daemon=True).start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_sigterm)


@contextmanager
def _log_failure(log: SessionLog) -> Iterator[None]:
    """Append the traceback of an error to `log`, without printing it."""
    try:
        yield
    except BaseException:
        log.append_text(traceback.format_exc())
        raise


@contextmanager
def _capture_process(log: SessionLog, workflow_name: str) -> Iterator[None]:
    """Send the libraries' output and any traceback to `log`, and raise a short error.

    A job, and an unattended command with an S3 store, also print both: their node may disappear.
    """
    is_remote_store = not log.stored_file.is_local
    is_mirrored = _JOB_ENV_VAR in os.environ or (is_remote_store and not console.is_terminal)
    log.append_text(f"stedit {version('stedit')} on {platform.node()}: {shlex.join(sys.argv)}")
    with redirect_output(log.file), log.mirror_output() if is_mirrored else nullcontext():
        logger.info(f"Ray and DeepSpeed log to {log.stored_file}")
        try:
            with _log_failure(log):
                yield
        except KeyboardInterrupt:
            hint = "" if workflow_name == "serve" else " Repeat the command to resume."
            logger.info(f"Stopped.{hint}")
            raise
        except InputError:
            raise
        except Exception as error:
            if is_mirrored or is_remote_store:
                console.print(escape_control_characters(traceback.format_exc()))
            if isinstance(error, RunError | OSError):
                raise
            raise RunError(
                f"{workflow_name} failed with {describe_error(error)}\n"
                f"The traceback is in {log.stored_file}"
            ) from error
