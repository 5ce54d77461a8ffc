"""Root-cause analysis of cluster failures, and classification of the transient ones."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ray import exceptions
from ray.train import TrainingFailedError

from stedit.distributed.ray_patches import (
    get_remote_traceback,
    get_wrapped_errors,
    is_ray_train_error,
)
from stedit.errors import InputError, RunError, is_retryable

_PERMANENT_RAY_ERRORS = (
    exceptions.RayTaskError,
    exceptions.RuntimeEnvSetupError,
    exceptions.OutOfDiskError,
    exceptions.UnserializableException,
)
# torch raises these as RuntimeError: a lost peer under gloo or NCCL, and faulty GPU hardware.
_TRANSIENT_TORCH_ERROR = re.compile(
    r"gloo/transport|ncclRemoteError|ncclSystemError|NCCL communicator was aborted"
    r"|Connection (closed|reset) by peer|uncorrectable (ECC|NVLink) error"
)


def is_transient_failure(error: BaseException) -> bool:
    """Return whether new workers may succeed where `error`, a root cause, stopped the old ones."""
    if is_retryable(error) or _is_lost_process(error):
        return True
    if isinstance(error, RunError) or not isinstance(error, RuntimeError):
        return False
    return bool(_TRANSIENT_TORCH_ERROR.search(str(error)))


@contextmanager
def preserve_traceback() -> Iterator[None]:
    """Add an error's traceback to it as a note, because Ray Train drops a worker's traceback."""
    try:
        yield
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
        raise


@contextmanager
def unwrap_remote_errors() -> Iterator[None]:
    """Raise the root cause in place of Ray's wrappers, with its remote traceback as a note."""
    try:
        yield
    except (exceptions.RayError, TrainingFailedError) as error:
        causes = _find_root_causes(error, "")
        cause, remote_traceback = max(causes, key=lambda entry: _rank_cause(entry[0]))
        if cause is error:
            raise
        cause.add_note(remote_traceback)
        raise cause from error


def _is_lost_process(error: BaseException) -> bool:
    is_ray_error = isinstance(error, exceptions.RayError) or is_ray_train_error(error)
    return is_ray_error and not isinstance(error, _PERMANENT_RAY_ERRORS)


def _rank_cause(error: BaseException) -> tuple[bool, bool, bool]:
    """Return a sort key that ranks a worker's own failure above its peers' secondary errors."""
    return (
        isinstance(error, InputError | RunError),
        _is_lost_process(error),
        not is_transient_failure(error),
    )


def _find_root_causes(
    error: BaseException, remote_traceback: str
) -> list[tuple[BaseException, str]]:
    """Return the innermost errors, each with the traceback of the wrapper nearest to it."""
    inner_traceback = get_remote_traceback(error) or remote_traceback
    causes = [
        cause
        for inner in get_wrapped_errors(error)
        for cause in _find_root_causes(inner, inner_traceback)
    ]
    return causes or [(error, remote_traceback)]
