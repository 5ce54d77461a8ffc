import errno
import socket

import pytest
import torch
from pyarrow import fs
from ray.exceptions import ActorDiedError, RuntimeEnvSetupError

from benchmarks.flaky_s3 import FlakyS3
from stedit.data.shards import RowGroup
from stedit.distributed.retry import MAX_ATTEMPTS_WITHOUT_PROGRESS, run_with_restarts
from stedit.errors import HubUnavailableError, InputError, RunError, is_retryable
from stedit.storage.path import StoragePath

LOST_PEER = "[../gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]:41234"


def count_attempts(error, expected_type, monkeypatch):
    """Return the attempt count when all attempts raise `error` and the first three save a step."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    failure_counts = []

    def run_attempt(failure_count):
        failure_counts.append(failure_count)
        raise error

    with pytest.raises(expected_type):
        run_with_restarts(run_attempt, lambda: min(len(failure_counts), 3), "It")
    assert failure_counts == list(range(len(failure_counts)))
    return len(failure_counts)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionError("peer"),
        HubUnavailableError("hub"),
        OSError(errno.EIO, "Input/output error"),
        OSError(errno.ESTALE, "Stale file handle"),
        ActorDiedError(),
        RuntimeError(LOST_PEER),
    ],
)
def test_transient_failure_is_retried_while_steps_are_saved(monkeypatch, error):
    assert count_attempts(error, RunError, monkeypatch) == 3 + MAX_ATTEMPTS_WITHOUT_PROGRESS


@pytest.mark.parametrize(
    "error",
    [
        InputError("shard"),
        OSError(errno.ENOSPC, "No space left on device"),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("The size of tensor a (2) must match the size of tensor b (3)"),
        KeyError("target"),
        RuntimeEnvSetupError("pip failed"),
    ],
)
def test_other_failure_is_raised_once(monkeypatch, error):
    assert count_attempts(error, type(error), monkeypatch) == 1


@pytest.mark.parametrize(("status", "expected"), [(403, False), (500, True), (503, True)])
def test_s3_error_retryability_depends_on_http_status(s3_environment, status, expected):
    server = FlakyS3("bucket")
    server.reject_writes("object", status)
    try:
        with pytest.raises(OSError) as raised:
            create_s3_client(server.endpoint).open_output_stream("bucket/object").close()
    finally:
        server.stop()
    assert is_retryable(raised.value) == expected


def test_unreachable_s3_server_is_transient(s3_environment):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        client = create_s3_client(f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        with pytest.raises(OSError) as raised:
            client.get_file_info("bucket/object")
    assert is_retryable(raised.value)


def create_s3_client(endpoint):
    no_retries = fs.AwsStandardS3RetryStrategy(1)
    return fs.S3FileSystem(
        endpoint_override=endpoint, region="us-east-1", retry_strategy=no_retries
    )


def test_shard_io_error_is_not_converted_to_input_error(monkeypatch):
    def raise_error(*arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr("pyarrow.parquet.ParquetFile", raise_error)
    with pytest.raises(OSError, match="Stale"):
        RowGroup(StoragePath.parse("shard.parquet"), 0, 1).read_rows()
