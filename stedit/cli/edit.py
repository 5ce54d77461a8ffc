"""The `edit` and `glyph` commands, which run without a Ray cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from stedit.cli.options import Base, Candidates, Device, Json, Model, Read, Recipe, Seed, Store
from stedit.cli.terminal import print_result

if TYPE_CHECKING:
    from stedit.inference.result import EditReport

Steps = Annotated[int | None, Option(help="Number of sampling steps. [default: the model's]")]
Guidance = Annotated[float | None, Option(help="The guidance scale. [default: the model's]")]
_OutputFile = Annotated[
    Path, Option(metavar="FILE", help="The output file; its extension selects the format.")
]
_Font = Annotated[
    str | None, Option(metavar="FILE", help="The glyph font. [default: the recipe's]")
]
_Language = Annotated[
    str | None,
    Option(metavar="CODE", help="Selects the forms of Chinese characters: zh, zh-Hant, ja or ko."),
]


def _create_option(metavar: str, help_text: str) -> Any:
    """Return an option for a `_PerEdit` parameter, which may be repeated once per region."""
    return Option(metavar=metavar, help=help_text)


_PerEdit = list[str] | None


def edit_image(
    context: Context,
    image: Annotated[Path, Argument(metavar="IMAGE", help="The image to edit.")],
    out: _OutputFile,
    text: Annotated[
        _PerEdit, _create_option("TEXT", "The target text; an empty string erases.")
    ] = None,
    find: Annotated[
        _PerEdit, _create_option("OLD", "The region, located by its current text.")
    ] = None,
    box: Annotated[_PerEdit, _create_option("X0,Y0,X1,Y1", "The region, in pixels.")] = None,
    polygon: Annotated[
        _PerEdit, _create_option("X,Y,X,Y,...", "The region's outline, in pixels.")
    ] = None,
    mask: Annotated[
        _PerEdit, _create_option("FILE", "An image that is white over the region.")
    ] = None,
    color: Annotated[_PerEdit, _create_option("NAME|#RRGGBB", "The new text's colour.")] = None,
    font: Annotated[_PerEdit, _create_option("NAME|FILE", "The new text's font.")] = None,
    instruction: Annotated[
        _PerEdit, _create_option("WORDS", "For a model that takes one, such as 'in color: teal'.")
    ] = None,
    style_image: Annotated[
        _PerEdit, _create_option("FILE", "Take the style from this image's text.")
    ] = None,
    style_box: Annotated[
        _PerEdit, _create_option("X0,Y0,X1,Y1", "Take the style from this region.")
    ] = None,
    style_find: Annotated[
        _PerEdit, _create_option("WORDS", "Take the style from these words.")
    ] = None,
    glyph: Annotated[_PerEdit, _create_option("FILE", "An image of a symbol to insert.")] = None,
    language: Annotated[
        _PerEdit, _create_option("CODE", "For Chinese characters: zh, zh-Hant, ja, ko.")
    ] = None,
    align: Annotated[
        _PerEdit, _create_option("left|center|right", "[default: as the old text]")
    ] = None,
    direction: Annotated[
        _PerEdit, _create_option("right|down|up|stacked|upside-down", "[default: as the old text]")
    ] = None,
    edits: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON list of edits with the fields above.")
    ] = None,
    seed: Seed = 0,
    steps: Steps = None,
    guidance: Guidance = None,
    candidates: Candidates = 1,
    read: Read = False,
    model: Model = "best",
    device: Device = None,
    base: Base = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Allow --out to overwrite an input file.")
    ] = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Replace, erase or insert text in an image. Repeat a region and --text for several edits."""
    from stedit.inference.edit_spec import Change
    from stedit.workflows.edit import edit_file

    result = edit_file(
        image,
        out,
        {name: context.params[name] or () for name in Change.model_fields},
        edits_file=edits,
        options={"seed": seed, "candidates": candidates, "read": read},
        model=model,
        device=device,
        base=base,
        steps=steps,
        guidance=guidance,
        overwrite=overwrite,
        store=store,
    )
    lines = [*filter(None, map(_format_edit_report, result.edits)), f"Saved {result.out}"]
    fields = {"out": str(result.out), "model": str(result.model), "edits": result.edits}
    print_result(fields, as_json, *lines, f"Model: {result.model}")


def _format_edit_report(report: EditReport) -> str:
    x, y = report["polygon"][0]
    parts = []
    if report["found"] is not None:
        parts.append(f"found {report['found']!r}")
    if report["read"] is not None:
        parts.append(f"the result reads {report['read']!r}")
    return f"At {x:.0f},{y:.0f}: {'; '.join(parts)}" if parts else ""


def write_glyph(
    text: Annotated[str, Argument(metavar="TEXT", help="One line of text.")],
    out: _OutputFile,
    recipe: Recipe = "nano",
    font: _Font = None,
    language: _Language = None,
    vertical: Annotated[
        bool, Option("--vertical", help="Lay out the text from top to bottom.")
    ] = False,
    store: Annotated[str | None, Option(hidden=True)] = None,
    as_json: Json = False,
) -> None:
    """Render the glyph prompt that conditions a model on the target text."""
    from stedit.imaging.saving import encode_image
    from stedit.storage.path import StoragePath
    from stedit.workflows.edit import render_glyph

    image = render_glyph(text, recipe=recipe, font=font, language=language, vertical=vertical)
    StoragePath.parse(out).write_bytes(encode_image(image, out))
    print_result({"out": str(out)}, as_json, f"Saved {out}")
