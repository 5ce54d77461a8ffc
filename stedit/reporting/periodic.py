"""Periodic calls of a function in a background thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread


@contextmanager
def call_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` every `interval_seconds` during the context, and once more on exit."""
    stopped = Event()

    def call_until_stopped() -> None:
        while not stopped.wait(interval_seconds):
            function()

    thread = Thread(target=call_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        function()
