"""The `export` command, which writes a model with a Hugging Face model card."""

from typing import Annotated

from typer import Argument, Option

from stedit.cli.options import Json, Store
from stedit.cli.terminal import format_size, print_result


def write_export(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A run's name, RUN@STEP, a model's path or URI, or best."),
    ],
    directory: Annotated[
        str, Argument(metavar="DIRECTORY", help="A new or empty directory, or an s3:// URI.")
    ],
    base: Annotated[
        str | None,
        Option(metavar="NAME", help="The base model's hub name, if training used a local copy."),
    ] = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Copy a model to DIRECTORY, with a model card in Hugging Face's format."""
    from stedit.workflows.export import export_model

    export = export_model(model, directory, base=base, store=store)
    lines = [
        f"Exported {export.name} to {export.model} ({format_size(export.size_bytes)}).",
        f"Model card: {export.card}",
    ]
    if export.license:
        lines.append(f"The base model's licence applies to it: {export.license}")
    fields = vars(export) | {"model": str(export.model), "card": str(export.card)}
    print_result(fields, as_json, *lines)
