"""Authentication and request limits, checked before a request's body is read."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.types import Message

from stedit.serving.settings import LOOPBACK_HOSTS

MAX_REQUEST_BYTES = 256 << 20
_UPLOAD_TIMEOUT_SECONDS = 30
_MAX_IN_FLIGHT_BYTES = 4 * MAX_REQUEST_BYTES


class AdmissionController:
    """Access checks, and limits on the number of in-flight requests and their total body size."""

    def __init__(self, token: str | None, max_in_flight: int) -> None:
        self._token = token
        self._max_in_flight = max_in_flight
        self._in_flight_bytes = 0
        self.in_flight_count = 0

    async def check_origin(self, request: Request) -> None:
        """Raise HTTP 403 if there is no token and the Host or Origin header is not loopback."""
        # A page on another site can reach loopback through its visitor's browser.
        host_url = f"//{request.headers.get('host')}"
        origin_url = request.headers.get("origin", "//localhost")
        if self._token is None and not (_is_loopback(host_url) and _is_loopback(origin_url)):
            message = "STEDIT_TOKEN is not set, so the Host and Origin headers must be loopback"
            raise HTTPException(403, message)

    async def check_token(self, request: Request) -> None:
        """Raise HTTP 401 if the server has a token and `request` lacks it as a bearer token."""
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        token = credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._token and not secrets.compare_digest(token, self._token.encode()):
            message = "send the server's token as `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    @contextmanager
    def admit_request(self, request: Request) -> Iterator[Request]:
        """Count `request` as in flight, and yield a copy that enforces the upload limits.

        Bytes are counted on arrival, so a stalled upload reserves no capacity. Raise HTTP 408, 411,
        413 or 429 if a limit is violated.
        """
        headers = request.headers
        if not headers.get("content-length", "").isdecimal() or "transfer-encoding" in headers:
            raise HTTPException(411, "send a Content-Length header and no Transfer-Encoding header")
        if int(headers["content-length"]) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"the request body exceeds {MAX_REQUEST_BYTES >> 20} MiB")
        busy_error = HTTPException(429, "the server is busy: try again", {"Retry-After": "1"})
        if self.in_flight_count >= self._max_in_flight:
            raise busy_error
        received_bytes = 0

        async def receive() -> Message:
            nonlocal received_bytes
            try:
                message = await asyncio.wait_for(request.receive(), _UPLOAD_TIMEOUT_SECONDS)
            except TimeoutError:
                detail = f"the upload stalled for {_UPLOAD_TIMEOUT_SECONDS} s"
                raise HTTPException(408, detail) from None
            chunk_bytes = len(message.get("body", b""))
            received_bytes += chunk_bytes
            self._in_flight_bytes += chunk_bytes
            if self._in_flight_bytes > _MAX_IN_FLIGHT_BYTES:
                raise busy_error
            return message

        self.in_flight_count += 1
        try:
            yield Request(request.scope, receive)
        finally:
            self.in_flight_count -= 1
            self._in_flight_bytes -= received_bytes


def _is_loopback(url: str) -> bool:
    try:
        return urlsplit(url).hostname in LOOPBACK_HOSTS
    except ValueError:
        return False
