"""A loopback S3 server (moto) that can simulate outages, reject writes and signal uploads."""

import logging
import time
from collections.abc import Iterable
from threading import Event, Thread
from typing import Any

import requests
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

_ERROR_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


class FlakyS3:
    def __init__(self, bucket: str) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.uploading = Event()
        self._port = 0
        self._rejected_writes: dict[str, int] = {}
        self._start_server()
        self.endpoint = f"http://127.0.0.1:{self._port}"
        requests.put(f"{self.endpoint}/{bucket}", timeout=60).raise_for_status()

    def simulate_outage(self, seconds: float) -> None:
        """Stop the server for `seconds`, then restart it on the same port."""
        self.stop()
        time.sleep(seconds)
        self._start_server()

    def reject_writes(self, key_part: str, status_code: int) -> None:
        """Answer with HTTP `status_code` to each write of a key that contains `key_part`."""
        self._rejected_writes[key_part] = status_code

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _start_server(self) -> None:
        self._server = make_server("127.0.0.1", self._port, self._handle_request, threaded=True)
        self._port = self._server.server_port
        Thread(target=self._server.serve_forever, daemon=True).start()

    def _handle_request(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        for key_part, status in self._rejected_writes.items():
            if environ["REQUEST_METHOD"] in ("PUT", "POST") and key_part in environ["PATH_INFO"]:
                Request(environ).get_data()
                body = f"<Error><Code>{_ERROR_CODES[status]}</Code></Error>"
                return Response(body, status, mimetype="application/xml")(environ, start_response)
        if environ["REQUEST_METHOD"] == "PUT" and "optim_states" in environ["PATH_INFO"]:
            self.uploading.set()
            time.sleep(0.3)  # Long enough for a kill to land within the upload.
        return self._moto(environ, start_response)
