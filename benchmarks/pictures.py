"""Generates the images in docs/images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from benchmarks.unseen_fonts import FONTS, make_pair
from stedit import Editor
from stedit.data.synthetic.scenes import generate_sample
from stedit.evaluation.model_editing import edit_samples
from stedit.evaluation.predictors import Baseline
from stedit.evaluation.protocols import build_evaluation_sample
from stedit.imaging.arrays import Pixels
from stedit.imaging.glyphs import render_glyph_strip
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import get_image_size, resize_image, resize_to_fit
from stedit.languages import LANGUAGES
from stedit.runs.results import EvaluationConfig

_CELL = (216, 64)
_FONT = "DejaVuSans"
_GREETINGS = {
    "ar": "أهلاً وسهلاً",
    "en": "Welcome",
    "fr": "Déjà ouvert",
    "zh": "欢迎光临",
    "de": "Grüß Gott",
    "ko": "환영합니다",
    "ja": "ようこそ",
    "it": "Caffè aperto",
    "bn": "শুভেচ্ছা",
    "hi": "हार्दिक स्वागत",
    "ru": "Привет",
    "th": "ยินดีต้อนรับ",
    "sw": "Karibu",
}


def main(
    nano: Annotated[str, typer.Argument(help="The run of `stedit quickstart`.")],
    micro: Annotated[str, typer.Argument(help="The run of `stedit quickstart --recipe micro`.")],
    output_directory: Path = Path("docs/images"),
    store: str | None = None,
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    editors = [Editor.load(model, store) for model in (nano, micro)]
    samples = [
        build_evaluation_sample(generate_sample("test", index, 0, _FONT), EvaluationConfig())
        for index in range(8)
    ]
    results = edit_samples(editors[0], samples)
    pairs = zip(samples, results, strict=True)
    cells = [image for sample, result in pairs for image in (sample.source, result)]
    rows = [cells[start : start + 4] for start in range(0, len(cells), 4)]
    _save_grid(rows, output_directory / "edits.png")

    samples = [
        build_evaluation_sample(make_pair(number, font), EvaluationConfig())
        for number, font in enumerate(FONTS)
    ]
    columns = {
        "Source": [sample.source for sample in samples],
        "overlay": Baseline("overlay").predict(samples),
        "nano": edit_samples(editors[0], samples),
        "micro": edit_samples(editors[1], samples),
        "True target": [sample.ground_truth for sample in samples],
    }
    headers = list(map(_render_label, columns))
    _save_grid(
        [headers, *map(list, zip(*columns.values(), strict=True))],
        output_directory / "unseen-fonts.jpg",
    )

    rows = []
    for index, (code, language) in enumerate(LANGUAGES.items()):
        pair = generate_sample("test", 100 + index, 0, _FONT, code)
        assert pair.target is not None
        prompt = _render_prompt(_GREETINGS[code], code)
        rows.append([_render_label(language.name), prompt, pair.source, pair.target])
    regional = [_render_prompt("直角 骨", code) for code in ("zh", "zh-Hant", "ja")]
    mixed = [_render_prompt(text) for text in ("فندق Tokyo 東京", "Gate 12 بوابة")]
    rows.append([_render_label("zh, zh-Hant, ja"), *regional])
    vertical = np.rot90(_render_prompt("コーヒー", vertical=True), -1)
    rows.append([_render_label("Mixed; vertical"), *mixed, vertical])
    _save_grid(rows, output_directory / "languages.png")


def _render_prompt(text: str, language: str | None = None, vertical: bool = False) -> Pixels:
    return render_glyph_strip(render_text(text, _FONT, language, vertical), _CELL)


def _render_label(text: str) -> Pixels:
    coverage = render_text(text, _FONT).coverage
    small = 255 - resize_image(coverage, (coverage.shape[1] // 3, coverage.shape[0] // 3))
    return _center_in_cell(np.dstack([small] * 3))


def _center_in_cell(image: Pixels) -> Pixels:
    cell = Image.new("RGB", _CELL, "white")
    cell.paste(Image.fromarray(image), ((np.array(_CELL) - get_image_size(image)) // 2).tolist())
    return np.asarray(cell)


def _save_grid(rows: Sequence[Sequence[Pixels | None]], file: Path) -> None:
    def make_cell(image: Pixels | None) -> Pixels:
        assert image is not None, "the editor rejected every region of a sample"
        centered = _center_in_cell(resize_to_fit(np.ascontiguousarray(image), _CELL))
        return np.pad(centered, ((2, 2), (2, 2), (0, 0)), constant_values=255)

    grid = np.vstack([np.hstack(list(map(make_cell, row))) for row in rows])
    Image.fromarray(grid).save(file, quality=92)


if __name__ == "__main__":
    typer.run(main)
