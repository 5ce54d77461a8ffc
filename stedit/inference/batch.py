"""Batch editing: parsing a manifest into jobs, and running one job."""

import errno
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from io import BytesIO
from typing import Any, NamedTuple

from stedit.data.readers.files import get_stem, resolve_image_paths
from stedit.data.readers.statistics import IngestStatistics, Problem
from stedit.data.readers.tables import Row, read_table_rows
from stedit.errors import InputError, describe_error
from stedit.imaging.saving import encode_image, get_image_format
from stedit.inference.edit_spec import FILES, MAX_EDITS, Change, Options, validate_fields
from stedit.inference.request import Request
from stedit.inference.result import XMP_CREATOR_ATTRIBUTE, EditedImage, EditReport
from stedit.storage.path import StoragePath, compute_checksum
from stedit.storage.record import compute_hash

_BOX_COLUMNS = ("x0", "y0", "x1", "y1")
_INDEX_COLUMN = re.compile(r"|_index_level_\d+_|unnamed:_0")
"""Matches the names of the index columns that pandas writes."""
_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class ModelLoadError(InputError):
    """The model does not load, so no job can succeed."""


@dataclass(frozen=True)
class BatchJob:
    """The manifest rows that produce one output file."""

    location: str
    """The location of the job's first row in the manifest, for error messages."""
    image: StoragePath
    output_file: StoragePath
    changes: list[Change] = field(default_factory=list)
    """Their image fields are URIs."""


class BatchOutcome(NamedTuple):
    """The result of one job, and one row of results.jsonl."""

    image: str
    out: str
    status: str
    """`edited`, `kept` (the output was up to date) or `failed`."""
    edits: list[EditReport] | None = None
    error: str | None = None


def read_jobs(manifest: StoragePath, output_directory: StoragePath) -> list[BatchJob]:
    """Parse `manifest` into one job per output file in `output_directory`.

    Any invalid row raises `InputError` for the whole manifest, because a rerun costs nothing yet.
    """
    if not manifest.is_file():
        raise InputError(f"{manifest}: no such file")
    statistics = IngestStatistics()
    jobs: dict[StoragePath, BatchJob] = {}
    rows = read_table_rows(manifest, ("image", "text"), statistics, fill_value=None)
    for location, row in rows:
        with statistics.catch_row_errors(location):
            image, name, change = _parse_row(row, manifest.parent)
            output_file = (output_directory / name).normalize()
            job = jobs.setdefault(output_file, BatchJob(location, image, output_file))
            if job.image != image:
                raise InputError(
                    f"{job.location} also writes {name}: set a different name in the column 'out'"
                )
            if len(job.changes) == MAX_EDITS:
                raise InputError(f"too many edits for {name}; the limit is {MAX_EDITS}")
            job.changes.append(change)
    _raise_for_problems(statistics.skipped)
    if not jobs:
        raise InputError(f"{manifest}: has no rows")
    return list(jobs.values())


def iterate_input_files(jobs: Iterable[BatchJob]) -> Iterator[StoragePath]:
    """Yield every file that `jobs` read: source images, masks, style images and glyph images."""
    for job in jobs:
        uris = (getattr(change, name) for change in job.changes for name in FILES)
        yield from (job.image, *map(StoragePath.parse, filter(None, uris)))


def _raise_for_problems(problems: list[Problem]) -> None:
    if problems:
        suffix = f" ({len(problems) - 1} more rows are invalid)" if len(problems) > 1 else ""
        raise InputError(f"{problems[0]}{suffix}")


def _parse_row(row: Row, manifest_directory: StoragePath) -> tuple[StoragePath, str, Change]:
    """Return the row's source image, its output's relative path and its edit."""
    cells = _clean_cells(row)
    image_path = cells.pop("image")
    [image] = resolve_image_paths(image_path, manifest_directory)
    name = _normalize_path(cells.pop("out", _get_default_output_name(image_path, image)))
    if name.startswith(("/", "../", "s3:")):
        raise InputError(f"out {name!r} must be a relative path within the output directory")
    get_image_format(name)  # Raises for an unsupported extension.
    change = validate_fields(Change, cells)
    change = change.with_files(lambda path: resolve_image_paths(path, manifest_directory)[0].uri)
    return image, name, change


def _clean_cells(row: Row) -> dict[str, Any]:
    """Drop index columns and empty cells other than `text`, and merge x0,y0,x1,y1 into `box`."""
    cells: dict[str, Any] = {}
    for name, raw_value in row.items():
        value = raw_value.strip() if isinstance(raw_value, str) else raw_value
        is_empty = value is None or (value == "" and name != "text")
        if not is_empty and not _INDEX_COLUMN.fullmatch(name):
            cells[name] = value
    if "box" not in cells and set(_BOX_COLUMNS) <= set(cells):
        cells["box"] = [cells.pop(name) for name in _BOX_COLUMNS]
    return cells


def _get_default_output_name(image_path: str, image: StoragePath) -> str:
    """Return `image_path` as a PNG's path, or only its name if it leaves the manifest directory."""
    path = _normalize_path(image_path)
    if path.startswith(("/", "..", "s3:")):
        path = image.name
    return f"{get_stem(path)}.png"


def _normalize_path(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def run_job(
    job: BatchJob,
    execute: Callable[[Request], EditedImage],
    model_id: str,
    options: Options,
    overwrite: bool,
) -> BatchOutcome:
    """Run `job` with `execute`, write its output and return the outcome.

    Unless `overwrite`, an existing output is kept if it has the same `model_id`, files, edits and
    options. An error becomes a `failed` outcome, unless it would recur in every job: a model that
    does not load, or a full or read-only disk.
    """
    paths = str(job.image), str(job.output_file)
    try:
        files = {str(file): _read_file(file) for file in iterate_input_files([job])}
        key = compute_hash(
            [version("stedit"), model_id, options.model_dump()]
            + [change.model_dump() for change in job.changes]
            + [compute_checksum(file.getvalue()) for file in files.values()]
        )
        if job.output_file.exists() and not overwrite:
            existing_bytes = job.output_file.read_bytes()
            if XMP_CREATOR_ATTRIBUTE.encode() not in existing_bytes:
                raise InputError(
                    f"{job.output_file} exists, and stedit did not write it: add --overwrite"
                )
            if EditedImage.format_job_key(key) in existing_bytes:
                return BatchOutcome(*paths, "kept")
        changes = [change.with_files(files.__getitem__) for change in job.changes]
        image = execute(Request.from_changes(files[str(job.image)], changes, options))
        job.output_file.write_bytes(encode_image(image.set_job_key(key), job.output_file.name))
    except ModelLoadError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _FATAL_ERRNOS:
            raise
        return BatchOutcome(*paths, "failed", error=f"{job.location}: {describe_error(error)}")
    return BatchOutcome(*paths, "edited", image.edits)


def _read_file(file: StoragePath) -> BytesIO:
    if not file.is_file():
        raise InputError(f"{file}: no such file")
    data = BytesIO(file.read_bytes())
    data.name = str(file)
    return data
