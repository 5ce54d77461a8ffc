"""The `show` command, which describes one run."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from stedit.cli.options import Json, Store
from stedit.cli.terminal import align_columns, format_section, format_size, print_result

if TYPE_CHECKING:
    from datetime import datetime

    from stedit.workflows.show import RunDescription

_METRIC_NAMES = ("accuracy", "copy_rate", "ink_error", "style_match", "score")


def show_run(
    name: Annotated[str, Argument(metavar="RUN", help="A run's name, or best.")],
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Show a run's status, lineage, checkpoints, scores, provenance and recipe."""
    from stedit.config.loader import format_recipe_file
    from stedit.workflows.show import describe_run

    run = describe_run(name, store=store)
    recipe_file = format_recipe_file(run.recipe, f"{run.recipe.name}, as a file for --recipe")
    lines = [
        *_format_summary(run),
        *format_section("Lineage", _format_lineage(run)),
        *format_section("Checkpoints", _format_checkpoints(run)),
        *format_section("Evaluations", _format_evaluations(run)),
        *format_section("Provenance", _format_provenance(run)),
        *format_section("Recipe", recipe_file.splitlines()),
    ]
    print_result(_dump_run(run), as_json, *lines)


def _dump_run(run: RunDescription) -> dict[str, Any]:
    evaluations = [
        {
            "model": evaluation.model,
            "dataset": evaluation.scores.dataset,
            "setup": evaluation.scores.setup.model_dump(mode="json"),
            "samples": evaluation.scores.samples,
            **evaluation.scores.get_metrics(),
            "intervals": evaluation.scores.intervals,
        }
        for evaluation in run.evaluations
    ]
    return vars(run) | {
        "started": run.started.isoformat(timespec="seconds"),
        "finished": run.finished.isoformat(timespec="seconds") if run.finished else None,
        "directory": str(run.directory),
        "model": str(run.model) if run.model else None,
        "report": str(run.report) if run.report else None,
        "recipe": run.recipe.model_dump(mode="json"),
        "ancestors": list(map(asdict, run.ancestors)),
        "children": list(map(asdict, run.children)),
        "checkpoints": list(map(asdict, run.checkpoints)),
        "validations": [entry.model_dump(mode="json") for entry in run.validations],
        "evaluations": evaluations,
        "provenance": [attempt.model_dump(mode="json") for attempt in run.provenance],
    }


def _format_summary(run: RunDescription) -> list[str]:
    status = [f"{run.status} at step {run.step} of {run.steps}"]
    if run.is_best:
        status.append("best")
    if run.deployed:
        status.append(f"deployed as {run.deployed}")
    sizes = dict(run.size_bytes)
    total_size = format_size(sizes.pop("total"))
    parts = ", ".join(f"{part} {format_size(size)}" for part, size in sizes.items() if size)
    fields = {
        "Run": run.name,
        "Status": "; ".join(status),
        "Phase": run.phase,
        "Dataset": run.dataset,
        "Study": run.study,
        "Started": _format_time(run.started),
        "Finished": _format_time(run.finished) if run.finished else None,
        "Size": f"{total_size}: {parts}",
        "Model": run.model,
        "Report": run.report,
    }
    return align_columns([[label, str(value)] for label, value in fields.items() if value])


def _format_time(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M %Z")


def _format_lineage(run: RunDescription) -> list[str]:
    lines = []
    for edge in (*reversed(run.ancestors), *run.children):
        verb = "was sampled" if edge.relation == "sampled" else edge.relation
        note = "" if edge.is_source_stored else ", which is not a run in this store"
        lines.append(f"{edge.run} {verb} from {edge.source}{note}")
    return lines


def _format_checkpoints(run: RunDescription) -> list[str]:
    from stedit.runs.results import format_metric

    validations = {entry.step: entry for entry in run.validations}
    rows = []
    for entry in run.checkpoints:
        validation = validations.get(entry.step)
        loss = f"{validation.loss:.4f}" if validation else "-"
        score = validation.scores.score if validation and validation.scores else None
        notes = ["best validation"] if entry.is_best else []
        if entry.has_model:
            notes.append("exported" if entry.has_checkpoint else "exported; no checkpoint")
        name = f"{run.name}@{entry.step}"
        size = format_size(entry.size_bytes)
        rows.append([name, size, loss, format_metric("score", score), "; ".join(notes)])
    return align_columns([["model", "size", "validation loss", "score", ""], *rows]) if rows else []


def _format_evaluations(run: RunDescription) -> list[str]:
    from stedit.runs.results import format_metric

    rows = []
    for evaluation in run.evaluations:
        scores = evaluation.scores
        metrics = [format_metric(name, getattr(scores, name)) for name in _METRIC_NAMES]
        setup = [scores.dataset, scores.setup.split, scores.setup.title, str(scores.samples)]
        rows.append([evaluation.model, *setup, *metrics])
    header = ["model", "dataset", "split", "protocol", "regions", *_METRIC_NAMES]
    return align_columns([header, *rows]) if rows else []


def _format_provenance(run: RunDescription) -> list[str]:
    """Return one row per attempt, followed by what differs from the previous attempt."""
    rows = [["plug-in", f"{spec} (source {digest})"] for spec, digest in run.plugin_digests.items()]
    previous: dict[str, str] = {}
    for number, attempt in enumerate(run.provenance, 1):
        start = f"{_format_time(attempt.time)}, from step {attempt.start_step}"
        rows.append([f"attempt {number}", start])
        current = attempt.environment.describe()
        rows += [[f"  {key}", text] for key, text in current.items() if previous.get(key) != text]
        previous = current
    return align_columns(rows) if rows else ["not recorded"]
