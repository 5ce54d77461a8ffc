"""A timeout for library calls that have none."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread


class BackgroundCall[Result]:
    """A call of `function` in a daemon thread. An executor's thread would block process exit."""

    def __init__(self, name: str, function: Callable[[], Result]) -> None:
        self._name = name
        self._future = Future[Result]()
        Thread(target=self._run_function, args=[function], name=name, daemon=True).start()

    def is_running(self) -> bool:
        return not self._future.done()

    def get_result(self, timeout_seconds: float) -> Result:
        """Return the result or raise the call's error. A `TimeoutError` does not stop the call."""
        if wait([self._future], timeout_seconds).not_done:
            raise TimeoutError(f"{self._name} did not return within {timeout_seconds:.0f} s")
        return self._future.result()

    def _run_function(self, function: Callable[[], Result]) -> None:
        try:
            self._future.set_result(function())
        except Exception as error:
            self._future.set_exception(error)
        except SystemExit as error:  # wandb.teardown exits if its service process failed.
            self._future.set_exception(RuntimeError(f"{self._name} exited with {error.code}"))
