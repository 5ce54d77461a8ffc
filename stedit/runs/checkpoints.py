"""A run's checkpoints in the store: upload, verification and retention.

Each rank stores its own files, and then a manifest of them. A checkpoint is complete once every
rank's manifest exists, so no rank has to wait for another's upload.
"""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from stedit.config.schema import TrainConfig
from stedit.errors import CorruptFileError
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel

_DIRECTORY_PATTERN = re.compile(r"step-(\d+)-(\w+)")
_MANIFEST_PATTERN = re.compile(r"rank-\d+-of-(\d+)\.json")
_CORRUPT_MARKER = "damaged.txt"
_PIN_PREFIX = "branch-"
_RESERVATION_PREFIX = "reserved-"
_RESERVATION_TIMEOUT = timedelta(days=1)
"""How long the reservation of a killed command lasts."""
WEIGHTS_FILE_PREFIX = "weights-rank-"
"""Each rank's slices of the model's weights, from which RUN@STEP is built without DeepSpeed."""
_CHUNK_BYTES = 8 << 20


class Sharding(StrictModel):
    """The ZeRO settings that determine how a checkpoint is partitioned across ranks."""

    workers: int
    zero_stage: int
    offload: str

    @classmethod
    def from_config(cls, train: TrainConfig) -> Sharding:
        return cls(workers=train.workers, zero_stage=train.zero_stage, offload=train.offload)


class ValidationScore(StrictModel):
    """What orders a run's validated steps: the score, and then the loss."""

    score: float | None
    loss: float

    @property
    def sort_key(self) -> tuple[float, float]:
        """Return a key that is higher for a better step."""
        return self.score or 0, -self.loss


class RankManifest(StrictModel):
    """The manifest of the checkpoint files that one rank wrote."""

    format_version: Literal[1] = 1
    sharding: Sharding
    group_size: int
    """The size limit of an optimizer parameter group, which a run keeps at any worker count."""
    files: dict[str, str]
    """The SHA-256 of each file, by name."""
    validation: ValidationScore | None = None
    """The result of this step's validation, if it had one."""

    @property
    def weights_file(self) -> tuple[str, str] | None:
        """Return the name and checksum of the rank's weight slices. Format 1 stores have none."""
        files = self.files.items()
        return next((file for file in files if file[0].startswith(WEIGHTS_FILE_PREFIX)), None)


@dataclass(frozen=True)
class Checkpoint:
    directory: StoragePath

    @classmethod
    def from_step(cls, directory: StoragePath, step: int, attempt_id: str) -> Checkpoint:
        """Return the checkpoint of `step`. Each attempt has its own, so files never mix."""
        return cls(directory / f"step-{step:08d}-{attempt_id}")

    @property
    def step(self) -> int:
        return int(self.directory.name.split("-")[1])

    @property
    def run_name(self) -> str:
        return self.directory.parent.parent.name

    def read_state(self) -> Literal["complete", "partial", "corrupt"]:
        names = [entry.name for entry in self.directory.list_children()]
        world_sizes = [int(match[1]) for match in map(_MANIFEST_PATTERN.fullmatch, names) if match]
        if _CORRUPT_MARKER in names:
            return "corrupt"
        return "complete" if world_sizes and len(world_sizes) == world_sizes[0] else "partial"

    def read_manifests(self) -> list[RankManifest]:
        """Return the manifests in rank order."""
        return [file.read_record(RankManifest) for file in self._list_manifest_files()]

    def read_validation(self) -> ValidationScore | None:
        """Return the result of this step's validation; None if it had none or is unreadable."""
        files = self._list_manifest_files()
        with suppress(CorruptFileError):
            if files:
                return files[0].read_record(RankManifest).validation
        return None

    def pin_for_branch(self, branch_name: str) -> None:
        """Keep this checkpoint for as long as the run `branch_name` exists without a model."""
        (self.directory / f"{_PIN_PREFIX}{branch_name}").write_bytes(b"")

    @contextmanager
    def reserve_files(self) -> Iterator[None]:
        """Keep this checkpoint within the context, while a branch waits for its cluster or data."""
        marker = self.directory / f"{_RESERVATION_PREFIX}{uuid.uuid4().hex[:8]}"
        marker.write_bytes(b"")
        try:
            yield
        finally:
            with suppress(OSError):  # The reservation expires.
                marker.delete()

    def is_pinned(self) -> bool:
        """Return whether this checkpoint is reserved, or an unfinished branch started from it."""
        entries = self.directory.list_children()
        for entry in entries:
            if entry.name.startswith(_RESERVATION_PREFIX):
                with suppress(FileNotFoundError):
                    if datetime.now(UTC) - entry.get_modified_time() < _RESERVATION_TIMEOUT:
                        return True
        runs_directory = self.directory.parent.parent.parent
        branches = [
            runs_directory / entry.name.removeprefix(_PIN_PREFIX)
            for entry in entries
            if entry.name.startswith(_PIN_PREFIX)
        ]
        return any(
            (branch / "run.json").exists() and not (branch / "model/stedit.json").exists()
            for branch in branches
        )

    def store_files(self, staging_directory: Path) -> dict[str, str]:
        """Move or upload the files in `staging_directory`, and return checksums by name."""
        checksums = {}
        for file in sorted(staging_directory.iterdir()):
            with file.open("rb") as data:
                checksums[file.name] = hashlib.file_digest(data, "sha256").hexdigest()
                if self.directory.is_local:
                    os.fsync(data.fileno())
                    file.rename(Path(self.directory.path, file.name))
                    continue
                data.seek(0)
                path = (self.directory / file.name).path
                with self.directory.filesystem.open_output_stream(path, compression=None) as stream:
                    shutil.copyfileobj(data, stream, _CHUNK_BYTES)
        return checksums

    def write_manifest(self, manifest: RankManifest, rank: int) -> None:
        """Write `rank`'s `manifest`, which marks its files as complete."""
        file_name = f"rank-{rank:05d}-of-{manifest.sharding.workers:05d}.json"
        (self.directory / file_name).write_record(manifest)

    def fetch_files(self, files: Iterable[tuple[str, str]], destination: Path) -> None:
        """Link or download `files`, pairs of name and SHA-256, into `destination`.

        Raise `CorruptFileError` if a file is missing or its checksum differs.
        """
        destination.mkdir(parents=True, exist_ok=True)
        for name, expected_checksum in files:
            source = self.directory / Path(name).name
            local_file = destination / Path(name).name
            if not source.exists():
                raise CorruptFileError(f"{name} is missing")
            if source.is_local:
                local_file.symlink_to(source.path)
            else:
                with source.open() as stream, local_file.open("wb") as file:
                    shutil.copyfileobj(stream, file, _CHUNK_BYTES)
            with local_file.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected_checksum:
                    raise CorruptFileError(f"{name} is corrupt (checksum mismatch)")

    def delete_files(self) -> None:
        """Delete the manifests first, so that an interruption leaves a partial checkpoint."""
        for file in self._list_manifest_files():
            file.delete()
        self.directory.delete()

    def mark_corrupt(self, reason: str) -> None:
        """Mark the checkpoint as corrupt. Its files stay until training reaches its step again."""
        (self.directory / _CORRUPT_MARKER).write_bytes(reason.encode())

    def _list_manifest_files(self) -> list[StoragePath]:
        files = self.directory.list_children()
        return [file for file in files if _MANIFEST_PATTERN.fullmatch(file.name)]


def list_checkpoints(directory: StoragePath) -> list[Checkpoint]:
    """Return the checkpoints in `directory`, in any state, newest first."""
    checkpoints = [
        Checkpoint(entry)
        for entry in directory.list_children()
        if _DIRECTORY_PATTERN.fullmatch(entry.name)
    ]
    return sorted(checkpoints, key=lambda checkpoint: -checkpoint.step)


def list_complete_checkpoints(directory: StoragePath) -> list[Checkpoint]:
    return [
        checkpoint
        for checkpoint in list_checkpoints(directory)
        if checkpoint.read_state() == "complete"
    ]


def find_best_checkpoint(directory: StoragePath) -> Checkpoint | None:
    """Return the complete checkpoint with the best validation, or None if none has one."""
    sort_keys = {
        checkpoint: validation.sort_key
        for checkpoint in list_complete_checkpoints(directory)
        if (validation := checkpoint.read_validation())
    }
    return max(sort_keys, key=lambda checkpoint: sort_keys[checkpoint], default=None)


def list_expired_checkpoints(directory: StoragePath, keep_count: int) -> list[Checkpoint]:
    """Return the checkpoints that may be deleted, newest first.

    These stay: the newest `keep_count` complete ones, the best validated one, those that a branch
    has pinned, and any that is later than every complete one, since it may be uploading.
    """
    # Read the states newest first, because each rank finishes its uploads in step order.
    checkpoints = list_checkpoints(directory)
    complete = [checkpoint for checkpoint in checkpoints if checkpoint.read_state() == "complete"]
    if not complete:
        return []
    retained = [*complete[:keep_count], find_best_checkpoint(directory)]
    return [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.step <= complete[0].step
        and checkpoint not in retained
        and not checkpoint.is_pinned()
    ]


def prune_checkpoints(directory: StoragePath, keep_count: int) -> None:
    """Delete the checkpoints that `list_expired_checkpoints` returns."""
    with suppress(OSError):  # Another rank may be pruning too, and the next save retries.
        for checkpoint in list_expired_checkpoints(directory, keep_count):
            checkpoint.delete_files()


def delete_unpinned_checkpoints(directory: StoragePath) -> None:
    """Delete `directory`, or if a branch needs one of its checkpoints, all the others."""
    checkpoints = list_checkpoints(directory)
    unpinned = [checkpoint for checkpoint in checkpoints if not checkpoint.is_pinned()]
    for checkpoint in unpinned:
        checkpoint.delete_files()
    if unpinned == checkpoints:
        directory.delete()
