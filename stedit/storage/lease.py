"""A lease that allows one writer per store directory, across any number of machines.

A process acquires it by atomically creating the file of the next generation number. The holder
rewrites that file every few seconds as a heartbeat. Other processes only watch the file change,
so clocks need not be synchronized.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import psutil

from stedit.console import logger
from stedit.errors import CorruptFileError, InputError, RunError
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel

HEARTBEAT_SECONDS = 3.0
LEASE_TIMEOUT_SECONDS = 30.0


class _LeaseHolder(StrictModel):
    """The contents of a lease file."""

    host: str
    kernel: str | None
    """The boot ID and PID namespace. `process` is a valid PID only where these are the same."""
    process: int
    beats: int = 0
    released: bool = False

    @property
    def is_inactive(self) -> bool:
        """Return whether the holder released the lease, or is known to have exited."""
        if self.released:
            return True
        if self.kernel is None or self.kernel != _read_kernel_id():
            return False
        try:
            return bool(psutil.Process(self.process).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True


@dataclass(frozen=True)
class Lease:
    """One acquisition of a lease."""

    directory: StoragePath
    generation: int

    @property
    def file(self) -> StoragePath:
        return self.directory / f"{self.generation:08d}"

    def check_ownership(self) -> None:
        """Raise `RunError` if another process has taken over the lease.

        Call this before writing: a holder that was only paused may have been replaced.
        """
        if _get_latest_lease(self.directory).generation != self.generation:
            raise RunError(f"another process has taken over {self.directory.parent}")


@contextmanager
def acquire_lease(directory: StoragePath, description: str, wait: bool = False) -> Iterator[Lease]:
    """Hold the lease of `directory`, which messages call `description`, during the context.

    If a live process holds it, block if `wait` is true, else raise `InputError`.
    """
    local_holder = _LeaseHolder(
        host=socket.gethostname(), kernel=_read_kernel_id(), process=os.getpid()
    )
    lease = _acquire_next_generation(directory / "lease", local_holder, description, wait)
    stop_event = Event()

    def send_heartbeats() -> None:
        heartbeat_count = 0
        while not stop_event.wait(HEARTBEAT_SECONDS):
            heartbeat_count += 1
            with suppress(OSError):
                lease.file.write_record(local_holder.model_copy(update={"beats": heartbeat_count}))
        with suppress(OSError):
            if lease.file.exists():
                lease.file.write_record(local_holder.model_copy(update={"released": True}))

    heartbeat_thread = Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield lease
    finally:
        stop_event.set()
        heartbeat_thread.join(HEARTBEAT_SECONDS)


def is_lease_held(directory: StoragePath) -> bool:
    """Return whether a live process holds the lease of `directory`. Never block or write.

    Unlike `acquire_lease`, this compares the last heartbeat's time with the local clock. A holder
    that was killed on another machine therefore counts for `LEASE_TIMEOUT_SECONDS` more.
    """
    file = _get_latest_lease(directory / "lease").file
    try:
        with suppress(CorruptFileError):  # On S3, a read may overlap a heartbeat write.
            if file.read_record(_LeaseHolder).is_inactive:
                return False
        return time.time() - file.get_modified_time().timestamp() < LEASE_TIMEOUT_SECONDS
    except FileNotFoundError:
        return False


def _acquire_next_generation(
    directory: StoragePath, local_holder: _LeaseHolder, description: str, wait: bool
) -> Lease:
    while True:
        latest = _get_latest_lease(directory)
        if holder := _find_live_holder(latest, description):
            if not wait:
                raise InputError(
                    f"{description} is being written by process {holder.process} on {holder.host}: "
                    "wait for that process to finish, or stop it"
                )
            continue
        lease = Lease(directory, latest.generation + 1)
        is_created = lease.file.create_exclusively(local_holder.model_dump_json().encode())
        if is_created and _get_latest_lease(directory) == lease:
            latest.file.delete()
            return lease


def _find_live_holder(lease: Lease, description: str) -> _LeaseHolder | None:
    """Return the holder once it sends a heartbeat, or None if it is inactive or times out."""
    previous: _LeaseHolder | None = None
    current: _LeaseHolder | None = None
    seconds_without_heartbeat = 0.0
    has_warned = False
    while seconds_without_heartbeat < LEASE_TIMEOUT_SECONDS:
        poll_start = time.monotonic()
        try:
            with suppress(CorruptFileError):  # On S3, a read may overlap a heartbeat write.
                current = lease.file.read_record(_LeaseHolder)
        except FileNotFoundError:
            return None
        if current and current.is_inactive:
            return None
        if previous and current != previous:
            return current
        previous = current
        time.sleep(HEARTBEAT_SECONDS / 6)
        # A slow poll means a storage outage, during which the holder could not write either.
        poll_seconds = time.monotonic() - poll_start
        if poll_seconds > HEARTBEAT_SECONDS:
            seconds_without_heartbeat = 0
        else:
            seconds_without_heartbeat += poll_seconds
        if not has_warned and seconds_without_heartbeat > 2 * HEARTBEAT_SECONDS:
            has_warned = True
            logger.warning(
                f"No heartbeat from the process that was writing {description}. Taking over its "
                f"lease after {LEASE_TIMEOUT_SECONDS:g} s without one."
            )
    return None


def _get_latest_lease(directory: StoragePath) -> Lease:
    generations = (int(file.name) for file in directory.list_children() if file.name.isdecimal())
    return Lease(directory, max(generations, default=0))


def _read_kernel_id() -> str | None:
    """Return an ID of this boot and PID namespace, or None without /proc."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None
