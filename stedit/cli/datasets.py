"""The `datasets` command, which lists a store's prepared datasets or describes one."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from stedit.cli.options import Json, Store
from stedit.cli.terminal import (
    align_columns,
    format_next_command,
    format_section,
    format_size,
    print_result,
)

if TYPE_CHECKING:
    from stedit.workflows.datasets import DatasetDescription, DatasetListing

_MAX_LISTED_LANGUAGES = 4


def show_datasets(
    name: Annotated[
        str | None,
        Argument(metavar="[DATASET]", help="Describe this dataset: a name, path or URI."),
    ] = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """List the prepared datasets, or show one's splits, origin and the runs that use it."""
    from stedit.workflows.datasets import describe_dataset, list_datasets

    if name is not None:
        dataset = describe_dataset(name, store=store)
        print_result(_dump_dataset(dataset), as_json, *_format_dataset(dataset))
        return
    listing = list_datasets(store=store)
    lines = _format_listing(listing)
    if not lines:
        lines = [f"No datasets in {listing.store}.", format_next_command("prepare", store)]
    fields = {
        "datasets": list(map(_dump_dataset, listing.datasets)),
        "incomplete": listing.incomplete,
        "unreadable": listing.unreadable,
    }
    print_result(fields, as_json, *lines)


def _dump_dataset(dataset: DatasetDescription) -> dict[str, Any]:
    return asdict(dataset) | {"dataset": str(dataset.dataset)}


def _format_listing(listing: DatasetListing) -> list[str]:
    from stedit.config.schema import SPLITS

    rows = []
    for dataset in listing.datasets:
        counts = {split: summary.samples for split, summary in dataset.splits.items()}
        languages = ",".join(dataset.languages[:_MAX_LISTED_LANGUAGES]) or "-"
        if len(dataset.languages) > _MAX_LISTED_LANGUAGES:
            languages += f" +{len(dataset.languages) - _MAX_LISTED_LANGUAGES}"
        samples = [str(counts.get(split, 0)) for split in SPLITS]
        size = format_size(dataset.size_bytes)
        rows.append(
            [dataset.name, *samples, size, languages, str(len(dataset.runs)), dataset.source]
        )
    header = ["dataset", *SPLITS, "size", "languages", "runs", "source"]
    lines = align_columns([header, *rows]) if rows else []
    for name, size_bytes in listing.incomplete.items():
        lines.append(f"Dataset {name} is incomplete ({format_size(size_bytes)}).")
    for name, reason in listing.unreadable.items():
        lines.append(f"Dataset {name} cannot be read: {reason}")
    return lines


def _format_dataset(dataset: DatasetDescription) -> list[str]:
    from stedit.config.loader import flatten_settings

    summary = [
        ["Dataset", dataset.name],
        ["Source", dataset.source],
        ["Languages", ", ".join(dataset.languages) or "not recorded"],
        ["Size", format_size(dataset.size_bytes)],
        ["Directory", str(dataset.dataset)],
    ]
    splits = [["split", "samples", "shards", "size", "fingerprint"]]
    for name, split in dataset.splits.items():
        missing = f" ({split.missing_shards} missing)" if split.missing_shards else ""
        shards = f"{split.shards}{missing}"
        size = format_size(split.size_bytes)
        splits.append([name, str(split.samples), shards, size, split.fingerprint])
    origin = [
        [key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        for key, value in flatten_settings(dataset.origin)
    ]
    return [
        *align_columns(summary),
        *format_section("Splits", align_columns(splits)),
        *format_section("Runs", align_columns(list(dataset.runs.items()))),
        *format_section("Origin", align_columns(origin)),
    ]
