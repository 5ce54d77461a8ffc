"""Tests of a session's log. The cluster is not their subject, so none is started."""

import os
import signal
import time
from contextlib import nullcontext

import pytest

from stedit.console import logger
from stedit.errors import InputError, RunError
from stedit.storage.path import open_store
from stedit.workflows.session import open_ray_session, owns_process

WORKER_LINE = "(RayTrainWorker pid=7) NCCL error"


@pytest.fixture(autouse=True)
def _command_without_cluster(monkeypatch):
    monkeypatch.setattr("stedit.distributed.cluster.connect_cluster", lambda *_: nullcontext())
    monkeypatch.setattr("stedit.distributed.nodes.check_shared_paths", lambda *_, **__: None)
    handler = signal.getsignal(signal.SIGTERM)
    with owns_process.set(True):
        yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def s3_store(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # It holds the log's local copy.
    return open_store(f"{s3_bucket}/store")


def read_stored_log(store):
    return "".join(file.read_bytes().decode() for file in (store / "logs").list_children())


def fail_in_session(store, error):
    with open_ray_session(store, None, "pretrain"):
        logger.warning("Restarting its workers.")
        os.write(2, f"\x1b[36m{WORKER_LINE}\x1b[0m\n".encode())
        error.add_note('  File "worker.py", line 3, in compute_loss')
        raise error


@pytest.mark.parametrize("error", [KeyError("mask"), RunError("plug-in failed")])
@pytest.mark.parametrize("setting", ["job", "s3", "local"])
def test_failure_is_stored_and_printed_where_the_node_may_be_lost(
    request, monkeypatch, capfd, setting, error
):
    store = request.getfixturevalue("s3_store" if setting == "s3" else "store")
    if setting == "job":
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(RunError):
        fail_in_session(store, error)
    output, errors = capfd.readouterr()
    details = [WORKER_LINE, "in fail_in_session", "in compute_loss"]
    assert all(text in read_stored_log(store) for text in [*details, "Restarting its workers."])
    assert [text in errors for text in details] == [setting != "local"] * 3
    assert errors.count("Restarting its workers.") == 1 and f"{store}/logs/" in errors
    assert output == "" and "\x1b" not in errors


def test_invalid_input_prints_no_traceback(s3_store, capfd):
    with pytest.raises(InputError):
        fail_in_session(s3_store, InputError("no such font"))
    assert "Traceback" not in capfd.readouterr().err and "no such font" in read_stored_log(s3_store)


def wait_for_stored_text(store, text):
    deadline = time.monotonic() + 20
    while text not in read_stored_log(store):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_log_is_uploaded_while_the_session_runs(s3_store, monkeypatch):
    monkeypatch.setattr("stedit.workflows.session_log._UPLOAD_INTERVAL_SECONDS", 0.05)
    with open_ray_session(s3_store, None, "pretrain"):
        for text in ("first line", "second line"):
            os.write(1, f"{text}\n".encode())
            wait_for_stored_text(s3_store, text)


def test_sigterm_uploads_the_log_before_the_cleanup_ends(s3_store):
    with pytest.raises(KeyboardInterrupt), open_ray_session(s3_store, None, "pretrain"):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            wait_for_stored_text(s3_store, "Received SIGTERM")
    assert "Stopped." in read_stored_log(s3_store)


def test_failed_upload_is_only_a_warning(s3_store, monkeypatch, capfd):
    def refuse_write(*_):
        raise PermissionError("access denied")

    monkeypatch.setattr("stedit.storage.path.StoragePath.write_bytes", refuse_write)
    with open_ray_session(s3_store, None, "pretrain"):
        pass
    assert "Cannot copy the log" in capfd.readouterr().err


def test_python_call_stores_its_traceback_and_leaves_the_output_alone(s3_store, capfd):
    with owns_process.set(False):
        with open_ray_session(s3_store, None, "pretrain"):
            pass
        assert not (s3_store / "logs").exists()
        with pytest.raises(KeyError):
            fail_in_session(s3_store, KeyError("mask"))
    assert WORKER_LINE in capfd.readouterr().err and "in compute_loss" in read_stored_log(s3_store)
