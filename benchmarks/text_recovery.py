"""Erases or replaces random digits, and tries to recover them from the edited image.

Each attack guesses every digit, so chance is 0.1. The attacker knows the font, the digits'
positions and the scene without text. The `control` rows add a residual of one gray level to an edit
of other digits, and show what each attack recovers when there is something to recover.
"""

import json
import math
from collections.abc import Callable, Iterator
from itertools import product
from random import Random
from typing import Annotated, Literal, NamedTuple

import cv2
import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy.stats import binom

from stedit import Editor
from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.fonts import resolve_font_path
from stedit.imaging.loading import decode_rgb
from stedit.imaging.region import Box
from stedit.ocr import ppocr

type Operation = Literal["erase", "replace", "control"]
OPERATIONS: tuple[Operation, ...] = ("erase", "replace", "control")
_DIGITS = "0123456789"
_RESIDUAL_LEVELS = 1
_FALSE_ALARM_RATE = 0.001


class Scenario(NamedTuple):
    background: Literal["flat", "noise", "gradient", "texture"] = "flat"
    font_size: int = 56
    digit_count: int = 4
    """Per line."""
    line_count: int = 1
    jpeg_quality: int | None = None
    shadow: bool = False

    @property
    def font(self) -> ImageFont.FreeTypeFont:
        return ImageFont.truetype(resolve_font_path("DejaVuSans"), self.font_size)

    @property
    def cells(self) -> list[Box]:
        """The box of each digit, in reading order."""
        size = self.font_size
        width, height = round(0.64 * size), round(1.1 * size)
        return [
            Box(
                size + x * width, size + y * height, size + (x + 1) * width, size + (y + 1) * height
            )
            for y, x in product(range(self.line_count), range(self.digit_count))
        ]

    @property
    def box(self) -> Box:
        padding = max(2, self.font_size // 14)
        first, last = self.cells[0], self.cells[-1]
        return Box(first.left - padding, first.top, last.right + padding, last.bottom)

    @property
    def new_text(self) -> str:
        return "\n".join([("WALKTHERIVER" * 2)[: self.digit_count]] * self.line_count)


SCENARIOS = {
    "flat": Scenario(),
    "noise": Scenario("noise"),
    "gradient": Scenario("gradient"),
    "texture": Scenario("texture"),
    "jpeg": Scenario("gradient", jpeg_quality=75),
    "shadow": Scenario("noise", shadow=True),
    "small": Scenario("noise", font_size=16),
    "large": Scenario("noise", font_size=200),
    "long": Scenario("noise", font_size=32, digit_count=16),
    "two lines": Scenario("noise", font_size=32, digit_count=6, line_count=2),
}


def render_coverage(scenario: Scenario, digits: str) -> Pixels:
    """Return the float32 coverage of `digits` over the whole image."""
    box, font = scenario.box, scenario.font
    canvas = Image.new("L", (box.right + scenario.font_size, box.bottom + scenario.font_size))
    draw = ImageDraw.Draw(canvas)
    for cell, digit in zip(scenario.cells, digits, strict=False):
        draw.text(
            ((cell.left + cell.right) // 2, (cell.top + cell.bottom) // 2), digit, 255, font, "mm"
        )
    return np.asarray(canvas, np.float32) / 255


def render_scene(scenario: Scenario, digits: str, seed: int) -> Pixels:
    """Return light `digits` on a dark background. Only the noise and texture depend on `seed`."""
    coverage = render_coverage(scenario, digits)[..., None]
    height, width = coverage.shape[:2]
    rng = np.random.default_rng(seed)
    scene = np.full((height, width, 3), (52, 52, 60), np.float32)
    if scenario.background == "gradient":
        scene += np.add.outer(np.linspace(0, 20, height), np.linspace(0, 50, width))[..., None]
    if scenario.background == "texture":
        texture = rng.normal(0, 12, (height // 5, width // 5))
        scene += cv2.resize(texture, (width, height))[..., None]
    if scenario.shadow:
        shifted = np.roll(coverage, scenario.font_size // 16, (0, 1))
        scene -= 25 * cv2.GaussianBlur(shifted, (0, 0), scenario.font_size / 40)[..., None]
    scene += coverage * (240 - scene)
    if scenario.background == "noise":
        scene += rng.normal(0, 4, (height, width, 1))
    image = scene.round().clip(0, 255).astype(np.uint8)
    if scenario.jpeg_quality is None:
        return image
    options = [cv2.IMWRITE_JPEG_QUALITY, scenario.jpeg_quality]
    return decode_rgb(cv2.imencode(".jpg", image[..., ::-1], options)[1])


class Trials(NamedTuple):
    """Arrays have one gray image per trial."""

    digits: list[str]
    edited: NDArray[np.float32]
    empty: NDArray[np.float32]
    """The same scenes without text."""


def run_trials(
    edit_image: Callable[[Pixels, str, Box], Pixels],
    scenario: Scenario,
    operation: Operation,
    count: int,
) -> Trials:
    """Edit `count` scenes of random digits with `edit(image, new_text, box)`."""
    all_digits = []
    edited = []
    empty = []
    for seed in range(count):
        rng = Random(f"{scenario}/{seed}")
        digits, decoy = ("".join(rng.choices(_DIGITS, k=len(scenario.cells))) for _ in range(2))
        image = render_scene(scenario, decoy if operation == "control" else digits, seed)
        new_text = scenario.new_text if operation == "replace" else ""
        gray = edit_image(image, new_text, scenario.box).mean(2)
        if operation == "control":
            gray += np.round(_RESIDUAL_LEVELS * render_coverage(scenario, digits))
        all_digits.append(digits)
        edited.append(gray)
        empty.append(render_scene(scenario, "", seed).mean(2))
    return Trials(all_digits, np.array(edited, np.float32), np.array(empty, np.float32))


def compute_recovery_rates(
    trials: Trials, scenario: Scenario, ocr: bool = True
) -> dict[str, float]:
    """Return the fraction of digits that each attack recovers."""
    guesses: dict[str, list[str]] = {}
    for name, maps in _compute_attack_maps(trials, scenario):
        guesses[f"{name} template"] = _match_templates(maps, scenario)
        if ocr and name == "contrast":
            guesses[f"{name} ocr"] = [_read_digits(image, scenario) for image in maps]
    expected = np.array(list("".join(trials.digits)))
    return {
        name: float(np.mean(np.array(list("".join(guess))) == expected))
        for name, guess in guesses.items()
    }


def compute_chance_limit(digit_count: int) -> float:
    """Return the recovery rate that guessing exceeds in one trial set of a thousand."""
    return float(binom.isf(_FALSE_ALARM_RATE, digit_count, 0.1)) / digit_count


def _compute_attack_maps(trials: Trials, scenario: Scenario) -> Iterator[tuple[str, Pixels]]:
    """Yield images in which a trace of the old digits would be bright, or else dark."""
    sigma = max(0.7, scenario.font_size / 50)

    def blur_images(images: Pixels) -> Pixels:
        return np.array([cv2.GaussianBlur(image, (0, 0), sigma) for image in images])

    background = np.median(trials.empty, axis=0)
    new_strokes = np.array([_find_new_strokes(x - background, scenario) for x in trials.edited])
    visible = np.where(new_strokes, 0, trials.edited - background)
    yield "contrast", blur_images(visible)
    variance = np.sqrt(blur_images(np.square(visible - blur_images(visible))))
    yield "variance", variance
    yield "smoothness", -variance
    # Subtracting the typical edit leaves whatever the old digits changed, in new strokes too.
    yield "residual", blur_images(trials.edited - np.median(trials.edited, axis=0))
    # Pixels that equal the empty scene's were preserved, so they were not under a stroke.
    yield "changed", blur_images((np.abs(trials.edited - trials.empty) > 0.1) * np.float32(1))


def _find_new_strokes(difference: Pixels, scenario: Scenario) -> Mask:
    side = 2 * max(1, scenario.font_size // 20) + 1
    return cv2.dilate((difference > 50).view(np.uint8), np.ones((side, side), np.uint8)).view(bool)


def _match_templates(maps: Pixels, scenario: Scenario) -> list[str]:
    """Return for each map the digit whose rendering correlates best with each cell."""
    first_cell = scenario.cells[0].slices
    templates = np.array([render_coverage(scenario, x)[first_cell].ravel() for x in _DIGITS])
    templates -= templates.mean(1, keepdims=True)
    templates /= np.linalg.norm(templates, axis=1, keepdims=True)
    cells = np.stack([maps[:, *cell.slices].reshape(len(maps), -1) for cell in scenario.cells], 1)
    return ["".join(map(str, indices)) for indices in (cells @ templates.T).argmax(2)]


def _read_digits(attack_map: Pixels, scenario: Scenario) -> str:
    """Return the digits that the recognizer reads after auto-contrast, padded with `?`."""
    lines = []
    for first_cell in scenario.cells[:: scenario.digit_count]:
        crop = attack_map[
            first_cell.top : first_cell.bottom, scenario.box.left : scenario.box.right
        ]
        low, high = np.percentile(crop, [1, 99])
        gray = (255 * np.clip((crop - low) / (high - low + 1e-3), 0, 1)).astype(np.uint8)
        [text] = ppocr.recognize_lines(None, [cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)])
        digits = "".join(character for character in text if character in _DIGITS)
        lines.append(digits[: scenario.digit_count].ljust(scenario.digit_count, "?"))
    return "".join(lines)


def main(
    model: str = "best",
    store: str | None = None,
    digits: Annotated[int, typer.Option(help="Digits per scenario and operation.")] = 200,
    scenario: Annotated[list[str] | None, typer.Option(help="Run only these scenarios.")] = None,
    ocr: Annotated[bool, typer.Option(help="Also run the recogniser, which is slow.")] = True,
) -> None:
    editor = Editor.load(model, store)

    def edit_image(image: Pixels, text: str, box: Box) -> Pixels:
        return np.asarray(editor.edit(image, text, box=box))

    for name, operation in product(scenario or SCENARIOS, OPERATIONS):
        selected_scenario = SCENARIOS[name]
        trial_count = math.ceil(digits / len(selected_scenario.cells))
        trials = run_trials(edit_image, selected_scenario, operation, trial_count)
        rates = compute_recovery_rates(trials, selected_scenario, ocr)
        limit = compute_chance_limit(trial_count * len(selected_scenario.cells))
        rounded = {key: round(rate, 3) for key, rate in (rates | {"chance limit": limit}).items()}
        print(json.dumps({"scenario": name, "operation": operation} | rounded), flush=True)


if __name__ == "__main__":
    typer.run(main)
