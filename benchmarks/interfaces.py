"""Compares the output and latency of one edit through Python, the command line and HTTP."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from benchmarks.server import Server, start_server
from stedit import Editor
from stedit.imaging.region import Box
from stedit.imaging.saving import encode_image
from stedit.inference.text_search import TextLocator
from stedit.storage.path import StoragePath, open_store

_SIZES = {"as given": None, "24 megapixels": (6000, 4000), "50 megapixels": (8660, 5774)}


def main(
    image_file: Path,
    word: Annotated[str, typer.Argument(help="A word in the image.")],
    store: str | None = None,
) -> None:
    store_path = open_store(store)
    original = Image.open(image_file)
    report = {}
    bounds = TextLocator(original).find_matches(word)[0].oriented.region.bounds
    with start_server(store_path) as server, TemporaryDirectory() as directory:
        for name, size in _SIZES.items():
            image = original.resize(size or original.size)
            file = Path(directory, "photo.jpg")
            image.save(file, quality=92)
            scale = np.tile(np.divide(image.size, original.size), 2)
            box = Box(*map(int, bounds * scale))
            report[name] = compare_interfaces(file, box, store_path, server)
    print(json.dumps(report))


def compare_interfaces(file: Path, box: Box, store: StoragePath, server: Server) -> dict[str, Any]:
    editor = Editor.load(store=store)
    out = file.with_name("out.png")
    box_text = str(tuple(box))
    arguments = [
        sys.executable,
        "-m",
        "stedit",
        "edit",
        str(file),
        "--text=HARBOR",
        f"--box={box_text}",
    ]

    def run_command() -> bytes:
        subprocess.run(
            [*arguments, f"--out={out}", f"--store={store}"], check=True, capture_output=True
        )
        return out.read_bytes()

    interfaces: dict[str, Callable[[], bytes]] = {
        "python": lambda: encode_image(editor.edit(file, "HARBOR", box=box), out),
        "command": run_command,
        "http": lambda: server.post_edit(file.read_bytes(), text="HARBOR", box=box_text).content,
    }
    seconds = {}
    results = []
    for name, run_edit in interfaces.items():
        times = []
        for _ in range(3):
            start_time = time.monotonic()
            png = run_edit()
            times.append(time.monotonic() - start_time)
        seconds[name] = round(median(times), 2)
        results.append(np.asarray(Image.open(BytesIO(png))))
    changed = np.any([(result != np.asarray(Image.open(file))).any(2) for result in results], 0)
    inside = int(changed[box.slices].sum())
    return {
        "seconds": seconds,
        "identical": all(np.array_equal(result, results[0]) for result in results),
        "changed_inside": inside,
        "changed_outside": int(changed.sum()) - inside,
    }


if __name__ == "__main__":
    typer.run(main)
