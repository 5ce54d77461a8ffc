"""The records that readers yield, as given by the labels, and parsers for their fields."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stedit.storage.path import StoragePath

ILLEGIBLE = "marked illegible"
WATERMARK = "watermark"

type ImageSource = bytes | tuple[StoragePath, ...]
"""An image file's bytes, or its candidate paths, most likely first."""
type Role = Literal["train", "test"]


class Annotation(NamedTuple):
    """One labelled text region, not yet validated."""

    source_location: str
    """The source location: the label file, and the line or item in it."""
    points: tuple[float, ...] | None
    """x, y, x, y, …. None means the whole image or, in a pair, the area that changed."""
    text: str
    language: str | None = None
    ignore_reason: str | None = None
    """The reason why the dataset itself excludes this region, if it does."""


class EditedTarget(NamedTuple):
    """The edited image of a pair, and its new text."""

    image: ImageSource
    text: str
    is_curated: bool = False
    """Whether the pair is from a published benchmark, and so skips the pair filters."""


@dataclass(frozen=True)
class AnnotatedImage:
    """An image reference, its annotations (`marks`) and its location in the labels (`place`)."""

    name: str
    """The image's name in the labels."""
    source_location: str
    image: ImageSource
    annotations: tuple[Annotation, ...]
    grid_size: float | None = None
    """Coordinates run from 0 to this along both sides of the image; None for pixels."""
    size: tuple[int, int] | None = None
    """The width and height that the labels assume."""
    edited_target: EditedTarget | None = None
    role: Role | None = None


def parse_points(numbers: Iterable[Any]) -> tuple[float, ...]:
    """Return flat coordinates from `numbers`, which are x, y, x, y, … or [x, y] pairs."""
    if isinstance(numbers, str):
        raise TypeError(f"expected a list of coordinates, not {numbers!r}")
    coordinates = [
        x for item in numbers for x in (item if isinstance(item, list | tuple) else [item])
    ]
    if len(coordinates) % 2:
        raise ValueError(f"expected x, y pairs, got {len(coordinates)} coordinates")
    return tuple(map(float, coordinates))


def parse_box_points(left: float, top: float, right: float, bottom: float) -> tuple[float, ...]:
    """Return the four corners of a box as flat coordinates, clockwise from the top left."""
    if right < left or bottom < top:
        raise ValueError(f"box {left:g},{top:g},{right:g},{bottom:g} is not x0,y0,x1,y1")
    return left, top, right, top, right, bottom, left, bottom


def parse_text(value: Any) -> str:
    """Return `value` as a string, "" for None. Some tools store a text such as 4072 as a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise TypeError(f"the text {value!r} is not a string")
    return "" if value is None else str(value)


def is_truthy_flag(flag: Any) -> bool:
    """Return whether the JSON `flag` is true, also if it is stored as a string."""
    return str(flag).strip().lower() not in ("false", "0", "none", "no", "")


def infer_split_role(split: Any) -> Role | None:
    """Map a `split` name to "train", "test" or, if empty, None. Validation counts as test."""
    match parse_text(split).strip().lower():
        case "":
            return None
        case "train" | "training":
            return "train"
        case "test" | "val" | "valid" | "validation":
            return "test"
    raise ValueError(f"split {split!r} is neither train nor test")
