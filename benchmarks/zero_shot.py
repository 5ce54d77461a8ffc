"""Uncurated edits of the first test scenes with instructions unlike any in training.

python -m benchmarks.zero_shot MODEL SHEET
"""

from pathlib import Path

import typer
from matplotlib.figure import Figure

from stedit import Editor
from stedit.config.loader import load_recipe
from stedit.data.synthetic.generation import generate_split_sample
from stedit.imaging.loading import to_rgb
from stedit.imaging.window import Window

_SCENE_COUNT = 4
_TEMPLATE_PREFIX = 'Write "TEXT" in color: red and font: '
INSTRUCTIONS = {
    "as in training": [f"{_TEMPLATE_PREFIX}DejaVuSans", f"{_TEMPLATE_PREFIX}DejaVuSerif-Bold"],
    "new variant": [
        f"{_TEMPLATE_PREFIX}{x}" for x in ("DejaVuSans-Oblique", "DejaVuSerif-BoldItalic")
    ],
    "two fonts": [f"{_TEMPLATE_PREFIX}DejaVuSans and DejaVuSerif-Bold"],
    "plain words": [
        'A mango-colored word "TEXT"',
        'The word "TEXT" is colored in a delicate shade of lilac',
        'The color of word "TEXT" is like a blazing inferno',
    ],
}


def main(model: str, sheet: Path, store: str | None = None) -> None:
    editor = Editor.load(model, store)
    recipe = load_recipe("diffste-nano")
    rows = [(kind, template) for kind, group in INSTRUCTIONS.items() for template in group]
    figure = Figure(figsize=(11, 0.65 * len(rows)), layout="constrained")
    axes = figure.subplots(len(rows), _SCENE_COUNT)
    for column in range(_SCENE_COUNT):
        scene = generate_split_sample(recipe, "test", column)
        [label] = scene.labels
        window = Window.from_region(scene.get_region(label), (192, 72), (12, 12))
        for row, (kind, template) in enumerate(rows):
            instruction = template.replace("TEXT", label.target_text)
            edited = editor.edit(scene.source, polygon=label.polygon, instruction=instruction)
            axes[row, column].imshow(window.render_view(to_rgb(edited)))
            axes[row, column].set(xticks=[], yticks=[])
            axes[row, 0].set_ylabel(
                f"{kind}:\n{template}", rotation=0, ha="right", va="center", size=8
            )
    figure.savefig(sheet, dpi=100)


if __name__ == "__main__":
    typer.run(main)
