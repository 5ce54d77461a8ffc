"""The `inspect` and `prepare` commands."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from stedit.cli.options import Address, Json, Recipe, Store
from stedit.cli.terminal import format_next_command, print_result
from stedit.workflows.defaults import MAX_HOLDOUT_IMAGES, MAX_IMAGE_SIDE, MAX_SKIPPED_FRACTION

if TYPE_CHECKING:
    from stedit.data.readers.statistics import IngestStatistics, Problem
    from stedit.workflows.prepare import DatasetInspection, PreparedDataset

_MAX_PRINTED_PROBLEMS = 10
_MAX_JSON_PROBLEMS = 1000
_OVERRIDE_PATTERN = re.compile(r"([a-z_.]+|extra\.[\w.-]+)=")

_Format = Annotated[
    str | None,
    Option(
        "--format",
        metavar="FORMAT",
        help="anyword, art, cocotext, icdar13, icdar15, manifest, mlt, paddle, rustitw, "
        "scenepair, textocr, thaiocrbench, or MODULE:FUNCTION for your own reader. A PATH may "
        "instead be FORMAT:PATH.",
    ),
]
_Language = Annotated[
    str | None, Option(metavar="CODE", help="The language of labels that specify none.")
]
_LanguageFilter = Annotated[
    str | None, Option(metavar="CODE,...", help="Keep only regions in these languages.")
]
_MaxSide = Annotated[
    int, Option(min=64, metavar="PIXELS", help="Maximum image side; larger images are downscaled.")
]


def inspect_source(
    path: Annotated[
        str, Argument(metavar="PATH", help="A directory, a label file or an s3:// URI.")
    ],
    overrides: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]...",
            help="Recipe overrides, such as extra.tag=shop for a reader plug-in.",
        ),
    ] = None,
    file_format: _Format = None,
    sheet: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write a contact sheet of the first 24 images with regions and prompts.",
        ),
    ] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Stop after N images.")] = None,
    language: _Language = None,
    only: _LanguageFilter = None,
    max_side: _MaxSide = MAX_IMAGE_SIDE,
    recipe: Recipe = "nano",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Allow --sheet to overwrite any file.")
    ] = False,
    store: Annotated[str | None, Option(hidden=True)] = None,
    as_json: Json = False,
) -> None:
    """Validate a dataset: count its regions, and report unusable records."""
    from stedit.workflows.prepare import inspect_dataset

    inspection = inspect_dataset(
        path,
        file_format=file_format,
        sheet=sheet,
        overwrite=overwrite,
        limit=limit,
        language=language,
        only=only,
        max_side=max_side,
        recipe=recipe,
        overrides=overrides,
    )
    next_command = ["prepare", path, *(overrides or ())]
    if file_format:
        next_command += ["--format", file_format]
    _print_inspection(inspection, format_next_command(shlex.join(next_command), store), as_json)


def _print_inspection(inspection: DatasetInspection, hint: str, as_json: bool) -> None:
    lines = _format_statistics(inspection.statistics, inspection.problems)
    if inspection.labels_only:
        lines.append("No image was found, so the regions are counted from the labels alone.")
    if inspection.sheet:
        lines.append(f"Sheet:    {inspection.sheet}")
    stop_reason = inspection.stop_reason
    lines.append(f"prepare would stop: {stop_reason}" if stop_reason else hint)
    result = _dump_statistics(inspection.statistics, inspection.problems)
    result["sheet"] = str(inspection.sheet) if inspection.sheet else None
    result["usable"] = not stop_reason
    print_result(result, as_json, *lines)


def prepare_sources(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH]... [KEY=VALUE]...",
            help="Datasets to mix, and recipe overrides. Without a PATH: synthetic scenes.",
        ),
    ] = None,
    file_format: _Format = None,
    test: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A test-only source, never used for training."),
    ] = None,
    holdout: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="FRACTION",
            help="Fraction of images held out for testing. [default: 0.2, at most "
            f"{MAX_HOLDOUT_IMAGES} images of each source; 0 with --test]",
        ),
    ] = None,
    make_pairs: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Pairs to generate from the images. [default: up to 4000 if none is given]",
        ),
    ] = None,
    language: _Language = None,
    only: _LanguageFilter = None,
    max_side: _MaxSide = MAX_IMAGE_SIDE,
    max_skipped: Annotated[
        float,
        Option(
            min=0, max=1, metavar="FRACTION", help="Maximum fraction of invalid images or rows."
        ),
    ] = MAX_SKIPPED_FRACTION,
    name: Annotated[
        str | None,
        Option(metavar="DATASET", help="The dataset name. [default: from a hash of the content]"),
    ] = None,
    recipe: Recipe = "nano",
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Write real datasets, or synthetic scenes, to the store as shards."""
    from stedit.workflows.prepare import prepare_dataset

    paths, overrides = _split_arguments(arguments or ())
    dataset = prepare_dataset(
        paths,
        file_format=file_format,
        test=test or (),
        holdout=holdout,
        make_pairs=make_pairs,
        language=language,
        only=only,
        max_side=max_side,
        max_skipped=max_skipped,
        name=name,
        recipe=recipe,
        overrides=overrides,
        store=store,
        address=address,
    )
    _print_dataset(dataset, _suggest_command(dataset, recipe, overrides), store, as_json)


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the paths and the KEY=VALUE overrides in `arguments`."""
    overrides = [argument for argument in arguments if _OVERRIDE_PATTERN.match(argument)]
    paths = [argument for argument in arguments if argument not in overrides]
    return paths, overrides


def _suggest_command(dataset: PreparedDataset, recipe: str, overrides: Sequence[str]) -> str:
    """Return the arguments of the command to run next, given the contents of `dataset`."""
    recipe_option = ["--recipe", recipe] if recipe != "nano" else []
    command = ["pretrain", *recipe_option, *overrides]
    if dataset.statistics is None:
        return shlex.join(command)
    if not dataset.splits["singles"]:
        command = ["evaluate"]
    elif dataset.statistics.pairs == dataset.statistics.languages.total():
        command = ["cooldown"]
    return shlex.join([*command, "--dataset", dataset.name])


def _print_dataset(
    dataset: PreparedDataset, next_command: str, store: str | None, as_json: bool
) -> None:
    result: dict[str, Any] = {"dataset": str(dataset.dataset), "name": dataset.name}
    result |= {"samples": sum(dataset.splits.values()), "splits": dataset.splits}
    lines = []
    if dataset.statistics:
        result |= _dump_statistics(dataset.statistics, dataset.problems)
        result["copies"] = dataset.copy_count
        result["review"] = str(dataset.review) if dataset.review else None
        lines = _format_statistics(dataset.statistics, dataset.problems, dataset.copy_count)
    if dataset.problems:
        lines.append(f"Left out: {dataset.left_out}")
    if dataset.review:
        lines.append(f"Review:   {dataset.review}")
    lines += [f"Samples:  {_format_counts(dataset.splits)}", f"Dataset:  {dataset.dataset}"]
    print_result(result, as_json, *lines, format_next_command(next_command, store))


def _dump_statistics(statistics: IngestStatistics, problems: Sequence[Problem]) -> dict[str, Any]:
    problem_records = [problem._asdict() for problem in problems[:_MAX_JSON_PROBLEMS]]
    return statistics.summarize_counts() | {"problems": problem_records}


def _format_statistics(
    statistics: IngestStatistics, problems: Sequence[Problem], copy_count: int = 0
) -> list[str]:
    counts = statistics.summarize_counts()
    pair_note = f" ({statistics.pairs} usable pairs)" if statistics.pairs else ""
    lines = [f"Images:   {statistics.images}{pair_note}"]
    breakdowns = {"regions": counts["languages"]} | counts["reasons"]
    for kind, breakdown in breakdowns.items():
        if breakdown or kind != "rejected":
            detail = f" ({_format_counts(breakdown)})" if breakdown else ""
            lines.append(f"{kind.title() + ':':<10}{counts[kind]}{detail}")
    if copy_count:
        lines.append(f"Copies:   {copy_count} of held-out images, excluded from training")
    lines += [f"  {problem}" for problem in problems[:_MAX_PRINTED_PROBLEMS]]
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        lines.append(f"  and {len(problems) - _MAX_PRINTED_PROBLEMS} more")
    return lines


def _format_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
