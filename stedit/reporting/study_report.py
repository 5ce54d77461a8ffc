"""A study's tables, plots and gallery, and their HTML, Markdown and CSV output."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from stedit.metrics.confidence_intervals import compute_mean_interval
from stedit.metrics.directions import DIRECTION_LEGEND, DIRECTIONS, format_with_direction
from stedit.reporting.templates import render_template
from stedit.runs.results import METRICS, Evaluation, EvaluationResult, ExampleEdit, format_metric
from stedit.storage.path import StoragePath

_DEFAULT_GALLERY_SIZE = 6
_MAX_DECIMALS = 6


class MetricValue(NamedTuple):
    """A metric's value, in a column that holds several metrics."""

    name: str
    value: float

    def __str__(self) -> str:
        return format_metric(self.name, self.value)


class Estimate(NamedTuple):
    """A metric's value and its 95% confidence interval, if there is one."""

    name: str
    value: float
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        value = format_metric(self.name, self.value)
        if not self.interval:
            return value
        low, high = (format_metric(self.name, bound) for bound in self.interval)
        return f"{value} [{low}, {high}]"


class Difference(Estimate):
    """An estimate of a difference, formatted with signs."""

    def __str__(self) -> str:
        decimals = len(format_metric(self.name, 0).partition(".")[2])
        # Add digits until no value rounds to zero: the signs of the bounds are the result.
        for number in filter(None, self.interval or [self.value]):
            required_decimals = -math.floor(math.log10(abs(number)))
            decimals = max(decimals, min(required_decimals, _MAX_DECIMALS))
        value = f"{self.value:+z.{decimals}f}"
        if not self.interval:
            return value
        low, high = self.interval
        return f"{value} [{low:+.{decimals}f}, {high:+.{decimals}f}]"


def compute_estimates(runs: Sequence[EvaluationResult]) -> dict[str, Estimate]:
    """Return the mean of each measured metric over `runs`, which has one result per seed.

    The intervals are over samples for one seed, and over seeds for several.
    """
    estimates = {}
    for name in METRICS:
        seed_values = [getattr(scores, name) for scores in runs]
        values = [value for value in seed_values if value is not None]
        if not values:
            continue
        seed_interval = compute_mean_interval(values, range(len(values)))
        if seed_interval and name not in ("ink_error", "psnr", "fid"):
            seed_interval = max(seed_interval[0], 0), min(seed_interval[1], 1)
        interval = seed_interval if len(runs) > 1 else runs[0].intervals.get(name)
        estimates[name] = Estimate(name, fmean(values), interval)
    return estimates


class Table(NamedTuple):
    """A report table. `name` is the stem of its CSV file."""

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """Each cell is a string, a number, a `MetricValue`, an `Estimate` or None."""
    note: str = ""

    @property
    def full_note(self) -> str:
        """Return the note, after the meaning of the header's arrows if it has any."""
        has_arrows = not DIRECTIONS.keys().isdisjoint(self.columns)
        return f"{DIRECTION_LEGEND} {self.note}".rstrip() if has_arrows else self.note

    def format_rows(self) -> list[list[str]]:
        """Return the header and the formatted rows, without empty columns after the first."""
        visible_columns = [
            (index, name)
            for index, name in enumerate(self.columns)
            if index == 0 or any(row[index] is not None for row in self.rows)
        ]
        header = [format_with_direction(name) for _, name in visible_columns]
        body = [
            [_format_cell(name, row[index]) for index, name in visible_columns] for row in self.rows
        ]
        return [header, *body]

    def get_raw_data(self) -> tuple[list[str], list[list[Any]]]:
        """Return the column names and raw rows. An `Estimate` becomes value, low and high."""
        columns: dict[str, list[Any]] = {}
        for index, name in enumerate(self.columns):
            cells = [row[index] for row in self.rows]
            columns[name] = [
                cell.value if isinstance(cell, Estimate | MetricValue) else cell for cell in cells
            ]
            if any(isinstance(cell, Estimate) for cell in cells):
                intervals = [getattr(cell, "interval", None) or (None, None) for cell in cells]
                columns[f"{name}_low"] = [low for low, _ in intervals]
                columns[f"{name}_high"] = [high for _, high in intervals]
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]

    def to_csv(self) -> str:
        columns, rows = self.get_raw_data()
        buffer = io.StringIO()
        csv.writer(buffer).writerows([list(map(_escape_formula, row)) for row in (columns, *rows)])
        return buffer.getvalue()

    def to_markdown(self) -> str:
        header, *rows = ([_escape_markdown(cell) for cell in row] for row in self.format_rows())
        table = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        lines = [
            f"## {_escape_markdown(self.title)}",
            "",
            *table,
            "",
            _escape_markdown(self.full_note),
        ]
        return "\n".join(lines).rstrip() + "\n"


def _format_cell(column: str, cell: Any) -> str:
    return format_metric(column, cell) if cell is None or isinstance(cell, float) else str(cell)


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and re.match(r"(?!-[\d.e-]+$)\s*[=+\-@]", cell)
    return f"'{cell}" if is_formula else cell


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<*`&]|\](?=\())", r"\\\1", " ".join(text.split()))


class Gallery(NamedTuple):
    """The same edits by each of several models."""

    examples_by_model: Mapping[str, Sequence[ExampleEdit]]
    limit: int = _DEFAULT_GALLERY_SIZE

    @classmethod
    def from_evaluations(
        cls, evaluations: Mapping[str, Evaluation | None], limit: int = _DEFAULT_GALLERY_SIZE
    ) -> Gallery:
        """Return the gallery of each model's examples, omitting models whose evaluation is None."""
        examples = {
            name: evaluation.examples for name, evaluation in evaluations.items() if evaluation
        }
        return cls(examples, limit)

    def list_edits(self) -> list[tuple[ExampleEdit, ...]]:
        """Return up to `limit` edits, each as a tuple with one example per model."""
        return list(zip(*self.examples_by_model.values(), strict=False))[: self.limit]


class StudyReport(NamedTuple):
    study: str
    tables: Sequence[Table]
    plots: Mapping[str, bytes]
    """PNG files."""
    gallery: Gallery
    notices: Sequence[str] = ()
    """Preformatted text above the tables, such as the commands that would complete them."""

    def write_files(self, directory: StoragePath) -> StoragePath:
        """Write the CSV, PNG, Markdown and HTML files, and return the HTML report's path."""
        for table in self.tables:
            (directory / f"{table.name}.csv").write_bytes(table.to_csv().encode("utf-8-sig"))
        for name, png in self.plots.items():
            (directory / f"{name}.png").write_bytes(png)
        markdown = "\n".join(table.to_markdown() for table in self.tables)
        (directory / "tables.md").write_bytes(markdown.encode())
        html_path = directory / "report.html"
        html_path.write_bytes(render_template("study.html.j2", name=self.study, report=self))
        return html_path
