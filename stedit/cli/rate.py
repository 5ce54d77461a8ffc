"""The `rate` and `tally` commands, for blind human comparison of two models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stedit.cli.options import Address, Dataset, Json, Store
from stedit.cli.terminal import align_columns, format_next_command, print_result
from stedit.workflows.defaults import RATING_SAMPLES

_System = Annotated[str, Argument(help="A run's name, a model's path or URI, best or overlay.")]


def create_rating_page(
    first: _System,
    second: _System,
    out: Annotated[Path, Option(metavar="FILE", help="The output HTML file.")],
    samples: Annotated[
        int, Option(min=1, max=500, help="Number of edits per question.")
    ] = RATING_SAMPLES,
    dataset: Dataset = None,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Write an HTML page for a blind comparison of two models' edits."""
    from stedit.workflows.rate import create_rating

    result = create_rating(
        first, second, out, samples=samples, dataset=dataset, store=store, address=address
    )
    print_result(
        {"rating": result.rating, "page": str(result.page)},
        as_json,
        f"Saved {result.page}. It needs no server: send it to each rater, who returns a vote file.",
        format_next_command(f"tally {result.rating}-*.json", store),
    )


def count_votes(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Vote files from the rating page.")
    ],
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Count the votes in the files saved from a `rate` page, for each question."""
    from stedit.workflows.rate import tally_votes

    table = tally_votes(files, store=store)
    rows = {row[0]: dict(zip(table.columns[1:], row[1:], strict=True)) for row in table.rows}
    print_result(
        {"questions": rows}, as_json, table.title, *align_columns(table.format_rows()), table.note
    )
