"""Time and memory of `stedit prepare` on AnyWord files of three sizes."""

import io
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import typer
from PIL import Image, ImageDraw, ImageFont

_REGION_COUNT = 5
_FONT = ImageFont.load_default(36)


def main(
    images: Annotated[int, typer.Option(help="Images in the smaller dataset.")] = 2000,
    items: Annotated[int, typer.Option(help="Items in the label-only dataset.")] = 500_000,
) -> None:
    runs = {}
    for name, count in {"small": images, "large": 10 * images, "labels": items}.items():
        with TemporaryDirectory(prefix="stedit-benchmark-") as temporary_directory:
            file = write_anyword(Path(temporary_directory), count, with_images=name != "labels")
            runs[name] = {"items": count, "json_mb": round(file.stat().st_size / 1e6)}
            # Pairs are capped at 4,000 by default, which would understate the larger run's time.
            command = ["prepare", f"anyword:{file}", f"--make-pairs={count // 10}"]
            runs[name] |= _measure_command(
                [*command, f"--store={temporary_directory}/store"], name == "labels"
            )
    ratios = {
        key: round(runs["large"][key] / runs["small"][key], 2) for key in ("seconds", "worker_mb")
    }
    print(json.dumps(runs | {"large_over_small": ratios}))


def write_anyword(directory: Path, count: int, with_images: bool) -> Path:
    (directory / "imgs").mkdir()
    rng = Random(0)
    file = directory / "data.json"
    with file.open("w") as out:
        out.write('{"data_root": "", "data_list": [')
        for index in range(count):
            annotations = [_sample_annotation(rng, row) for row in range(_REGION_COUNT)]
            item = {
                "img_name": f"{index}.jpg",
                "caption": "a sign " * 12,
                "annotations": annotations,
            }
            if index > 0:
                out.write(",")
            out.write(json.dumps(item))
            if with_images:
                (directory / "imgs" / f"{index}.jpg").write_bytes(_render_jpeg(rng, annotations))
        out.write("]}")
    return file


def _sample_annotation(rng: Random, row: int) -> dict[str, Any]:
    left, top = rng.randrange(280), 100 * row + rng.randrange(50)
    polygon = [[left, top], [left + 220, top], [left + 220, top + 44], [left, top + 44]]
    text = "".join(rng.choices("abcdefghknopqrstuvxyz", k=8))
    return {"polygon": polygon, "text": text, "language": "Latin", "valid": True}


def _render_jpeg(rng: Random, annotations: list[dict[str, Any]]) -> bytes:
    image = Image.frombytes("RGB", (24, 24), rng.randbytes(24 * 24 * 3)).resize((512, 512))
    for entry in annotations:
        ImageDraw.Draw(image).text(entry["polygon"][0], entry["text"], "white", font=_FONT)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _measure_command(arguments: list[str], lacks_images: bool) -> dict[str, int]:
    """Run `stedit` and return its seconds and the peak RSS (MB) of driver and largest worker."""
    command = [sys.executable, "-m", "stedit", *arguments]
    peak_megabytes = Counter[str]()
    start_time = time.monotonic()
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while driver.poll() is None:
        with suppress(psutil.Error):
            children = driver.children(recursive=True)
            workers = [child for child in children if "Map(" in " ".join(child.cmdline())]
            for role, process in [("driver_mb", driver), *(("worker_mb", w) for w in workers)]:
                peak_megabytes[role] = max(peak_megabytes[role], process.memory_info().rss // 10**6)
        time.sleep(0.1)
    error = driver.stderr.read()
    # Without images, the job reads every label and then stops because they are missing.
    if driver.returncode and not (lacks_images and "image not found" in error):
        raise RuntimeError(error)
    return {"seconds": round(time.monotonic() - start_time), **peak_megabytes}


if __name__ == "__main__":
    typer.run(main)
