"""Polling of the store, to serve the most preferred model that loads."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from stedit.serving.model_selection import ModelSelector, ServedModel

_POLL_SECONDS = 2
_RETRY_SECONDS = 4
_logger = logging.getLogger(__name__)


class ModelWatcher:
    """The tracker of the active model. `load` must load a model on every replica, or raise."""

    def __init__(
        self, selector: ModelSelector, load: Callable[[ServedModel], Awaitable[None]]
    ) -> None:
        self._selector = selector
        self._load = load
        self._refresh_lock = asyncio.Lock()
        self._failures: dict[str, tuple[float, str]] = {}
        self.current: ServedModel | None = None
        self.problems: list[str] = []
        """The reasons why no more preferred model is active."""
        self.swap_count = 0

    async def poll_store(self) -> None:
        """Call `refresh_model` periodically until canceled."""
        delay_seconds = 0.0
        while True:
            await asyncio.sleep(max(_POLL_SECONDS, delay_seconds))
            delay_seconds = 20 * await self.refresh_model()  # Ranking a large S3 store is slow.

    async def refresh_model(self, unavailable: ServedModel | None = None) -> float:
        """Activate the most preferred model that loads, and update `problems`.

        The active model is retained if reloading it fails, unless it is `unavailable` and another
        model loads. Return the duration of the store query in seconds, capped at 3.
        """
        async with self._refresh_lock:
            start_time = time.monotonic()
            problems = []
            try:
                names = await asyncio.to_thread(self._selector.list_model_names)
                if not names:
                    problems.append("the store contains no model")
            except Exception as error:
                names = []
                problems.append(f"the store cannot be read: {error}")
            query_seconds = time.monotonic() - start_time
            for name in names:
                problem = await self._try_load(name)
                if problem is None:
                    break
                problems.append(f"{name} failed to load: {problem}")
                # Replicas that have loaded it keep serving it, even if its files are unreadable.
                if self.current and self.current.name == name and self.current is not unavailable:
                    break
            for problem in set(problems) - set(self.problems):
                _logger.warning(problem)
            self.problems = problems
            return min(query_seconds, 3)

    async def replace_failed_model(self, served: ServedModel, reason: str) -> None:
        """Try to replace the active model `served`, which a replica failed to load for `reason`."""
        if self.current is served:
            self._failures[served.name] = time.monotonic() + _RETRY_SECONDS, reason
            await self.refresh_model(served)

    async def _try_load(self, name: str) -> str | None:
        """Activate the model `name` and return None, or return the reason why it does not load."""
        start_time = time.monotonic()
        retry_at, reason = self._failures.get(name, (0, ""))
        if reason and start_time < retry_at:
            return reason
        try:
            served = await asyncio.to_thread(self._selector.resolve_model, name)
            is_active = self.current is not None and served[:3] == self.current[:3]  # Not `since`.
            if reason or not is_active:
                await self._load(served)
                if self.current is not None:
                    self.swap_count += 1
                self.current = served._replace(activation_time_ns=time.time_ns())
        except Exception as error:  # After any error, the current model stays active.
            # Back off in proportion to the duration of the failed attempt.
            delay_seconds = max(_RETRY_SECONDS, 20 * (time.monotonic() - start_time))
            reason = str(error) or type(error).__name__
            self._failures[name] = start_time + delay_seconds, reason
            return reason
        self._failures.pop(name, None)
        return None
