"""Retrying a storage operation after a transient error."""

import time
from collections.abc import Callable

from stedit.console import logger
from stedit.errors import is_retryable

RECOVERY_TIMEOUT_MINUTES = 15
"""How long a run waits for its store or a lost node."""
_RETRY_INTERVAL_SECONDS = 10


def retry_storage_operation[Result](
    operation: Callable[[], Result], timeout_minutes: float = RECOVERY_TIMEOUT_MINUTES
) -> Result:
    """Call `operation` until it succeeds. Raise at once if its error is not transient."""
    deadline = time.monotonic() + 60 * timeout_minutes
    while True:
        try:
            return operation()
        except OSError as error:
            if not is_retryable(error) or time.monotonic() > deadline:
                raise
            logger.warning(
                f"Storage operation failed, retrying in {_RETRY_INTERVAL_SECONDS} s: {error}"
            )
            time.sleep(_RETRY_INTERVAL_SECONDS)
