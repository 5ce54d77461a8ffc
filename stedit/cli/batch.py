"""The `batch` command."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from stedit.cli.edit import Guidance, Steps
from stedit.cli.options import Address, Base, Candidates, Json, Model, Read, Seed, Store
from stedit.cli.terminal import print_result
from stedit.errors import InputError

if TYPE_CHECKING:
    from stedit.workflows.edit_batch import BatchResult


def edit_table(
    manifest: Annotated[
        str, Argument(metavar="TABLE", help="CSV, JSON Lines or Parquet, with one edit per row.")
    ],
    out: Annotated[str, Option(metavar="DIR", help="The output directory or s3:// URI.")],
    seed: Seed = 0,
    steps: Steps = None,
    guidance: Guidance = None,
    candidates: Candidates = 1,
    read: Read = False,
    model: Model = "best",
    base: Base = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Overwrite existing files, including inputs.")
    ] = False,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Edit the images in a table, on Ray Data. Repeat the command to resume."""
    from stedit.workflows.edit_batch import edit_batch

    result = edit_batch(
        manifest,
        out,
        model=model,
        base=base,
        steps=steps,
        guidance=guidance,
        seed=seed,
        candidates=candidates,
        read=read,
        overwrite=overwrite,
        store=store,
        address=address,
    )
    _print_batch_result(result, as_json)


def _print_batch_result(result: BatchResult, as_json: bool) -> None:
    """Print the count of each status, then raise `InputError` if any image failed."""
    status_counts = Counter(outcome.status for outcome in result.outcomes)
    totals = {status: status_counts[status] for status in ("edited", "kept", "failed")}
    print_result(
        totals | {"results": str(result.results), "model": str(result.model)},
        as_json,
        "Edited {edited}, kept {kept} from before, failed {failed}.".format(**totals),
        f"Results: {result.results}",
    )
    if errors := [outcome.error for outcome in result.outcomes if outcome.error]:
        raise InputError(
            f"{len(errors)} of {len(result.outcomes)} images failed. First error: {errors[0]}"
        )
