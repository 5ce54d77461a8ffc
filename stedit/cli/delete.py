"""The `delete` and `prune` commands, which free space in a store."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from stedit.cli.options import Json, Store
from stedit.cli.terminal import align_columns, format_size, print_result
from stedit.workflows.defaults import PRUNE_KEEP_COUNT

_DryRun = Annotated[bool, Option("--dry-run", help="Only list what would be deleted.")]


def delete_from_store(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Runs to delete.")] = None,
    dataset: Annotated[
        list[str] | None, Option(metavar="NAME", help="A dataset to delete. May be repeated.")
    ] = None,
    study: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A study to delete with its runs. May be repeated."),
    ] = None,
    dry_run: _DryRun = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Delete runs, datasets and studies, unless another run, best or a server needs any of them."""
    from stedit.workflows.delete import delete_items

    result = delete_items(
        runs or (), datasets=dataset or (), studies=study or (), dry_run=dry_run, store=store
    )
    rows = [[item.kind, item.name, format_size(item.size_bytes)] for item in result.deleted]
    fields = asdict(result) | {"freed_bytes": result.freed_bytes}
    print_result(fields, as_json, *align_columns(rows), _format_total(result.freed_bytes, dry_run))


def prune_store(
    runs: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="Runs to prune. [default: all]")
    ] = None,
    keep: Annotated[
        int, Option(min=0, metavar="N", help="Newest checkpoints to keep in each run.")
    ] = PRUNE_KEEP_COUNT,
    dry_run: _DryRun = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Delete old checkpoints and the models exported from them.

    A run keeps its final model, its scores, its best validated checkpoint, and every step that is
    deployed or that an unfinished run needs.
    """
    from stedit.workflows.prune import prune_runs

    result = prune_runs(*runs or (), keep=keep, dry_run=dry_run, store=store)
    rows = [["run", "delete checkpoints", "delete exported models", "keep checkpoints", "size"]]
    for run in result.runs:
        step_lists = map(_format_steps, (run.checkpoints, run.models, run.kept))
        rows.append([run.name, *step_lists, format_size(run.freed_bytes)])
    lines = ["Nothing to prune."]
    if result.runs:
        lines = [*align_columns(rows), _format_total(result.freed_bytes, dry_run)]
    print_result(asdict(result) | {"freed_bytes": result.freed_bytes}, as_json, *lines)


def _format_steps(steps: list[int]) -> str:
    if len(steps) > 5:
        return f"{len(steps)}, from {steps[0]} to {steps[-1]}"
    return ", ".join(map(str, steps)) or "-"


def _format_total(freed_bytes: int, dry_run: bool) -> str:
    size = format_size(freed_bytes)
    return f"Would free {size}. Nothing was deleted." if dry_run else f"Freed {size}."
