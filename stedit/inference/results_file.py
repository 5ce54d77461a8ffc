"""A batch's results.jsonl, which is kept current while the batch runs.

A worker writes each outcome to a journal file of its own, because the driver receives outcomes
only when a whole task ends. The driver appends them to a local results.jsonl; S3 cannot append.
At the start and the end of a batch, all rows are compacted to one for each output.
"""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from stedit.errors import InputError
from stedit.inference.batch import BatchOutcome
from stedit.storage.path import StoragePath, compute_checksum

_JOURNAL_DIRECTORY = ".results-journal"
_ROW_PREFIX = b'{"image": "'
_IO_THREADS = 16


def write_journal_entry(output_directory: StoragePath, outcome: BatchOutcome) -> None:
    """Store `outcome` until the driver has it in results.jsonl. Any process may call this."""
    if outcome.status != "kept":
        _get_journal_file(output_directory, outcome).write_bytes(_encode_rows([outcome]))


class ResultsFile:
    """The driver's context manager for results.jsonl. It compacts on entry and on any exit."""

    def __init__(self, output_directory: StoragePath, overwrite: bool) -> None:
        """Raise `InputError` if `batch` did not write the existing file, unless `overwrite`."""
        self.file = output_directory / "results.jsonl"
        self._output_directory = output_directory
        self._overwrite = overwrite
        self._earlier_rows = self._read_rows()
        self._new_rows: dict[str, BatchOutcome] = {}

    def __enter__(self) -> Self:
        self._earlier_rows = self._compact_rows()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._compact_rows()
            return
        # On a full disk the journal remains for the next batch, and the first error is reported.
        with suppress(OSError):
            self._compact_rows()

    def add_outcome(self, outcome: BatchOutcome) -> None:
        """Record `outcome`. A `kept` output retains the edit reports of its earlier row."""
        earlier_row = self._earlier_rows.get(outcome.out)
        if outcome.status == "kept" and earlier_row:
            self._new_rows[outcome.out] = outcome._replace(edits=earlier_row.edits)
            return
        self._new_rows[outcome.out] = outcome
        if self.file.is_local:
            with Path(self.file.path).open("ab") as stream:
                stream.write(_encode_rows([outcome]))
            _delete_file(_get_journal_file(self._output_directory, outcome))

    def _read_rows(self) -> dict[str, BatchOutcome]:
        """Return the last row of each output."""
        lines = self.file.read_bytes().split(b"\n") if self.file.exists() else []
        rows = {}
        for line_number, line in enumerate(lines, 1):
            if row := _decode_row(line):
                rows[row.out] = row
                continue
            is_truncated = line_number == len(lines) and _is_truncated_row(line)
            if line.strip() and not is_truncated and not self._overwrite:
                raise InputError(
                    f"{self.file} exists, and batch did not write its line {line_number}: pass "
                    "a different --out, or add --overwrite"
                )
        return rows

    def _compact_rows(self) -> dict[str, BatchOutcome]:
        """Merge the file, the journal and the new rows into the file, and return its rows."""
        rows = self._read_rows()  # Another batch may have added rows meanwhile.
        journal = self._output_directory / _JOURNAL_DIRECTORY
        journal_files = journal.list_files() if journal.exists() else []
        received_files = {
            _get_journal_file(self._output_directory, row) for row in self._new_rows.values()
        }
        unread_files = [file for file in journal_files if file not in received_files]
        with ThreadPoolExecutor(_IO_THREADS) as pool:
            journal_rows = filter(None, pool.map(_read_journal_entry, unread_files))
            for row in (*self._new_rows.values(), *journal_rows):
                rows.pop(row.out, None)  # Reinsert, so that rows follow the table's order.
                rows[row.out] = row
            self.file.write_bytes(_encode_rows(rows.values()))
            list(pool.map(_delete_file, journal_files))
        if journal.exists() and not journal.list_files():
            journal.delete()
        return rows


def _get_journal_file(output_directory: StoragePath, outcome: BatchOutcome) -> StoragePath:
    return output_directory / _JOURNAL_DIRECTORY / f"{compute_checksum(outcome.out.encode())}.json"


def _read_journal_entry(file: StoragePath) -> BatchOutcome | None:
    try:
        return _decode_row(file.read_bytes())
    except FileNotFoundError:  # Another batch in the same directory has merged it.
        return None


def _delete_file(file: StoragePath) -> None:
    with suppress(FileNotFoundError):
        file.filesystem.delete_file(file.path)


def _encode_rows(rows: Iterable[BatchOutcome]) -> bytes:
    return "".join(json.dumps(row._asdict()) + "\n" for row in rows).encode()


def _decode_row(line: bytes) -> BatchOutcome | None:
    """Return None unless `line` has exactly the keys that `_encode_rows` writes."""
    try:
        fields = json.loads(line)
    except ValueError:
        return None
    if not isinstance(fields, dict) or fields.keys() != set(BatchOutcome._fields):
        return None
    return BatchOutcome(**fields) if isinstance(fields["out"], str) else None


def _is_truncated_row(line: bytes) -> bool:
    """Return whether `line` is the start of a row, as left by an append to a full disk."""
    with suppress(ValueError):
        json.loads(line)
        return False
    return line.startswith(_ROW_PREFIX) or _ROW_PREFIX.startswith(line)
