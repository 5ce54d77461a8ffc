import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from stedit.errors import InputError, RunError
from stedit.storage import lease
from stedit.storage.lease import acquire_lease, is_lease_held
from stedit.storage.path import StoragePath, open_store


@pytest.fixture(params=["folder", "s3"])
def directory(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.3)
    root = request.getfixturevalue("s3_bucket") if request.param == "s3" else tmp_path
    return open_store(root) / "run"


def test_second_writer_is_rejected_until_lease_is_released(directory):
    with acquire_lease(directory, "run") as first:
        with (
            pytest.raises(InputError, match="being written by process"),
            acquire_lease(directory, "run"),
        ):
            pass
        first.check_ownership()
    with acquire_lease(directory, "run"), pytest.raises(RunError, match="taken over"):
        first.check_ownership()


def test_lease_is_reported_as_held_until_released(directory):
    assert not is_lease_held(directory) and not directory.exists()
    with acquire_lease(directory, "run"):
        assert is_lease_held(directory)
    assert not is_lease_held(directory)


@pytest.mark.parametrize("fault", ["slow", "cut"])
@pytest.mark.slow
def test_slow_or_truncated_read_does_not_expire_lease(directory, monkeypatch, fault):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 2)
    read, read_counter = StoragePath.read_bytes, count()

    def read_with_initial_fault(file):
        if next(read_counter) > 1:
            return read(file)
        time.sleep(2.5 * (fault == "slow"))
        return stale if fault == "slow" else stale[:9]

    with acquire_lease(directory, "run") as held_lease:
        stale = held_lease.file.read_bytes()
        monkeypatch.setattr(StoragePath, "read_bytes", read_with_initial_fault)
        with pytest.raises(InputError, match="being written"), acquire_lease(directory, "run"):
            pass


@pytest.mark.slow
def test_waiting_writers_are_mutually_exclusive(directory):
    holders = []

    def write_under_lease(index):
        with acquire_lease(directory, "run", wait=True):
            holders.append(index)
            time.sleep(0.1)
            return holders.pop() == index and not holders

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_under_lease, range(8)))


@pytest.mark.parametrize("machine", ["this", "another"])
def test_lease_of_dead_process_is_taken_over(directory, monkeypatch, machine):
    code = f"""import os; from stedit.storage.lease import acquire_lease
from stedit.storage.path import StoragePath
with acquire_lease(StoragePath.parse({directory.uri!r}), "run"): os._exit(0)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not is_lease_held(directory)
    # A dead holder on the same machine is detected without waiting for the timeout.
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1e9 if machine == "this" else 1)
    if machine == "another":
        monkeypatch.setattr(lease, "_read_kernel_id", lambda: "another")
        monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1e9)
        assert is_lease_held(directory)
        monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1)
    with acquire_lease(directory, "run") as new_lease:
        assert new_lease.generation == 2


def test_lease_without_heartbeats_is_reported_as_free_after_the_timeout(directory, monkeypatch):
    holder = b'{"host": "other", "kernel": "other", "process": 1}'
    (directory / "lease/00000001").write_bytes(holder)
    assert is_lease_held(directory)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.1)
    time.sleep(0.1)
    assert not is_lease_held(directory)
