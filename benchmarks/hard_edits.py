"""The editor against the paper's single pass, on the paper's failure cases and difficult regions.

Scenes have held-out fonts and words, with the colors, surfaces and camera effects of the synthetic
data. OCR detects the lines itself, independently of the editor's layout.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Annotated

import cv2
import numpy as np
import typer
from PIL import Image, ImageDraw, ImageFont

from benchmarks.unseen_fonts import FONTS
from stedit import Editor, InputError
from stedit.data.synthetic import appearance
from stedit.data.synthetic.words import sample_word
from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.conditioning import Edit
from stedit.imaging.fonts import resolve_font_path
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.window import get_image_size, resize_to_fit
from stedit.inference.model_passes import edit_in_single_pass
from stedit.metrics.confidence_intervals import compute_proportion_interval
from stedit.ocr import ppocr
from stedit.ocr.recognizers import crop_text_line

_MIN_CONTRAST = 50
_TILE = (220, 110)


@dataclass(frozen=True, eq=False)
class Sign:
    """A scene with its text region, its source text (`old`) and its target text (`new`)."""

    image: Pixels
    polygon: Points
    source_text: str
    target_text: str
    unwarp_crop: Callable[[Pixels], Pixels]
    """Maps `photo`, or an edit of it, to the unwarped crop of the text region."""


def sample_text(rng: Random, length: int, spaces: bool = True) -> str:
    """Return held-out words with `length` characters in total, in one letter case."""
    separator = " " if spaces else ""
    while True:
        words = [sample_word(rng, "test", min(length, 12))]
        while len(separator.join(words)) < length:
            words.append(sample_word(rng, "test", 9))
        text = separator.join(words)
        if len(text) == length and (spaces or length < 4 or text.isalpha()):
            return rng.choice([str.lower, str.title, str.upper])(text)


def sample_lines(rng: Random, count: int) -> str:
    case = rng.choice([str.lower, str.title, str.upper])
    return case("\n".join(sample_text(rng, rng.randint(6, 14)) for _ in range(count)))


def render_sign(rng: Random, old: str, new: str, at_edge: bool = False) -> Sign:
    """Render the text `old` with a random font, colors and camera effects."""
    em = round(math.exp(rng.uniform(math.log(24), math.log(72))))
    font = ImageFont.truetype(resolve_font_path(rng.choice(FONTS)), em)
    spacing = round(em * rng.uniform(0, 0.4)) - round(0.05 * em)
    align = rng.choice(["left", "center"])
    bounds = ImageDraw.Draw(Image.new("L", (1, 1))).multiline_textbbox(
        (0, 0), old, font, spacing=spacing, align=align
    )
    padding = [em * rng.uniform(0.04, 0.25) for _ in range(4)]
    corner = np.array([0, 0] if at_edge else [em + padding[0], em + padding[1]]).round()
    extent = np.subtract(bounds[2:], bounds[:2])
    box = Box(*np.hstack([corner - padding[:2], corner + extent + padding[2:]]).clip(0).astype(int))
    canvas = Image.new("L", (box.right + em, box.bottom + em))
    origin = (corner - bounds[:2]).tolist()
    ImageDraw.Draw(canvas).multiline_text(origin, old, 255, font, spacing=spacing, align=align)

    background = appearance.sample_color(rng)
    color = appearance.sample_contrasting_color(rng, background, _MIN_CONTRAST)
    paint = appearance.TextPaint.sample(rng, color)
    contrast = abs(appearance.compute_luma(paint.color) - appearance.compute_luma(background))
    background_image = appearance.sample_background(
        rng, background, canvas.size, min(0.18 * contrast, 24)
    )
    camera = appearance.Camera.sample(rng, canvas.size, 0.04 * em, min(0.06 * contrast, 6))
    coverage = np.asarray(canvas, np.float32) / 255
    image = camera.apply_effects(paint.paint_text(background_image, coverage, 0.73 * em))
    return Sign(image, get_box_corners(*box), old, new, lambda image: image[box.slices])


def warp_sign(
    sign: Sign, forward: Callable[[Points], Points], backward: Callable[[Points], Points]
) -> Sign:
    """Warp `sign`. `forward` maps source points to warped points, and `backward` inverts it."""
    top_left, top_right, bottom_right, bottom_left = sign.polygon
    edges = np.linspace(top_left, top_right, 12), np.linspace(bottom_right, bottom_left, 12)
    outline = forward(np.vstack(edges))
    low = outline.min(0) - 20
    size = np.ceil(outline.max(0) + 20 - low).astype(int).tolist()

    def remap_image(image: Pixels, mapping: Callable[[Points], Points], shape: list[int]) -> Pixels:
        grid = np.dstack(np.meshgrid(*map(np.arange, shape))) + 0.5
        x, y = cv2.split((mapping(grid) - 0.5).astype(np.float32))
        return cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)

    def unwarp_image(image: Pixels) -> Pixels:
        return sign.unwarp_crop(
            remap_image(image, lambda p: forward(p) - low, [*get_image_size(sign.image)])
        )

    image = remap_image(sign.image, lambda points: backward(points + low), size)
    return replace(sign, image=image, polygon=outline - low, unwarp_crop=unwarp_image)


def rotate_sign(sign: Sign, degrees: float) -> Sign:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotation = np.array([[cos, sin], [-sin, cos]])
    return warp_sign(sign, lambda points: points @ rotation, lambda points: points @ rotation.T)


def bend_sign(sign: Sign, degrees: float) -> Sign:
    """Bend `sign` into an arc of `degrees`: an arch if positive, a bowl if negative."""
    center = sign.polygon.mean(0)
    radius = (sign.polygon[1, 0] - sign.polygon[0, 0]) / math.radians(degrees)

    def map_forward(points: Points) -> Points:
        x, y = np.moveaxis(points - center, -1, 0)
        return np.stack([np.sin(x / radius), -np.cos(x / radius)], -1) * (radius - y)[..., None]

    def map_backward(points: Points) -> Points:
        x, y = np.moveaxis(points * np.sign(radius), -1, 0)
        return center + np.stack(
            [np.arctan2(x, -y) * radius, radius - np.sign(radius) * np.hypot(x, y)], -1
        )

    return warp_sign(sign, map_forward, map_backward)


def _sample_sign(
    rng: Random, old_length: int, new_length: int, spaces: bool = True, at_edge: bool = False
) -> Sign:
    return render_sign(
        rng, sample_text(rng, old_length, spaces), sample_text(rng, new_length, spaces), at_edge
    )


def _sample_signed(rng: Random, low: float, high: float) -> float:
    return rng.choice([-1, 1]) * rng.uniform(low, high)


CASES: dict[str, Callable[[Random], Sign]] = {
    "two lines": lambda rng: render_sign(rng, sample_lines(rng, 2), sample_lines(rng, 2)),
    "three lines": lambda rng: render_sign(rng, sample_lines(rng, 3), sample_lines(rng, 3)),
    "3 to 12": lambda rng: _sample_sign(rng, 3, 12, spaces=False),
    "12 to 3": lambda rng: _sample_sign(rng, 12, 3, spaces=False),
    "30 characters": lambda rng: _sample_sign(rng, 30, 30),
    "rotated": lambda rng: rotate_sign(_sample_sign(rng, 7, 7), _sample_signed(rng, 20, 70)),
    "vertical": lambda rng: rotate_sign(_sample_sign(rng, 7, 7), _sample_signed(rng, 90, 90)),
    "curved": lambda rng: bend_sign(_sample_sign(rng, 12, 12), _sample_signed(rng, 60, 150)),
    "at the edge": lambda rng: _sample_sign(rng, 7, 7, at_edge=True),
}


def matches_ocr_text(crop: Pixels, expected: str) -> bool:
    """Return whether OCR of `crop` equals `expected`, ignoring spaces, which OCR often drops."""
    background = np.median(crop, axis=(0, 1)).tolist()
    crop = resize_to_fit(crop, (640, 240))
    width, height = get_image_size(crop)
    pad_x, pad_y = (736 - width) // 2, (736 - height) // 2  # The detector's input size.
    canvas = cv2.copyMakeBorder(
        crop, pad_y, pad_y, pad_x, pad_x, cv2.BORDER_CONSTANT, value=background
    )
    lines: list[list[Region]] = []
    for corners in sorted(ppocr.detect_lines(canvas), key=lambda box: box[:, 1].mean()):
        if np.ptp(corners, axis=0).min() > 8:
            part = Region.from_polygon(corners, get_image_size(canvas))
            if not lines or corners[:, 1].mean() > lines[-1][0].bounds.bottom:
                lines.append([])
            lines[-1].append(part)
    parts = [part for line in lines for part in sorted(line, key=lambda part: part.bounds.left)]
    crops = [crop_text_line(canvas, part) for part in parts]
    recognized = "".join(ppocr.recognize_lines(None, crops))
    return "".join(recognized.split()) == "".join(expected.split())


def run_both_edits(editor: Editor, sign: Sign) -> tuple[Pixels, Pixels]:
    """Return the paper's single-pass edit and the editor's (the source if it is rejected)."""
    line = " ".join(sign.target_text.split())
    region = Region.from_polygon(sign.polygon, get_image_size(sign.image)).orient_for_text(line)
    pipeline = edit_in_single_pass(sign.image, Edit(region, line), 0, editor.card)
    [single_pass] = editor.run_pipelines([pipeline])
    try:
        return single_pass, np.asarray(
            editor.edit(sign.image, sign.target_text, polygon=sign.polygon)
        )
    except InputError:
        return single_pass, sign.image


def main(
    model: str = "best",
    store: str | None = None,
    scenes: Annotated[int, typer.Option(help="Scenes per case.")] = 100,
    seed: int = 0,
    case: Annotated[list[str] | None, typer.Option(help="Run only these cases.")] = None,
    sheet: Annotated[Path | None, typer.Option(help="Save the first edits of each case.")] = None,
) -> None:
    editor = Editor.load(model, store)
    report = {}
    rows = []
    for name in case or CASES:
        matches = []
        tiles: list[Pixels] = []
        for index in range(scenes):
            sign = CASES[name](Random(f"{seed}/{name}/{index}"))
            images = sign.image, *run_both_edits(editor, sign)
            expected_texts = sign.source_text, sign.target_text, sign.target_text
            crops = map(sign.unwarp_crop, images)
            matches.append(list(map(matches_ocr_text, crops, expected_texts, strict=True)))
            if index < 2:
                tiles += map(_make_tile, images)
        source_matches, single_pass, editor_matches = np.array(matches, float).T.tolist()
        bounds = compute_proportion_interval(editor_matches, range(scenes))
        interval = [round(bound, 2) for bound in bounds]
        report[name] = {"editor": fmean(editor_matches), "interval": interval}
        report[name] |= {"single_pass": fmean(single_pass), "ceiling": fmean(source_matches)}
        rows.append(np.hstack(tiles))
    if sheet:
        Image.fromarray(np.vstack(rows)).save(sheet, quality=90)
    print(json.dumps(report))


def _make_tile(image: Pixels) -> Pixels:
    small = resize_to_fit(image, (_TILE[0] - 6, _TILE[1] - 6))
    padding = np.subtract(_TILE, get_image_size(small))
    return np.pad(small, ((0, padding[1]), (0, padding[0]), (0, 0)), constant_values=255)


if __name__ == "__main__":
    typer.run(main)
