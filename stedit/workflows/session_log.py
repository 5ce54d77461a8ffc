"""A session's log file: stedit's messages in it, its copy in the store, and its mirror."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from threading import Lock

from stedit.console import console, escape_control_characters, logger
from stedit.reporting.periodic import call_periodically
from stedit.storage.path import StoragePath

_UPLOAD_INTERVAL_SECONDS = 30
_MIRROR_INTERVAL_SECONDS = 0.5
_MESSAGE_MARKER = "[stedit] "
"""The start of each line of stedit's own messages, which the mirror omits."""
_COLOR_SEQUENCE = re.compile(r"\x1b\[[\d;]*m")


class SessionLog(logging.Handler):
    """A handler that appends to the local `file`, which an S3 `store` gets a copy of."""

    def __init__(self, store: StoragePath, file: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.file = file
        self.stored_file = store / "logs" / file.name
        self._upload_lock = Lock()
        self._uploaded_size = 0
        self._mirrored_size = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.append_text(self.format(record))

    def append_text(self, text: str) -> None:
        """Append `text` to the file without mirroring it. A full disk loses only the text."""
        lines = escape_control_characters(text).splitlines()
        with suppress(OSError), self.file.open("a", errors="backslashreplace") as file:
            file.writelines(f"{_MESSAGE_MARKER}{line}\n" for line in lines)

    @contextmanager
    def record_messages(self) -> Iterator[None]:
        """Append stedit's messages to the file, and upload it periodically and on exit."""
        uploads = call_periodically(self.upload_file, _UPLOAD_INTERVAL_SECONDS)
        # Any handler disables logging's default of printing warnings, so that is added too.
        handlers = [self] if logger.hasHandlers() else [self, logging.lastResort]
        for handler in filter(None, handlers):
            logger.addHandler(handler)
        try:
            with uploads:
                yield
        finally:
            for handler in filter(None, handlers):
                logger.removeHandler(handler)

    def mirror_output(self) -> AbstractContextManager[None]:
        """Return a context in which the libraries' lines in the file also reach the console."""
        return call_periodically(self._print_new_lines, _MIRROR_INTERVAL_SECONDS)

    def upload_file(self) -> None:
        """Copy the file to an S3 store if it has grown. A failure is only a warning."""
        if self.stored_file.is_local:
            return
        with self._upload_lock:
            try:
                if self.file.stat().st_size > self._uploaded_size:
                    data = self.file.read_bytes()
                    self.stored_file.write_bytes(data)
                    self._uploaded_size = len(data)
            except OSError as error:
                logger.warning(f"Cannot copy the log {self.file} to the store: {error}")

    def _print_new_lines(self) -> None:
        with suppress(OSError), self.file.open("rb") as file:
            file.seek(self._mirrored_size)
            for raw_line in file:
                if not raw_line.endswith(b"\n"):
                    break
                self._mirrored_size += len(raw_line)
                line = _COLOR_SEQUENCE.sub("", raw_line.decode(errors="backslashreplace"))
                if not line.startswith(_MESSAGE_MARKER):
                    console.print(escape_control_characters(line.rstrip().expandtabs()))
