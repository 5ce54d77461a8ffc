"""The `stedit` logger, and progress output: a bar in a terminal, else periodic log lines."""

import functools
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger("stedit")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL_SECONDS = 30


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(escape_control_characters(self.format(record)))


@functools.cache
def log_to_console() -> None:
    """Print stedit's messages of level INFO and above on stderr, below any progress bar."""
    logger.addHandler(_ConsoleHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


@functools.cache
def warn_once(message: str) -> None:
    """Log `message` the first time that this process reports it."""
    logger.warning(escape_control_characters(message))


def escape_control_characters(text: str) -> str:
    """Escape control characters except newline, so that user data cannot control the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)


@contextmanager
def track_progress(label: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Show progress, and yield a function that takes the completed count and a short note."""
    bar = Progress(
        TextColumn("{task.description:<10}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(label, total=total, note="starting")
    start_time = last_log_time = time.monotonic()
    line = label

    def update_progress(completed: int, note: str) -> None:
        nonlocal last_log_time, line
        bar.update(task, completed=completed, note=note)
        count = f"{completed}/{total}" if total else str(completed)
        line = f"{label:<10} {count}  {note}".rstrip()
        is_log_due = time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
        if bar.disable and completed != total and is_log_due:
            last_log_time = time.monotonic()
            logger.info(line)

    with bar:
        yield update_progress
    logger.info(f"{line}  ({time.monotonic() - start_time:.0f} s)")


@contextmanager
def redirect_output(log_file: Path) -> Iterator[None]:
    """Send all output except `console`'s to `log_file`, including C++ and subprocess output."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with (
        log_file.open("a") as file,
        _duplicate_descriptor(1) as stdout,
        _duplicate_descriptor(2) as stderr,
    ):
        _replace_descriptors(file.fileno(), file.fileno())
        console.file = stderr
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # The file is read while it is written.
        try:
            yield
        finally:
            console.file = None  # type: ignore[assignment]  # Use sys.stderr again.
            _replace_descriptors(stdout.fileno(), stderr.fileno())


def _duplicate_descriptor(descriptor: int) -> TextIO:
    return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace")


def _replace_descriptors(stdout: int, stderr: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
