"""Parsing of multipart forms into jobs. No form value is interpreted as a path or a URL."""

from collections import defaultdict
from io import BytesIO
from typing import Any, Literal

from fastapi import Request
from pydantic import BaseModel, ConfigDict
from starlette.datastructures import UploadFile

from stedit.errors import InputError
from stedit.imaging.fonts import find_installed_font
from stedit.inference.edit_spec import (
    FILES,
    MAX_EDITS,
    Change,
    Options,
    parse_change_fields,
    validate_fields,
)
from stedit.languages import Script
from stedit.serving.jobs import EditJob

_IMAGE_SCHEMA = {"type": "string", "format": "binary", "description": "The image file."}


class _EditSettings(Options):
    edits: str | None = None
    """Several edits as a JSON list, instead of the per-edit fields. In the list, the value of mask,
    style_image or glyph is the name of a file field in this form."""
    format: Literal["png", "jpeg", "webp", "tiff", "avif"] = "png"
    """The file format of the output image."""


class _WordsSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    script: Script = "latin"
    """The script to read. The value latin also covers Chinese and Japanese."""


def _build_openapi_body(*model_classes: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI request body of a form with an image and `model_classes`' fields."""
    fields: dict[str, Any] = {"image": _IMAGE_SCHEMA}
    for model_class in model_classes:
        for name, field in model_class.model_json_schema()["properties"].items():
            field_schema = field.get("anyOf", [field])[0]
            fields[name] = field_schema | {"description": field["description"]}
    schema = {"type": "object", "properties": fields, "required": ["image"]}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    }


EDIT_FORM = _build_openapi_body(Change, _EditSettings)
WORDS_FORM = _build_openapi_body(_WordsSettings)


async def parse_edit_form(request: Request) -> EditJob:
    """Parse the form of a /v1/edit request, or raise `InputError`."""
    image, fields = await _read_form(request)
    setting_values = _pop_single_values(fields, *_EditSettings.model_fields)
    settings = validate_fields(_EditSettings, setting_values)
    uploads = {}
    if settings.edits is not None:
        file_fields = [name for name, values in fields.items() if isinstance(values[0], BytesIO)]
        uploads = _pop_single_values(fields, *file_fields)

    def get_upload(name: str) -> BytesIO:
        if name not in uploads:
            raise InputError(f"{name[:80]!r} is not a file in this form: upload it")
        return uploads[name]

    changes = [
        _resolve_installed_font(change.with_files(get_upload))
        for change in parse_change_fields(fields, settings.edits)
    ]
    options = Options(**settings.model_dump(include=set(Options.model_fields)))
    return EditJob(image, changes, options, settings.format)


async def parse_words_form(request: Request) -> tuple[BytesIO, Script]:
    """Parse the form of a /v1/words request into its image and script, or raise `InputError`."""
    image, fields = await _read_form(request)
    settings = validate_fields(_WordsSettings, _pop_single_values(fields, *fields))
    return image, settings.script


def _resolve_installed_font(change: Change) -> Change:
    """Resolve `change.font` among the installed fonts only, never as a path."""
    if not change.font:
        return change
    return change.model_copy(update={"font": find_installed_font(change.font)})


async def _read_form(request: Request) -> tuple[BytesIO, dict[str, list[Any]]]:
    """Return the uploaded image, and the values of the other non-empty fields and of `text`."""
    fields: dict[str, list[Any]] = defaultdict(list)
    async with request.form(max_files=len(FILES) * MAX_EDITS + 1) as form:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                file = BytesIO(await value.read())
                file.name = name[:40]
                fields[name].append(file if value.size or value.filename else "")
            else:
                fields[name].append(value)
    # Browsers also submit empty fields. An empty `text` is kept, because it means erase.
    nonempty_fields = {
        name: [value or None for value in values] for name, values in fields.items() if any(values)
    }
    if "text" in fields:
        nonempty_fields["text"] = fields["text"]
    image = _pop_single_values(nonempty_fields, "image").get("image")
    if not isinstance(image, BytesIO):
        raise InputError("field image is missing or not a file: upload it in a multipart form")
    return image, nonempty_fields


def _pop_single_values(fields: dict[str, list[Any]], *names: str) -> dict[str, Any]:
    """Remove `names` from `fields` and return their values. Raise `InputError` on a repeat."""
    popped = {name: fields.pop(name) for name in names if name in fields}
    if repeated := [name for name, values in popped.items() if len(values) > 1]:
        raise InputError(f"field {repeated[0][:40]} is repeated: send it once")
    return {name: values[0] for name, values in popped.items()}
