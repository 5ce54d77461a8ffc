"""Readers for rows with named columns: spreadsheet CSV, JSON, JSON Lines and Parquet."""

import csv
import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stedit.data.readers.files import IMAGE_SUFFIXES, load_json, open_text, read_numbered_lines
from stedit.data.readers.statistics import IngestStatistics
from stedit.errors import InputError
from stedit.storage.path import StoragePath

type Row = dict[str, Any]
TABLES = "*.jsonl or *.csv or *.tsv or *.parquet"
_MAX_HEADER_LINE = 10
_IMAGE_SUFFIX = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)), re.IGNORECASE)
csv.field_size_limit(1 << 26)  # One cell may contain all the regions of an image.


def read_table_rows(
    file: StoragePath,
    required_columns: Collection[str],
    stats: IngestStatistics,
    fill_value: str | None = "",
) -> Iterator[tuple[str, Row]]:
    """Yield the location and cells of each row of `file`, with snake_case column names.

    In a CSV file, `required_columns` identify the header, and `fill_value` pads short rows.
    """
    match file.name.lower().rpartition(".")[2]:
        case "json":
            for number, row in enumerate(load_json(file, list), 1):
                location = f"{file}, item {number}"
                with stats.catch_row_errors(location):
                    yield location, _normalize_row(row)
        case "jsonl" | "ndjson":
            for location, line in read_numbered_lines(file):
                with stats.catch_row_errors(location):
                    yield location, _normalize_row(json.loads(line))
        case "parquet":
            yield from _read_parquet_rows(file)
        case _:
            yield from _read_csv_rows(file, required_columns, stats, fill_value)


def _normalize_column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _normalize_row(row: Mapping[str, Any]) -> Row:
    return {_normalize_column(name): value for name, value in row.items()}


def _read_parquet_rows(file: StoragePath) -> Iterator[tuple[str, Row]]:
    try:
        with pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet:
            rows = (row for batch in parquet.iter_batches(32) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{file}, row {number}", _normalize_row(row)
    except pa.ArrowInvalid as error:
        raise InputError(f"{file}: not a Parquet file ({error})") from None


def _read_csv_rows(
    file: StoragePath,
    required_columns: Collection[str],
    stats: IngestStatistics,
    fill_value: str | None,
) -> Iterator[tuple[str, Row]]:
    with open_text(file) as lines:
        header_line, delimiter, header = _find_header(
            file, islice(lines, _MAX_HEADER_LINE), required_columns
        )
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            location = f"{file}, line {header_line + reader.line_num + 1}"
            try:
                cells = next(reader)
                if any(_contains_rows(cell, delimiter, len(header)) for cell in cells):
                    raise csv.Error("one cell contains several rows")
            except StopIteration:
                return
            except csv.Error as error:
                # An unmatched quote merges the following rows, so skipping would lose them too.
                raise InputError(
                    f"{location}: a quote is not closed or not doubled ({error})"
                ) from None
            if not any(map(str.strip, cells)) or list(map(_normalize_column, cells)) == header:
                continue
            with stats.catch_row_errors(location):
                if any(map(str.strip, cells[len(header) :])):
                    raise ValueError(
                        f"has more cells than the header: quote cells that contain {delimiter!r}"
                    )
                padded_cells = [*cells, *[fill_value] * len(header)]
                yield location, dict(zip(header, padded_cells, strict=False))


def _contains_rows(cell: str, delimiter: str, column_count: int) -> bool:
    """Return whether the text after the first line of `cell` looks like table rows."""
    remainder = cell.partition("\n")[2]
    has_row_delimiters = remainder.count(delimiter) >= column_count - 1 > 1
    return has_row_delimiters and _IMAGE_SUFFIX.search(remainder) is not None


def _find_header(
    file: StoragePath, lines: Iterator[str], required_columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and columns of the header, which may follow a title."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(_normalize_column, cells))
            if set(required_columns) <= set(header):
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{file}, line {number}: duplicate column {repeated[0]!r}")
                return number, delimiter, header
    raise InputError(f"{file}: has no header with the columns {' and '.join(required_columns)}")
