"""Helpers that write small labeled datasets to disk and prepare them without Ray."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from stedit.config.loader import load_recipe
from stedit.data.ingest.building import build_dataset, read_labels
from stedit.data.ingest.chunks import IngestConfig
from stedit.data.ingest.validation import RecordValidator
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.imaging.fonts import resolve_font_path

SIZE = (400, 300)
WORDS = {"Market": (40, 50, 220, 100), 'Tea, "hot"': (120, 180, 380, 230)}
VALIDATOR = RecordValidator("DejaVuSans", max_side=2048)
SAMPLES = Path(__file__).parents[2] / "shared/data"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="no real samples beside the checkout"
)


def render_text_image(seed=0, words=WORDS, foreground=(250, 240, 200), font="DejaVuSans-Bold"):
    """Return an image with `words` (text to box) on a smooth background seeded by `seed`."""
    noise = np.random.default_rng(seed).integers(30, 110, (9, 12, 3), np.uint8)
    image = Image.fromarray(cv2.resize(noise, SIZE, interpolation=cv2.INTER_CUBIC))
    for text, (left, _, _, bottom) in words.items():
        loaded_font = ImageFont.truetype(resolve_font_path(font), 42)
        ImageDraw.Draw(image).text((left + 6, bottom - 10), text, foreground, loaded_font, "ls")
    return image


def get_corner_points(box):
    left, top, right, bottom = box
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def format_icdar_line(text, box):
    return ",".join(map(str, [*np.ravel(get_corner_points(box)), text]))


def write_icdar_directory(directory, count, first=0):
    """Write `count` ICDAR 2015 images and label files, numbered from `first`."""
    directory = Path(str(directory))
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(first, first + count):
        render_text_image(index).save(directory / f"img_{index}.jpg", quality=92)
        lines = [format_icdar_line(*entry) for entry in (*WORDS.items(), ("###", (0, 0, 30, 20)))]
        (directory / f"gt_img_{index}.txt").write_text("\n".join(lines))
    return directory


def read_source(path, file_format, validator=VALIDATOR):
    """Return the accepted samples of the source at `path`, and its `IngestStatistics`."""
    statistics, samples = IngestStatistics(), []
    for record in Source.parse(str(path), file_format).read_records(statistics):
        validation = validator.validate_record(record)
        statistics.add(validation.statistics)
        samples += [validation.sample] * validation.is_accepted
    return samples, statistics


def get_text_boxes(samples):
    """Return (source text, integer bounding box) for each label of `samples`."""
    return [
        (
            x.source_text,
            tuple(np.round([*x.polygon.min(0), *x.polygon.max(0)]).astype(int).tolist()),
        )
        for sample in samples
        for x in sample.labels
    ]


def prepare_test_dataset(
    store, *paths, test=(), holdout=0.2, made_pairs=0, name=None, recipe="nano", max_skipped=0.25
):
    """Build a dataset in this process from the training sources `paths` and `test` sources."""
    sources = [Source.parse(str(path), "icdar15", path in test) for path in (*paths, *test)]
    config = IngestConfig(
        tuple(sources), VALIDATOR, load_recipe(recipe), holdout, max_skipped, made_pairs, name
    )
    with read_labels(store, config) as labels:
        return build_dataset(store, labels, map)
