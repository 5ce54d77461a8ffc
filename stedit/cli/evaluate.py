"""The `evaluate` command, which scores a model, a baseline or another system's images."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from stedit.cli.options import Address, Dataset, InheritedRecipe, Json, Overrides, Store
from stedit.cli.terminal import align_columns, format_next_command, print_result
from stedit.errors import InputError

if TYPE_CHECKING:
    from stedit.runs.results import EvaluationResult, MetricValues
    from stedit.workflows.evaluate import EvaluationOptions, EvaluationReport

EXAMPLE_EDIT_COMMAND = "edit photo.jpg --box x0,y0,x1,y1 --text HARBOR --out edited.png"


def run_evaluation(
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A run's name, RUN@STEP, a model's path or URI, best, copy or overlay. "
            "[default: best]",
        ),
    ] = None,
    images: Annotated[
        str | None, Option(metavar="DIRECTORY", help="Score another system's output images.")
    ] = None,
    export: Annotated[
        str | None, Option(metavar="DIRECTORY", help="Only export the tasks for another system.")
    ] = None,
    dataset: Dataset = None,
    split: Annotated[
        Literal["test", "validation", "train"], Option(help="The dataset split to evaluate on.")
    ] = "test",
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Use a fixed sample of N images of the split."),
    ] = None,
    seed: Annotated[int, Option(help="The seed of the model's noise.")] = 0,
    save_images: Annotated[
        str | None,
        Option(metavar="DIRECTORY", help="Save the edited images, named as --images expects."),
    ] = None,
    protocol: Annotated[
        Literal["replace", "reconstruct", "restyle"] | None,
        Option(
            help="replace writes a new word, reconstruct rewrites the existing word, and restyle "
            "writes a new word in a named colour and font. [default: replace]"
        ),
    ] = None,
    preset: Annotated[
        Literal["anytext"] | None, Option(help="Use the protocol of AnyText-benchmark.")
    ] = None,
    single_pass: Annotated[
        bool,
        Option(
            "--single-pass",
            help="Edit as the paper does: in one pass, with the old text as the style prompt.",
        ),
    ] = False,
    recogniser: Annotated[
        list[str] | None,
        Option(
            metavar="SCRIPT=SPEC",
            help="A recogniser for a script, such as thai=tesseract:tha or all=module:function.",
        ),
    ] = None,
    perceptual: Annotated[
        bool, Option("--perceptual", help="Add FID and LPIPS; downloads 650 MB of weights once.")
    ] = False,
    inception: Annotated[
        Literal["torchvision", "pytorch-fid"] | None,
        Option(help="FID's backbone; implies --perceptual. [default: torchvision]"),
    ] = None,
    references: Annotated[bool, Option(help="Also score the copy and overlay baselines.")] = True,
    recipe: InheritedRecipe = None,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Score a model on held-out images. Repeat the command to resume.

    Overrides such as sampler.steps=8 change how the model samples.
    """
    evaluation_options: EvaluationOptions = {
        "dataset": dataset,
        "split": split,
        "limit": limit,
        "seed": seed,
        "save_images": save_images,
        "protocol": protocol,
        "preset": preset,
        "single_pass": single_pass,
        "recognizers": recogniser,
        "perceptual": perceptual,
        "inception": inception,
        "references": references,
        "recipe": recipe,
        "overrides": overrides,
        "store": store,
        "address": address,
    }
    _dispatch_evaluation(model, images, export, evaluation_options, store, as_json)


def _dispatch_evaluation(
    model: str | None,
    images: str | None,
    export: str | None,
    evaluation_options: EvaluationOptions,
    store: str | None,
    as_json: bool,
) -> None:
    from stedit.workflows.evaluate import evaluate_images, evaluate_model, export_tasks

    if sum(choice is not None for choice in (model, images, export)) > 1:
        raise InputError("pass only one of --model, --images and --export")
    if export:
        task_count = export_tasks(export, **evaluation_options)
        hint = (
            "Save each output as NAME.png. To score them, replace --export with --images DIRECTORY."
        )
        result = {"export": export, "images": task_count}
        print_result(result, as_json, f"Wrote {task_count} tasks to {export}", hint)
    elif images:
        _print_evaluation(evaluate_images(images, **evaluation_options), as_json)
    else:
        report = evaluate_model(model or "best", **evaluation_options)
        hints = _get_edit_hints(report.system, store)
        _print_evaluation(report, as_json, *hints)


def _get_edit_hints(model: str, store: str | None) -> list[str]:
    """Return the suggested `edit` command, unless `model` is a baseline."""
    from stedit.runs.results import BASELINE_NAMES

    if model in BASELINE_NAMES:
        return []
    return [format_next_command(f"{EXAMPLE_EDIT_COMMAND} --model {shlex.quote(model)}", store)]


def _print_evaluation(report: EvaluationReport, as_json: bool, *hints: str) -> None:
    references = {name: dump_scores(scores) for name, scores in report.references.items()}
    paths = {
        "model": report.system,
        "report": str(report.report),
        "predictions": str(report.predictions),
        "saved_images": str(report.saved_images) if report.saved_images else None,
    }
    image_lines = [f"Images: {report.saved_images}"] if report.saved_images else []
    print_result(
        paths | dump_scores(report.scores) | {"references": references},
        as_json,
        *_format_metrics_table(report.label, report.scores, report.references),
        f"Report: {report.report}",
        f"Predictions: {report.predictions}",
        *image_lines,
        *hints,
    )


def dump_scores(scores: EvaluationResult) -> dict[str, Any]:
    """Return `scores` as a flat mapping for `--json`, with its main settings."""
    config = scores.setup.model_dump(include={"split", "protocol", "preset", "limit"})
    return config | scores.model_dump(exclude={"setup"}) | {"score": scores.score}


def format_scores(scores: EvaluationResult) -> str:
    """Return a one-line summary of the main metrics in `scores`."""
    from stedit.runs.results import format_metric

    metric_labels = {
        "accuracy": "accuracy",
        "ned": "NED",
        "copy_rate": "copy rate",
        "ink_error": "ink error",
        "style_match": "style match",
    }
    summary = ", ".join(
        f"{label} {format_metric(key, getattr(scores, key))}"
        for key, label in metric_labels.items()
    )
    return f"{summary} ({scores.setup.protocol}, {scores.samples} {scores.setup.split} words)"


def _format_metrics_table(
    name: str, scores: EvaluationResult, baselines: dict[str, EvaluationResult]
) -> list[str]:
    from stedit.reporting.run_report import get_caveats
    from stedit.runs.results import METRICS, format_metric

    config = scores.setup
    columns = [key for key in METRICS[1:] if getattr(scores, key) is not None]
    groups: list[dict[str, MetricValues]] = [{name: scores, **baselines}]
    if len(scores.by_language) > 1:
        groups.append(scores.by_language)
    if len(scores.by_length) > 1:
        groups.append({f"{key} letters": row for key, row in scores.by_length.items()})
    rows = [["", "regions", "accuracy [95%]", *columns]]
    for group in groups:
        for key, row in group.items():
            cells = (format_metric(column, getattr(row, column)) for column in columns)
            rows.append([key, str(row.samples), row.format_with_interval("accuracy"), *cells])
        rows.append([""] * len(rows[0]))
    title = f"{scores.dataset}, {config.split}, {config.title}"
    return [title, *align_columns(rows), *get_caveats(scores)]
