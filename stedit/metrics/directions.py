"""Whether higher or lower values of each metric are better."""

from typing import Literal

type Direction = Literal["higher", "lower"]

DIRECTIONS: dict[str, Direction] = {
    "score": "higher",
    "accuracy": "higher",
    "ned": "higher",
    "copy_rate": "lower",
    "ink_error": "lower",
    "style_match": "higher",
    "color_match": "higher",
    "font_match": "higher",
    "psnr": "higher",
    "ssim": "higher",
    "lpips": "lower",
    "fid": "lower",
    "forgetting": "lower",
    "backward_transfer": "higher",
    "forward_transfer": "higher",
    "final_minus_joint": "higher",
}
"""`ceiling` has no direction: it measures the recognizer, and is equal for all systems."""
DIRECTION_LEGEND = "↑ higher is better, ↓ lower is better."
_ARROWS = {"higher": "↑", "lower": "↓"}


def format_with_direction(name: str) -> str:
    """Return `name`, followed by an arrow if it is a metric with a direction."""
    return f"{name} {_ARROWS[DIRECTIONS[name]]}" if name in DIRECTIONS else name
