"""Server settings: the model, access control and request limits."""

import os

from pydantic import PositiveInt

from stedit.errors import InputError
from stedit.storage.record import StrictModel

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


class ServerConfig(StrictModel):
    """The `args` of the application in a Serve config."""

    model: str = "best"
    store: str | None = None
    base: str | None = None
    public: bool = True
    """Whether other hosts can reach the server, in which case a token is required."""
    queue: PositiveInt = 128
    """The maximum number of in-flight requests. Further requests get HTTP 429."""
    batch: PositiveInt = 8
    """The maximum number of requests in one model batch."""

    def get_token(self) -> str | None:
        """Return `STEDIT_TOKEN` or None. Raise `InputError` if it is unset and `public` is true.

        It is read at the point of use, so that no config that Ray stores or displays contains it.
        """
        token = os.environ.get("STEDIT_TOKEN", "").strip() or None
        if self.public and token is None:
            raise InputError("set STEDIT_TOKEN on every node to serve on a non-loopback address")
        return token
