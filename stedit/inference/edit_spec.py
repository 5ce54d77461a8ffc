"""The edit schema that the Python API, the CLI, the HTTP API and batch manifests share."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image, ImageColor
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from stedit.errors import InputError
from stedit.imaging.instructions import load_xkcd_colors, parse_quoted_text
from stedit.imaging.loading import ImageLike
from stedit.imaging.text_rendering import clean_lines
from stedit.languages import parse_language

MAX_EDITS = 64
MAX_CANDIDATES = 16
MAX_CHARACTERS = 1000
MAX_LINES = 32
MAX_POINTS = 256
REGION_FIELDS = ("box", "polygon", "mask", "find")
FILES = ("mask", "style_image", "glyph")


def _normalize_text(value: Any) -> Any:
    """Normalize a string's or an int's Unicode form and whitespace, and check its length."""
    value = str(value) if type(value) is int else value
    if not isinstance(value, str):
        return value
    lines = clean_lines(value, MAX_CHARACTERS)
    if len(lines) > MAX_LINES:
        raise InputError(f"the text has {len(lines)} lines; the limit is {MAX_LINES}")
    return "\n".join(lines)


def _parse_numbers(value: Any) -> tuple[float, ...]:
    """Parse an array, or a string such as '1,2,3,4' or '[(1, 2), (3, 4)]', into a flat tuple."""
    if isinstance(value, BytesIO):
        raise InputError("must be text, not a file")
    try:
        parts = re.findall(r"[^\s,;()\[\]]+", value) if isinstance(value, str) else value
        numbers = np.asarray(parts, np.float64).ravel()
    except TypeError, ValueError, OverflowError:
        raise InputError(f"{str(value)[:80]!r} must be comma-separated numbers") from None
    if len(numbers) > 2 * MAX_POINTS:
        raise InputError(f"has {len(numbers) // 2} points; the limit is {MAX_POINTS}")
    return tuple(numbers.tolist())


def _validate_image(value: Any) -> Any:
    if not isinstance(value, str | Path | BytesIO | Image.Image | np.ndarray):
        raise InputError(f"must be an image, got {type(value).__name__}")
    return value


def _parse_color(value: Any) -> tuple[int, ...]:
    """Parse a color name, a hex code or three integers into (r, g, b), each from 0 to 255."""
    name = value.strip().lower() if isinstance(value, str) else ""
    if re.fullmatch("[0-9a-f]{6}", name):
        name = f"#{name}"
    if name and not name[0].isdigit():
        return _parse_color_name(name[:80])
    channels = _parse_numbers(value)
    if len(channels) != 3 or not all(x.is_integer() and 0 <= x <= 255 for x in channels):
        raise InputError(
            "must be a name, #rrggbb, or three integers from 0 to 255, "
            f"got {reprlib.repr(channels)}"
        )
    return tuple(map(int, channels))


def _parse_color_name(name: str) -> tuple[int, ...]:
    """Look up `name` among Pillow's CSS color strings, then among the XKCD color names."""
    try:
        return tuple(min(channel, 255) for channel in ImageColor.getrgb(name.replace(" ", ""))[:3])
    except ValueError:
        xkcd_colors = load_xkcd_colors()
    if color := xkcd_colors.get(name.replace("gray", "grey")):
        return color
    close_matches = get_close_matches(name, xkcd_colors, 1)
    hint = f"did you mean {close_matches[0]!r}?" if close_matches else "pass it as #rrggbb"
    raise InputError(f"{name!r} is not a known colour; {hint}")


_STRING_SCHEMA = WithJsonSchema({"type": "string"})
_Text = Annotated[str, BeforeValidator(_normalize_text)]
_Numbers = Annotated[tuple[float, ...], PlainValidator(_parse_numbers), _STRING_SCHEMA]
_Image = Annotated[
    Any, PlainValidator(_validate_image), WithJsonSchema({"type": "string", "format": "binary"})
]
_LOWERCASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
_Color = Annotated[tuple[int, ...], PlainValidator(_parse_color), _STRING_SCHEMA]
_Font = Annotated[str, BeforeValidator(lambda font: str(font) if isinstance(font, Path) else font)]
Direction = Literal["right", "down", "up", "stacked", "upside-down"]
Align = Literal["left", "center", "right"]


class Change(BaseModel):
    """One edit: a region of an image, its new text and that text's style."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    text: _Text | None = None
    """The new text, which may have several lines. An empty string erases the old text."""
    box: _Numbers | None = None
    """Selects the region with a box, written as x0,y0,x1,y1 in pixels."""
    polygon: _Numbers | None = None
    """Selects the region with a polygon, written as x,y,x,y,... It may be tilted or curved."""
    mask: _Image | None = None
    """Selects the region with a mask of the image's size. White pixels are inside the region."""
    find: _Text | None = None
    """Selects the region by the text that it contains now. Every match is edited."""
    color: _Color | None = None
    """Sets the colour of the new text. Pass a CSS or XKCD colour name, #rrggbb, or r,g,b."""
    font: _Font | None = None
    """Sets the font of the new text. Pass the name of an installed font."""
    instruction: _Text | None = None
    """Describes the edit, for a model that accepts instructions. It may quote the new text."""
    style_image: _Image | None = None
    """Copies the style of the text in another image. By default, its largest line is used."""
    style_box: _Numbers | None = None
    """Selects the text whose style is copied, with a box or a polygon around it."""
    style_find: _Text | None = None
    """Selects the text whose style is copied, by searching for these words."""
    glyph: _Image | None = None
    """Draws the symbol or lettering in this image instead of a text."""
    language: Annotated[str, AfterValidator(parse_language)] | None = None
    """Selects the regional forms of Chinese characters. Pass zh, zh-Hant, ja or ko."""
    align: Annotated[Align, _LOWERCASE] | None = None
    """Aligns the new lines. By default, they follow the old lines, and a single line is centred."""
    direction: Annotated[Direction, _LOWERCASE] | None = None
    """Sets the direction of the new text, which by default is that of the old text.

    The value stacked arranges upright characters in a column.
    """

    @model_validator(mode="before")
    @classmethod
    def _fill_text_from_instruction(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping) or not isinstance(fields.get("instruction"), str):
            return fields
        quoted = parse_quoted_text(_normalize_text(fields["instruction"]))
        if not fields.get("text") and len(quoted) == 1:
            return {**fields, "text": quoted[0]}
        return fields

    @model_validator(mode="after")
    def _validate_field_combination(self) -> Self:
        if self.instruction and self.text is None:
            raise InputError('pass text, or quote it once in the instruction: Write "OPEN"')
        quoted = parse_quoted_text(self.instruction or "")
        if quoted and self.text not in quoted:
            raise InputError(f"the text quoted in instruction differs from text={self.text!r}")
        if self.instruction and (self.color or self.font):
            raise InputError(
                "instruction cannot be combined with color or font: name them in the instruction"
            )
        if self.text is None and self.glyph is None:
            raise InputError("the text is missing; pass an empty string to erase")
        region_fields = [name for name in REGION_FIELDS if getattr(self, name) is not None]
        if len(region_fields) != 1:
            raise InputError(
                "pass exactly one of box, polygon, mask and find to select the region, "
                f"got {' and '.join(region_fields) or 'none'}"
            )
        if self.style_box is not None and self.style_find is not None:
            raise InputError("pass style_box or style_find, not both")
        return self

    def with_files(self, load: Callable[[str], ImageLike]) -> Self:
        """Return a copy in which each image field that holds a name holds `load(name)`."""
        values = {name: getattr(self, name) for name in FILES}
        loaded = {name: load(value) for name, value in values.items() if isinstance(value, str)}
        return self.model_copy(update=loaded)


class Options(BaseModel):
    """Settings that apply to all edits of an image."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the random noise. The same request with the same seed produces the same image."""
    candidates: int = Field(default=1, ge=1, le=MAX_CANDIDATES)
    """Sets how many results are generated. The one with the fewest OCR errors is kept."""
    read: bool = False
    """If true, the report of each edit includes the text that OCR recognises in the result."""


def validate_fields[Fields: BaseModel](model_class: type[Fields], values: Any) -> Fields:
    """Validate `values` as `model_class`, or raise `InputError`. An unknown field has priority."""
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        detail = max(error.errors(), key=lambda detail: detail["type"] == "extra_forbidden")
        name = str(detail["loc"][0])[:40] if detail["loc"] else ""
        if detail["type"] == "extra_forbidden":
            close_matches = get_close_matches(name, model_class.model_fields, 1)
            suggestions = close_matches or model_class.model_fields
            raise InputError(f"unknown field {name!r}; try {', '.join(suggestions)}") from None
        reason = detail["msg"].removeprefix("Value error, ")
        raise InputError(reason if name in reason else f"{name}: {reason}") from None


def parse_changes(edits: Any) -> list[Change]:
    """Validate a list of 1 to `MAX_EDITS` edits, each a `Change` or a mapping of its fields."""
    if not isinstance(edits, list | tuple) or not 1 <= len(edits) <= MAX_EDITS:
        raise InputError(f"edits must be a list of 1 to {MAX_EDITS} edits")
    changes = []
    for number, fields in enumerate(edits, 1):
        with prefix_edit_errors(number, len(edits)):
            changes.append(validate_fields(Change, fields))
    return changes


def parse_change_fields(fields: Mapping[str, Sequence[Any]], edits: str | None) -> list[Change]:
    """Parse edits from repeatable CLI or form `fields`, or from the JSON list `edits`.

    Each field must have one value, which applies to all regions, or one value per region.
    """
    provided = {name: values for name, values in fields.items() if values}
    if edits is not None:
        if provided:
            raise InputError(f"pass either edits or {min(provided)[:40]}, not both")
        try:
            return parse_changes(json.loads(edits))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"edits is not valid JSON ({error})") from None
    count = max(1, *(len(provided.get(name, ())) for name in REGION_FIELDS))
    if count > 1 and sum(name in provided for name in REGION_FIELDS) > 1:
        raise InputError("to mix region types, list the edits as JSON in edits")
    for name, values in provided.items():
        if len(values) not in (1, count):
            raise InputError(
                f"{name[:40]} has {len(values)} values for {count} region(s): pass it once, "
                "or once per region. To mix region types, list the edits as JSON in edits"
            )
    return parse_changes(
        [{name: values[n % len(values)] for name, values in provided.items()} for n in range(count)]
    )


@contextmanager
def prefix_edit_errors(number: int, count: int) -> Iterator[None]:
    """Prefix an `InputError` from the block with the edit's `number`, if `count` > 1."""
    try:
        yield
    except InputError as error:
        if count > 1:
            raise InputError(f"edit {number}: {error}") from None
        raise error from None
