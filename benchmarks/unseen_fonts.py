"""Writes a test set of fonts and surfaces that no synthetic training scene has.

A pair is two words in one font at one size, with the font's own spacing, on a photographed texture.
"""

import functools
import json
from random import Random
from typing import Annotated

import cv2
import numpy as np
import skimage.data
import typer
from PIL import Image, ImageDraw, ImageFont

from stedit.config.schema import SPLITS
from stedit.data.sample import Label, Sample
from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.data.synthetic import appearance
from stedit.data.synthetic.words import sample_word
from stedit.imaging.arrays import Pixels
from stedit.imaging.fonts import resolve_font_path
from stedit.imaging.region import get_box_corners
from stedit.storage.path import open_store

FACES = ("Regular", "Bold", "Italic", "BoldItalic")
FONTS = [f"{family}-{face}" for family in ("NotoSans", "NotoSerif") for face in FACES]
_MIN_CONTRAST = 70


def main(
    name: str = "unseen-fonts",
    store: str | None = None,
    scenes: int = 512,
    fonts: Annotated[list[str], typer.Option("--font", help="Fonts to cycle through.")] = FONTS,
) -> None:
    dataset = Dataset.from_name(open_store(store), name)
    if dataset.exists():
        raise typer.BadParameter(f"{dataset.directory} exists", param_hint="--name")
    pairs = (make_pair(index, fonts[index % len(fonts)]) for index in range(scenes))
    test = dataset.write_shard("test", 0, map(serialize_sample, pairs))
    splits = {split: [test] if split == "test" else [] for split in SPLITS}
    dataset.write_manifest(Manifest(origin={"fonts": [*fonts]}, splits=splits))
    print(json.dumps({"dataset": name, "samples": scenes}))


def make_pair(number: int, font: str) -> Sample:
    rng = Random(f"{font}/{number}")
    em = rng.randint(24, 48)
    face = ImageFont.truetype(resolve_font_path(font), em, layout_engine=ImageFont.Layout.BASIC)
    old = sample_word(rng, "test", 10)
    candidates = iter(lambda: sample_word(rng, "test", 12, old), "")
    new = next(w for w in candidates if 0.8 < face.getlength(w) / face.getlength(old) < 1.2)

    size = (round(max(map(face.getlength, (old, new))) + 1.2 * em), round(1.8 * em))
    coverages = [_render_word(word, face, size) for word in (old, new)]
    left, top, width, height = cv2.boundingRect(np.maximum(*coverages))
    padding = [rng.uniform(0.04, 0.2) * height for _ in range(4)]
    box = np.round(
        [left - padding[0], top - padding[1], left + width + padding[2], top + height + padding[3]]
    )

    background = appearance.sample_color(rng)
    color = appearance.sample_contrasting_color(rng, background, _MIN_CONTRAST)
    background_image = background + rng.uniform(6, 16) * _sample_texture(rng, size)[..., None]
    camera = appearance.Camera.sample(rng, size, max_blur=0.03 * em, max_noise=3)
    source, target = (
        camera.apply_effects(
            appearance.blend_color(background_image, color, coverage.astype(np.float32) / 255)
        )
        for coverage in coverages
    )
    polygon = get_box_corners(*np.clip(box, 0, 2 * size))
    return Sample(f"{font}/{number}", source, (Label(polygon, old, new, "en"),), target)


def _render_word(word: str, face: ImageFont.FreeTypeFont, size: tuple[int, int]) -> Pixels:
    canvas = Image.new("L", size)
    ImageDraw.Draw(canvas).text((size[0] / 2, 0.7 * size[1]), word, 255, face, "ms")
    return np.asarray(canvas)


def _sample_texture(rng: Random, size: tuple[int, int]) -> Pixels:
    """Return a random texture crop of `size` with mean 0 and standard deviation 1."""
    image = _load_texture(rng.choice(["brick", "grass", "gravel"]))
    left, top = (rng.randrange(len(image) - side) for side in size)
    crop = image[top : top + size[1], left : left + size[0]].astype(np.float32)
    return (crop - crop.mean()) / crop.std()


@functools.cache
def _load_texture(name: str) -> Pixels:
    """Load the texture `name` from scikit-image, which bundles it under CC0."""
    return cv2.resize(getattr(skimage.data, name)(), (640, 640), interpolation=cv2.INTER_CUBIC)


if __name__ == "__main__":
    typer.run(main)
