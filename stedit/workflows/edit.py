"""Single-file editing and glyph prompt rendering. Neither starts a Ray cluster."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from stedit.config.loader import DEFAULT_RECIPE, load_recipe
from stedit.console import logger
from stedit.data.readers.files import open_text
from stedit.errors import InputError
from stedit.imaging.fonts import resolve_font_name
from stedit.imaging.glyphs import render_glyph_strip
from stedit.imaging.saving import LOSSY_FORMATS, encode_image, get_image_format
from stedit.imaging.text_rendering import clean_text, render_text
from stedit.inference.edit_spec import Options, parse_change_fields, validate_fields
from stedit.inference.pipeline import check_request
from stedit.inference.request import Request
from stedit.inference.result import EditReport
from stedit.inference.sampling_overrides import override_sampling
from stedit.languages import parse_language
from stedit.models.model_card import read_card
from stedit.models.model_lookup import find_model
from stedit.runs.registry import BEST
from stedit.storage.path import StoragePath, open_store

if TYPE_CHECKING:
    from stedit.workflows.arguments import RecipeLike, StoreLike


@dataclass(frozen=True)
class EditedFile:
    out: Path
    model: StoragePath
    edits: list[EditReport]


def edit_file(
    image: Path,
    out: Path,
    fields: Mapping[str, Sequence[Any]],
    *,
    edits_file: Path | None = None,
    options: Mapping[str, Any],
    model: str = BEST,
    device: str | None = None,
    base: str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    overwrite: bool = False,
    store: StoreLike = None,
) -> EditedFile:
    """Validate the edits, load the model, and save the edited `image` to `out`.

    This implements `stedit edit`. Python callers use `Editor` instead.

    Args:
        fields: For each field of `Change`, one value for all edits or one value per edit.
        edits_file: A JSON list of edits, instead of `fields`.
        options: `seed`, `candidates` and `read`, as for `Editor.edit`.
        steps: As for `Editor.load`, like `model`, `device`, `base` and `guidance`.
        overwrite: Whether `out` may be an input file.
    """
    out = out.expanduser()
    file_format = get_image_format(out)
    edits_json = None
    if edits_file:
        with open_text(StoragePath.parse(edits_file)) as file:
            edits_json = file.read()

    input_directory = edits_file.parent if edits_file else Path()
    input_files = [image]

    def resolve_input(name: str) -> Path:
        path = input_directory / Path(name).expanduser()
        input_files.append(path)
        return path

    changes = [
        change.with_files(resolve_input) for change in parse_change_fields(fields, edits_json)
    ]
    edit_options = validate_fields(Options, dict(options))
    is_input = out.exists() and any(file.exists() and out.samefile(file) for file in input_files)
    if is_input and not overwrite:
        raise InputError(f"--out {out} is an input file: choose another path, or pass --overwrite")
    request = Request.from_changes(image, changes, edit_options)
    model_directory = find_model(open_store(store), model)
    card = override_sampling(read_card(model_directory).with_base(base), steps, guidance)
    card.model_spec.check_base(trained=True)
    check_request(request, card)

    if card.model.base is None:
        _import_diffusers_without_extras()
    from stedit.inference.editor import Editor  # Slow (torch), so only after validation.

    edited_image = Editor.open(model_directory, card, device).execute_request(request)
    StoragePath.parse(out).write_bytes(encode_image(edited_image, out))
    if file_format in LOSSY_FORMATS:
        logger.warning(
            f"{file_format} is lossy; a .png keeps every pixel outside the region exact."
        )
    return EditedFile(out, model_directory, edited_image.edits)


def render_glyph(
    text: str,
    *,
    recipe: RecipeLike = DEFAULT_RECIPE,
    font: str | None = None,
    language: str | None = None,
    vertical: bool = False,
) -> Image.Image:
    """Render the glyph prompt that conditions a model to write one line of `text`.

    Args:
        recipe: The recipe that sets the prompt's size and default font.
        font: A font name or file. Defaults to the recipe's `inputs.glyph_font`.
        language: A language code that selects the forms of Chinese characters: zh, zh-Hant, ja
            or ko.
        vertical: Whether to lay out the text from top to bottom.

    Returns:
        An image of the recipe's `inputs.panel_size`, widened for a long `text`, and rotated 90°
        clockwise if `vertical`.

    Raises:
        InputError: `recipe`, `font` or `language` is invalid, or no font can render `text`.
    """
    inputs = load_recipe(str(recipe)).inputs
    font = resolve_font_name(font or inputs.glyph_font)
    rendered_text = render_text(clean_text(text), font, parse_language(language), vertical)
    width, height = inputs.prompt_size
    # Widen the strip for a long line, so that its characters stay legible.
    width = max(width, round(0.8 * height * rendered_text.aspect))
    strip = Image.fromarray(render_glyph_strip(rendered_text, (width, height)))
    return strip.rotate(-90, expand=True) if vertical else strip


def _import_diffusers_without_extras() -> None:
    """Import diffusers with the packages that only pretrained models need hidden.

    They account for a fifth of the time.
    """
    hidden_modules = {"bitsandbytes", "peft", "transformers"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden_modules))  # type: ignore[arg-type]
    try:
        import diffusers  # noqa: F401  # Caches on import which packages are installed.
    finally:
        for name in hidden_modules:
            del sys.modules[name]
