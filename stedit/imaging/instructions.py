"""DiffSTE's instructions, and the color and font names in them."""

import functools
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ImageColor

_COMMON_COLOR_COUNT = 256
_QUOTED_TEXT_PATTERN = re.compile(
    r'["“„«]([^"“”„«»]*)["”“»]|(?<!\w)[\'\u2018](.+?)[\'\u2019](?!\w)'
)


def format_instruction(text: str, color: str | None = None, font: str | None = None) -> str:
    """Return an instruction such as 'Write "Open" in color: red and font: DejaVuSans'."""
    attributes = []
    if color:
        attributes.append(f"color: {color}")
    if font:
        attributes.append(f"font: {get_font_name(font)}")
    suffix = f" in {' and '.join(attributes)}" if attributes else ""
    return f'Write "{text}"{suffix}'


def get_font_name(font: str) -> str:
    """Return the name of an installed font or font file, without extension or "-Regular"."""
    return Path(font).name.removesuffix(".ttf").removesuffix(".otf").removesuffix("-Regular")


def parse_quoted_text(instruction: str) -> list[str]:
    return [double or single for double, single in _QUOTED_TEXT_PATTERN.findall(instruction)]


@functools.cache
def load_xkcd_colors() -> dict[str, tuple[int, ...]]:
    """Return the RGB values of the XKCD color names, most common name first."""
    from matplotlib.colors import XKCD_COLORS  # Slow to import.

    entries = reversed(XKCD_COLORS.items())
    return {name.removeprefix("xkcd:"): ImageColor.getrgb(str(code)) for name, code in entries}


def compute_color_distance(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return the CIEDE2000 distance between RGB colors on the 0-255 scale, with broadcasting."""
    from skimage.color import deltaE_ciede2000, rgb2lab  # Slow to import.

    rgb_pair = np.broadcast_arrays(np.divide(first, 255), np.divide(second, 255))
    return deltaE_ciede2000(*(rgb2lab(x.clip(0, 1)) for x in rgb_pair))


def get_color_name(color: ArrayLike) -> str:
    """Return the XKCD name nearest to RGB `color`.

    Only the most common names are candidates, because a model is most likely to have seen them.
    """
    common_colors = list(load_xkcd_colors().items())[:_COMMON_COLOR_COUNT]
    names, colors = zip(*common_colors, strict=True)
    return names[compute_color_distance(colors, color).argmin()]
