"""Segmentation of a region into text and background, without a model."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.region import Region
from stedit.imaging.window import Window

_CROP_HEIGHT = 48
_MIDDLE_ROWS = slice(10, -10)
_BORDER_MASK = np.pad(np.zeros((18, 86), bool), ((3, 3), (5, 5)), constant_values=True)
_MIN_TEXT_CONTRAST = 18.0
_MIN_LINE_HEIGHT = 0.5
_MIN_INSET = 0.05


class Foreground(NamedTuple):
    """The mask, RGB color and contrast of a region's text."""

    mask: Mask
    """The text's pixels in the rectified region."""
    color: NDArray[np.float32]
    contrast: float
    """RGB distance between the text and its background."""

    @property
    def is_blank(self) -> bool:
        return self.contrast < _MIN_TEXT_CONTRAST


def compute_foreground_axis(view: Pixels) -> NDArray[np.float32]:
    """Return the unit RGB vector from background to text. The text must roughly fill `view`."""
    thumbnail = cv2.resize(view, (96, 24), interpolation=cv2.INTER_AREA).astype(np.float32)
    middle = thumbnail[7:-7, 8:-8]
    # In the middle of the line, almost all horizontal color gradients come from strokes.
    gradients = (middle[:, 2:] - middle[:, :-2]).reshape(-1, 3)
    axis: NDArray[np.float32] = np.linalg.eigh(gradients.T @ gradients)[1][:, -1]
    intensities = np.sort((middle @ axis).ravel())
    low = intensities[len(intensities) // 20]
    high = intensities[-len(intensities) // 20]
    # Of the two colors in the middle, the background is the one that extends to the border.
    level = (thumbnail[_BORDER_MASK] @ axis - low) / (high - low + 1e-3)
    low_score, high_score = (np.exp(-np.square(3 * (level - target))).sum() for target in (0, 1))
    return axis if low_score >= high_score else -axis


def find_foreground(image: Pixels, region: Region) -> Foreground:
    """Segment the text of `region` by Otsu's threshold along the background-to-text color axis."""
    crop = crop_line(image, region)
    return split_along_axis(crop, compute_foreground_axis(crop))


def crop_line(image: Pixels, region: Region) -> NDArray[np.float32]:
    """Return `region` rectified to a height of 48 pixels, as float32."""
    width = int(np.clip(_CROP_HEIGHT * region.aspect, _CROP_HEIGHT // 2, 16 * _CROP_HEIGHT))
    return Window.from_region(region, (width, _CROP_HEIGHT)).render_view(image).astype(np.float32)


def split_along_axis(crop: NDArray[np.float32], axis: NDArray[np.float32]) -> Foreground:
    """Threshold a `crop_line` result. The text is the class that the RGB `axis` points to."""
    intensity = crop @ axis
    # Subtract uneven illumination, which would otherwise dominate low-contrast text.
    intensity -= cv2.blur(intensity[_MIDDLE_ROWS].mean(0, keepdims=True), (2 * _CROP_HEIGHT + 1, 1))
    levels = cv2.normalize(intensity, intensity, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    foreground_mask = levels > cv2.threshold(levels[_MIDDLE_ROWS], 0, 1, cv2.THRESH_OTSU)[0]
    stroke_mask = foreground_mask[_MIDDLE_ROWS]
    colors = crop[_MIDDLE_ROWS]
    levels = levels[_MIDDLE_ROWS]
    if stroke_mask.all() or not stroke_mask.any():
        return Foreground(np.zeros_like(foreground_mask), crop.mean((0, 1)), 0.0)
    # Stroke edges are mixed with the background; take the color from the higher-contrast half.
    color = np.median(colors[stroke_mask & (levels >= np.median(levels[stroke_mask]))], axis=0)
    contrast = np.linalg.norm(color - np.median(colors[~stroke_mask], axis=0))
    return Foreground(foreground_mask, color, float(contrast))


def find_text_box(image: Pixels, region: Region) -> NormalizedBox:
    """Return the box of the region's text, for new text to reuse; the default box if blank."""
    bounds = measure_text_bounds(find_foreground(image, region))
    return NormalizedBox() if bounds is None else clamp_text_box(bounds[0])


def measure_text_bounds(foreground: Foreground) -> tuple[NormalizedBox, float] | None:
    """Return the text's bounds and baseline in fractions of the region, or None if it is blank."""
    if foreground.is_blank:
        return None
    # Pixel rows in the line's body cross many edges; rows in a sign's border or underline do not.
    edge_counts = (foreground.mask[:, 1:] != foreground.mask[:, :-1]).sum(1)
    body = _find_longest_run(edge_counts >= max(2, 0.3 * np.percentile(edge_counts, 80)))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(foreground.mask.view(np.uint8))
    body_areas = np.bincount(labels[body].ravel(), minlength=len(stats))
    letter_labels = np.flatnonzero(body_areas[1:]) + 1
    height, width = foreground.mask.shape
    left, top, widths, heights = stats[letter_labels, :4].T
    # A thin component at either end belongs to neighboring text or to the surroundings.
    is_letter = (left + widths > 0.03 * width) & (left < 0.97 * width)
    if not is_letter.any():
        return NormalizedBox(), NormalizedBox().bottom
    # Include ascenders and descenders, but not an adjacent line that they may touch.
    max_extension = 0.45 * (body.stop - body.start)
    y_range = np.clip(
        [top[is_letter].min(), (top + heights)[is_letter].max()],
        body.start - max_extension,
        body.stop + max_extension,
    )
    x_min = left[is_letter].min() / width
    x_max = (left + widths)[is_letter].max() / width
    return NormalizedBox(x_min, y_range[0] / height, x_max, y_range[1] / height), body.stop / height


def clamp_text_box(box: NormalizedBox) -> NormalizedBox:
    """Return `box` clamped to the region, with a minimum height and a minimum vertical margin."""
    height = min(max(box.bottom - box.top, _MIN_LINE_HEIGHT), 1 - 2 * _MIN_INSET)
    top = min(max((box.top + box.bottom - height) / 2, _MIN_INSET), 1 - _MIN_INSET - height)
    return NormalizedBox(max(float(box.left), 0.0), top, min(float(box.right), 1.0), top + height)


def find_runs(flags: Mask) -> NDArray[np.intp]:
    """Return the (start, stop) of each run of true values in `flags`, shape (run_count, 2)."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _find_longest_run(flags: Mask) -> slice:
    runs = find_runs(flags).tolist()
    start, stop = max(runs, key=lambda run: run[1] - run[0], default=(0, 0))
    return slice(start, stop)
