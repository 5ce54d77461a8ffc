"""The `runs` command, which lists or compares a store's runs."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from stedit.cli.options import Json, Store
from stedit.cli.terminal import align_columns, format_next_command, format_tables, print_result

if TYPE_CHECKING:
    from stedit.runs.history import ValidationLog
    from stedit.runs.results import MetricValues
    from stedit.workflows.runs import RunComparison, RunListing, RunSummary

_METRIC_NAMES = ("accuracy", "copy_rate", "ink_error", "style_match", "score")
_MAX_PRINTED_COMPARISONS = 10


def show_runs(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[RUN]...",
            help="Compare these with the first: runs, RUN@STEP, best, copy, overlay, models, or "
            "directories scored with evaluate --images.",
        ),
    ] = None,
    studies: Annotated[
        bool, Option("--studies", help="Include study runs, and rank all runs by stored scores.")
    ] = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """List all runs with their progress and validation scores, or compare the named ones."""
    from stedit.workflows.runs import compare_runs, list_runs

    if names:
        _print_comparison(compare_runs(*names, store=store), as_json)
        return
    listing = list_runs(studies=studies, store=store)
    lines = _format_listing(listing, studies)
    if not lines:
        lines = [f"No runs in {listing.store}.", format_next_command("quickstart", store)]
    print_result(_dump_listing(listing), as_json, *lines)


def _dump_listing(listing: RunListing) -> dict[str, Any]:
    comparisons = [
        comparison.model_dump(mode="json") | {"promoted": comparison.is_promoted}
        for comparison in listing.comparisons
    ]
    return {
        "runs": list(map(_dump_run, listing.runs)),
        "best": listing.best,
        "comparisons": comparisons,
        "unreadable": listing.unreadable,
    }


def _format_listing(listing: RunListing, studies: bool) -> list[str]:
    from stedit.metrics.directions import format_with_direction

    metric_headers = map(format_with_direction, _METRIC_NAMES)
    header = ["run", "recipe", "phase", "steps", "validated on", *metric_headers, "", ""]
    visible_runs = []
    hidden_counts = Counter[str | None]()
    for run in listing.runs:
        if studies or run.competes or run.state == "running":
            visible_runs.append(run)
        else:
            hidden_counts[run.study] += 1
    rows = [_format_run(run, listing.best) for run in visible_runs]
    lines = align_columns([header, *rows]) if rows else []
    if any(run.latest_validation and not run.validation for run in visible_runs):
        lines.append("* The latest validation during training: single-pass edits of a subset.")
    for comparison in listing.comparisons[-_MAX_PRINTED_COMPARISONS:]:
        lines.append(f"{comparison.describe()}.")
    for name, count in hidden_counts.items():
        lines.append(f"Study {name}: {count} runs, which --studies lists.")
    return lines


def _format_run(run: RunSummary, best: str | None) -> list[str]:
    from stedit.runs.results import format_metric

    scores: MetricValues | None = run.validation
    validated_on = run.validation.dataset if run.validation else "-"
    if run.latest_validation and not run.validation:
        scores = run.latest_validation.scores
        validated_on = f"step {run.latest_validation.step}*, loss {run.latest_validation.loss:.4g}"
    metrics = [format_metric(name, getattr(scores, name, None)) for name in _METRIC_NAMES]
    steps = str(run.steps) if run.finished else f"{run.step}/{run.steps}"
    status = "best" if run.name == best else _format_status(run)
    study_label = f"{run.study}: {run.title}" if run.study else ""
    return [run.name, run.recipe, run.phase, steps, validated_on, *metrics, status, study_label]


def _format_status(run: RunSummary) -> str:
    from stedit.reporting.run_status import format_duration

    if run.state == "finished":
        return "" if run.model else "model deleted"
    if run.state == "stopped":
        return "stopped, not finished"
    if run.seconds_left is None:
        return "running"
    return f"running, {format_duration(run.seconds_left)} left"


def _print_comparison(comparison: RunComparison, as_json: bool) -> None:
    from stedit.metrics.directions import DIRECTION_LEGEND
    from stedit.reporting.difference_tables import DIFFERENCE_NOTE, dump_differences

    tables = {
        table.name: dict(zip(("columns", "rows"), table.get_raw_data(), strict=True))
        for table in comparison.tables
    }
    differences = [
        vars(entry) | {"metrics": dump_differences(entry.metrics)}
        for entry in comparison.differences
    ]
    fields = {
        "runs": list(map(_dump_run, comparison.runs)),
        "best": comparison.best,
        "differences": differences,
        "missing": list(map(vars, comparison.missing)),
        "tables": tables,
        "report": str(comparison.report),
    }
    lines = format_tables([table for table in comparison.tables if table.rows])
    if lines:
        lines.append(DIRECTION_LEGEND)
    if differences:
        lines.append(DIFFERENCE_NOTE)
    lines += [entry.describe() for entry in comparison.missing]
    print_result(fields, as_json, *lines, f"Report: {comparison.report}")


def _dump_validation_log(log: ValidationLog) -> dict[str, Any]:
    scores = log.scores.get_metrics() if log.scores else None
    return log.model_dump(exclude={"scores"}) | {"scores": scores}


def _dump_run(run: RunSummary) -> dict[str, Any]:
    latest = run.latest_validation
    return vars(run) | {
        "started": run.started.isoformat(timespec="seconds"),
        "finished": run.finished.isoformat(timespec="seconds") if run.finished else None,
        "model": str(run.model) if run.model else None,
        "validation": run.validation.get_metrics() if run.validation else None,
        "validation_dataset": run.validation.dataset if run.validation else None,
        "latest_validation": _dump_validation_log(latest) if latest else None,
    }
