"""Seconds for each command on a small input, and on one ten times as large.

It edits with the store's best model, and adds datasets and scores to that store. With --training,
it times the commands that train, in a store of their own.
"""

import csv
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from PIL import Image

from benchmarks.hard_edits import CASES
from benchmarks.prepare_scaling import write_anyword
from benchmarks.speed.timing import measure_seconds
from stedit.cli.terminal import align_columns


def _write_edit_table(directory: Path, count: int) -> Path:
    table = directory / "edits.csv"
    with table.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "text", "polygon"])
        for index in range(count):
            sign = CASES["12 to 3"](Random(f"commands/{index}"))
            Image.fromarray(sign.image).save(directory / f"{index}.png")
            rows.writerow([f"{index}.png", sign.target_text, json.dumps(sign.polygon.tolist())])
    return table


def _build_commands(directory: Path, scale: int, image: Path, word: str) -> dict[str, list[object]]:
    """Return the arguments of each command at `scale`, keyed by its label at scale 1."""
    size = [round(side * scale**0.5) for side in (1280, 720)]
    resized_file = directory / "photo.jpg"
    Image.open(image).resize((size[0], size[1])).save(resized_file)
    labels = write_anyword(directory, 200 * scale, with_images=True)
    out = directory / "out.png"
    return {
        "glyph, 8 letters": ["glyph", "harbours" * scale, f"--out={out}"],
        "plan, 300,000 samples": ["plan", "--recipe=paper", f"data.singles={300_000 * scale}"],
        "inspect, 200 images": ["inspect", f"anyword:{labels}"],
        "prepare, 200 images": ["prepare", f"anyword:{labels}", f"--make-pairs={20 * scale}"],
        "edit --find, 1280×720": [
            "edit",
            resized_file,
            f"--find={word}",
            "--text=HARBOR",
            f"--out={out}",
        ],
        "batch, 50 photos": [
            "batch",
            _write_edit_table(directory, 50 * scale),
            f"--out={directory}/edited",
        ],
        "evaluate, 200 scenes": [
            *("evaluate", "data.singles=1", "data.pairs=1", f"data.test={200 * scale}")
        ],
    }


def _build_training_commands(directory: Path, scale: int) -> dict[str, list[object]]:
    sizes = {"train.steps": 30, "data.singles": 100, "data.pairs": 100}
    store = f"--store={directory}"
    samples = f"--samples={10 * scale}"
    common_options = [store, *(f"{key}={size * scale}" for key, size in sizes.items())]
    evaluated_options = [*common_options, f"data.test={10 * scale}"]
    return {
        "pretrain, 30 steps": ["pretrain", "--name=first", *evaluated_options],
        "cooldown, 30 steps": ["cooldown", "--name=second", *evaluated_options],
        "rate, 10 edits": [
            "rate",
            "first",
            "second",
            f"--out={directory}/page.html",
            samples,
            store,
        ],
        "ablation, 1 variant": [
            "ablation",
            "--vary=cooldown.objective.loss=squared",
            *evaluated_options,
        ],
        "languages, 2": ["languages", "--order=en,ru", samples, *common_options],
        "sweep, 2 trials": ["sweep", "sweeps/pretrain.yaml", "--trials=2", *evaluated_options],
    }


def _time_command(*arguments: object) -> str:
    command = [sys.executable, "-m", "stedit", *map(str, arguments)]
    run_command = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return f"{measure_seconds(run_command):.1f}"


def main(
    image: Path,
    word: Annotated[str, typer.Argument(help="A word in the image.")],
    training: bool = False,
) -> None:
    commands = (
        _build_training_commands if training else partial(_build_commands, image=image, word=word)
    )
    rows = {name: [name, _time_command(name), ""] for name in ("--help", "runs")}
    for scale in (1, 10):
        with TemporaryDirectory() as directory:
            for name, arguments in commands(Path(directory), scale).items():
                rows.setdefault(name, [name]).append(_time_command(*arguments))
    print(*align_columns([["", "small", "10×"], *rows.values()]), sep="\n")


if __name__ == "__main__":
    typer.run(main)
