"""Helpers that format and print a command's result."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import filesize

from stedit.console import escape_control_characters

if TYPE_CHECKING:
    from stedit.reporting.study_report import Table


def print_result(result: Mapping[str, Any], as_json: bool, *lines: str) -> None:
    """Print `result` as JSON if `as_json`, else `lines` with control characters escaped."""
    print(json.dumps(result) if as_json else escape_control_characters("\n".join(lines)))


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def format_section(title: str, lines: Sequence[str]) -> list[str]:
    """Return an empty line, `title` and the indented `lines`; nothing if there are no `lines`."""
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def format_size(size_bytes: int) -> str:
    return filesize.decimal(size_bytes)


def format_tables(tables: Sequence[Table]) -> list[str]:
    return [
        line for table in tables for line in (table.title, *align_columns(table.format_rows()), "")
    ]


def format_next_command(command: str, store: str | None) -> str:
    """Return the hint that suggests `command`, with `--store` if `store` is given."""
    store_option = f" --store {shlex.quote(store)}" if store else ""
    return f"Next: stedit {command}{store_option}"
