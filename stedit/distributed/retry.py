"""Restarting workers after a transient failure, such as a lost node or an unreachable store."""

import time
import traceback
from collections.abc import Callable

from stedit.console import logger
from stedit.distributed.failures import is_transient_failure
from stedit.errors import RunError, describe_error
from stedit.storage.retry import retry_storage_operation

MAX_ATTEMPTS_WITHOUT_PROGRESS = 4


def run_with_restarts[Result](
    attempt: Callable[[int], Result], get_saved_step: Callable[[], int], description: str
) -> Result:
    """Call `attempt` with the number of failures so far, until it returns.

    Raises:
        RunError: After `MAX_ATTEMPTS_WITHOUT_PROGRESS` consecutive transient failures during
            which `get_saved_step` did not increase. Any other error is raised at once.
    """
    failure_count = 0
    stalled_count = 0
    saved_step = retry_storage_operation(get_saved_step)
    while True:
        try:
            return attempt(failure_count)
        except Exception as error:
            if not is_transient_failure(error):
                raise
            traceback.print_exception(error)
            reason = describe_error(error)
            previous_step = saved_step
            saved_step = retry_storage_operation(get_saved_step)
            failure_count += 1
            stalled_count = 0 if saved_step > previous_step else stalled_count + 1
            if stalled_count == MAX_ATTEMPTS_WITHOUT_PROGRESS:
                raise RunError(
                    f"{description} failed {stalled_count} times without progress beyond step "
                    f"{saved_step}. Last error: {reason}\nRepeat the command to resume."
                ) from error
            logger.warning(f"{description} was interrupted by {reason}\nRestarting its workers.")
            backoff_seconds = 5 * (stalled_count - 1) ** 2 if stalled_count else 0
            time.sleep(backoff_seconds)
