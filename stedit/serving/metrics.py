"""The server's Prometheus metrics."""

import time
from asyncio import CancelledError
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CLIENT_CLOSED_REQUEST = 499


class ServerMetrics:
    """One server's Prometheus collectors, in their own registry."""

    def __init__(self, get_in_flight_count: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "stedit", "registry": self.registry}
        self.requests = Counter("requests", "Completed requests.", ["route", "status"], **common)
        self.request_seconds = Histogram(
            "request_seconds",
            "Request duration in seconds.",
            ["route"],
            buckets=[0.025 * 2**n for n in range(13)],
            **common,
        )
        self.batch_size = Histogram(
            "batch_requests", "Requests in an edit's batch.", buckets=[1, 2, 4, 8, 16], **common
        )
        in_flight = Gauge("requests_in_hand", "Requests that are running or queued.", **common)
        in_flight.set_function(get_in_flight_count)
        self.replicas = Gauge("replicas", "Running replicas of the model.", **common)
        self.swaps = Gauge("model_swaps", "Model swaps since the server started.", **common)
        self.problems = Gauge(
            "model_problems", "Higher-priority models that failed to load.", **common
        )
        self.model = Info("model", "The active model.", **common)


class MetricsMiddleware:
    """ASGI middleware that records each HTTP request's route, status and duration."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        except CancelledError:
            status = _CLIENT_CLOSED_REQUEST
            raise
        finally:
            if scope["type"] == "http":
                # Label with the route, because raw paths have unbounded cardinality.
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, status).inc()
                self._metrics.request_seconds.labels(route).observe(time.monotonic() - start_time)
