"""Asynchronous saving of DeepSpeed checkpoints."""

import errno
import shutil
import uuid
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from stedit.config.schema import TrainConfig
from stedit.errors import RunError, is_retryable
from stedit.runs.checkpoints import (
    WEIGHTS_FILE_PREFIX,
    Checkpoint,
    RankManifest,
    Sharding,
    ValidationScore,
    find_best_checkpoint,
    prune_checkpoints,
)
from stedit.runs.history import ValidationLog
from stedit.storage.lease import Lease
from stedit.storage.path import StoragePath
from stedit.training.engine import TAG, Engine, get_model_slices
from stedit.training.weight_shards import copy_to_cpu

MAX_CONSECUTIVE_FAILURES = 3
_UPLOAD_GRACE_SECONDS = 3


class CheckpointError(RunError):
    """Checkpoints cannot be stored. Every rank raises it at the same step."""


class AsyncCheckpointWriter:
    """A writer of one rank's checkpoint files, which uploads them in a background thread.

    Every method is a collective operation. `warn` gets a message for each failed checkpoint.
    """

    def __init__(
        self,
        engine: Engine,
        train: TrainConfig,
        checkpoints: StoragePath,
        staging_directory: Path,
        lease: Lease,
        warn: Callable[[str], None],
    ) -> None:
        self._engine = engine
        self._sharding = Sharding.from_config(train)
        self._keep_count = train.keep_count
        self._warn = warn
        self._checkpoints = checkpoints
        self._staging_directory = staging_directory
        self._lease = lease
        best = find_best_checkpoint(checkpoints) if dist.get_rank() == 0 else None
        shared_state: list[Any] = [uuid.uuid4().hex[:8], best and best.read_validation()]
        dist.broadcast_object_list(shared_state)
        self._attempt: str = shared_state[0]
        self._best_validation: ValidationScore | None = shared_state[1]
        self._validations: dict[int, ValidationScore] = {}
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None
        self._upload_step = 0
        self._failure_count = 0
        self._stop_reason: str | None = None

    def record_validation(self, log: ValidationLog) -> bool:
        """Keep `log`'s result for the checkpoint of its step. Return whether it is the best yet."""
        validation = ValidationScore(score=log.scores.score if log.scores else None, loss=log.loss)
        self._validations[log.step] = validation
        if self._best_validation and validation.sort_key <= self._best_validation.sort_key:
            return False
        self._best_validation = validation
        return True

    def save_checkpoint(self, step: int, required: bool) -> bool:
        """Start a checkpoint of `step` and return True.

        If an upload is in progress, wait for it if `required`; otherwise wait a few seconds at
        most, and then skip the checkpoint and return False.
        """
        if self._upload:
            futures.wait([self._upload], _UPLOAD_GRACE_SECONDS)
        if not self._collect_upload(wait=required):
            self._warn(
                f"Skipped the checkpoint of step {step}: that of step {self._upload_step} is still "
                "being stored. Raise train.checkpoint_every."
            )
            return False
        checkpoint = Checkpoint.from_step(self._checkpoints, step, self._attempt)
        # In a local store, stage the files inside the checkpoint's own directory.
        parent = (
            Path(checkpoint.directory.path)
            if checkpoint.directory.is_local
            else self._staging_directory
        )
        staged_directory = parent / f"staged-{dist.get_rank()}"
        write_error = _write_checkpoint(self._engine, staged_directory)
        self._upload = self._uploader.submit(
            self._publish_checkpoint, checkpoint, staged_directory, write_error
        )
        self._upload_step = step
        return True

    def check_uploads(self) -> None:
        """Raise `CheckpointError` after a permanent failure or `MAX_CONSECUTIVE_FAILURES`."""
        self._collect_upload(wait=False)
        if self._stop_reason:
            raise CheckpointError(self._stop_reason)

    def finish_upload(self) -> bool:
        """Wait for the last upload, and return whether it succeeded on every rank."""
        self._collect_upload(wait=True)
        return self._failure_count == 0

    def _collect_upload(self, wait: bool) -> bool:
        """Record the result of the last upload. Return False if it is in progress on any rank."""
        if self._upload is None:
            return True
        if not wait:
            pending_count = torch.tensor(float(not self._upload.done()), device=self._engine.device)
            dist.all_reduce(pending_count)
            if pending_count:
                return False
        rank_errors: list[BaseException | None] = [None] * dist.get_world_size()
        dist.all_gather_object(rank_errors, self._upload.exception())
        self._upload = None
        errors = [error for error in rank_errors if error is not None]
        self._failure_count = self._failure_count + 1 if errors else 0
        if errors:
            self._report_failure(min(errors, key=is_retryable))
        return True

    def _report_failure(self, error: BaseException) -> None:
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        reason = f"the disk is full ({error})" if is_disk_full else str(error)
        self._warn(
            f"Checkpoint upload for step {self._upload_step} failed "
            f"(consecutive failures: {self._failure_count}): {reason}"
        )
        if not is_retryable(error) or self._failure_count >= MAX_CONSECUTIVE_FAILURES:
            self._stop_reason = f"checkpoints cannot be stored in {self._checkpoints}: {reason}"

    def _publish_checkpoint(
        self, checkpoint: Checkpoint, staged_directory: Path, write_error: OSError | None
    ) -> None:
        try:
            if write_error:
                raise write_error
            self._lease.check_ownership()
            files = checkpoint.store_files(staged_directory / TAG)
        finally:
            shutil.rmtree(staged_directory, ignore_errors=True)
        self._lease.check_ownership()
        manifest = RankManifest(
            sharding=self._sharding,
            group_size=self._engine.group_size,
            files=files,
            validation=self._validations.get(checkpoint.step),
        )
        checkpoint.write_manifest(manifest, self._engine.global_rank)
        prune_checkpoints(self._checkpoints, self._keep_count)


def _write_checkpoint(engine: Engine, directory: Path) -> OSError | None:
    """Write this rank's files, without a LoRA's frozen base. Return the first I/O error.

    An error raised inside `save_checkpoint` would leave the other ranks at its barriers.
    """
    errors: list[OSError] = []

    def defer_errors(function: Callable[..., object]) -> Callable[..., None]:
        def call_with_deferred_errors(*arguments: Any, **options: Any) -> None:
            try:
                function(*arguments, **options)
            except OSError as error:
                error.filename = error.filename or str(directory)
                errors.append(error)

        return call_with_deferred_errors

    writer = engine.checkpoint_engine
    with (
        patch.object(writer, "makedirs", defer_errors(writer.makedirs)),
        patch.object(writer, "save", defer_errors(_save_state)),
        patch.object(engine, "_copy_recovery_script", defer_errors(engine._copy_recovery_script)),
    ):
        engine.save_checkpoint(directory, TAG, save_latest=False, exclude_frozen_parameters=True)
    weights_file = directory / TAG / f"{WEIGHTS_FILE_PREFIX}{dist.get_rank():05d}.pt"
    defer_errors(_save_state)(copy_to_cpu(get_model_slices(engine)), str(weights_file))
    return errors[0] if errors else None


def _save_state(state_dict: dict[str, Any], path: str) -> None:
    """Save through a Python file object: given a path, torch drops the errno of a failed write."""
    with Path(path).open("wb") as file:
        try:
            torch.save(state_dict, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
