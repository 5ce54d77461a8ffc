"""Exceptions that are shown to the user as one message, and detection of transient errors."""

import errno
import re
import traceback

_TRANSIENT_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
)
# pyarrow reports every S3 failure as an OSError without an errno.
_TRANSIENT_S3_ERROR = re.compile(
    r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE"
    r"|SERVICE_UNAVAILABLE|UNKNOWN \(HTTP status (408|429|5\d\d)\))"
)
_TRACEBACK_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


class InputError(ValueError):
    """User input is invalid. The message names the input, its location and the reason."""


class UnsupportedEditError(InputError):
    """A valid edit that this model, or a region of this size and shape, does not allow."""


class CorruptFileError(InputError):
    """A stored file's content differs from what was written."""


class RunError(RuntimeError):
    """A job with valid input failed during execution."""


class HubUnavailableError(InputError):
    """The model hub is unreachable: likely a user error at startup, but retryable during a run."""


def is_retryable(error: BaseException) -> bool:
    """Return whether `error` is a transient failure of storage or of the network."""
    if isinstance(error, HubUnavailableError | ConnectionError | TimeoutError):
        return True
    if not isinstance(error, OSError):
        return False
    return error.errno in _TRANSIENT_ERRNOS or bool(_TRANSIENT_S3_ERROR.search(str(error)))


def describe_error(error: BaseException) -> str:
    """Return one line with the type, message and source location of an unexpected `error`.

    An `InputError`, a `RunError` or an `OSError` names its own cause, and gives only its message.
    The traceback of another process is read from the error's notes.
    """
    if isinstance(error, InputError | RunError | OSError):
        return str(error)
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    stack = [*traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", ())]
    frames = [
        f"{path}:{line} in {name}" for path, line, name in _TRACEBACK_FRAME.findall("".join(stack))
    ]
    if not frames:
        return summary
    stedit_frames = [frame for frame in frames if "/stedit/" in frame]
    if stedit_frames and stedit_frames[-1] != frames[-1]:
        return f"{summary} (at {frames[-1]}, called from {stedit_frames[-1]})"
    return f"{summary} (at {frames[-1]})"
