"""Pairs generated from a real image, by erasing its text and rendering two words in one style."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

import cv2
import numpy as np

from stedit.config.schema import InputsConfig
from stedit.data.sample import Label, Sample
from stedit.data.synthetic import appearance
from stedit.data.synthetic.scenes import (
    PAIR_SLANT_PROBABILITY,
    render_style_image,
    sample_scene_kind,
)
from stedit.data.synthetic.typefaces import Typeface, match_stem_width
from stedit.data.synthetic.words import sample_other_word
from stedit.errors import InputError
from stedit.imaging.foreground import find_foreground, find_text_box
from stedit.imaging.glyphs import fit_text_box
from stedit.imaging.overlay import erase_text, write_text
from stedit.imaging.region import Box
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import get_image_size
from stedit.languages import detect_script

_MIN_CONTRAST = 40


def get_pair_settings(inputs: InputsConfig) -> dict[str, Any]:
    """Return the settings of `inputs` on which generated pairs depend."""
    return inputs.model_dump(mode="json", include={"view", "width", "height", "glyph_font"})


def make_pairs(
    sample: Sample, pair_indices: Iterable[int], seed: int, inputs: InputsConfig
) -> Iterator[Sample]:
    """Yield the pairs `pair_indices` of the single image `sample`, cycling through its regions."""
    for pair_index in pair_indices:
        with suppress(InputError):  # A thin region may be too small after downscaling.
            yield _make_pair(sample, pair_index, seed, inputs)


def _make_pair(sample: Sample, pair_index: int, seed: int, inputs: InputsConfig) -> Sample:
    rng = Random(f"{seed}/{sample.id}/{pair_index}")
    label = sample.labels[(pair_index + Random(sample.id).randrange(1000)) % len(sample.labels)]
    crop = _crop_sample(sample, label, inputs)
    [label] = crop.labels
    image = crop.source
    region = crop.get_region(label)
    erased = erase_text(image, region)
    text_box = find_text_box(image, region)
    foreground = find_foreground(image, region)

    background_pixels = erased[region.bounds.slices][region.mask]
    background_color = np.median(background_pixels, axis=0).astype(np.float32)
    color = foreground.color
    if foreground.contrast < _MIN_CONTRAST or rng.random() < 0.5:
        color = appearance.sample_contrasting_color(rng, background_color, _MIN_CONTRAST)
    old_color = color
    script = detect_script(label.source_text)
    typeface = Typeface.sample(
        rng, script, label.language, region.is_vertical, PAIR_SLANT_PROBABILITY
    )
    blur = rng.uniform(0.3, max(0.5, 0.025 * region.extent[1]))
    old_text = sample_other_word(rng, "train", label.source_text, label.language)
    new_text = sample_other_word(rng, "train", label.source_text, label.language, exclude=old_text)
    is_insertion, is_erasure, uses_style_reference = sample_scene_kind(rng, paired=True)
    style = None
    if uses_style_reference:
        paint = appearance.TextPaint(color, None, 0, (0, 0))
        style = render_style_image(rng, typeface, paint, old_text)
        old_color = appearance.sample_contrasting_color(rng, background_color, _MIN_CONTRAST)

    glyph_text = render_text(new_text, inputs.glyph_font, label.language, region.is_vertical)
    old_bitmap = typeface.render_text(old_text)
    new_bitmap = typeface.render_aligned_text(new_text, glyph_text, inputs.glyph_font)
    old_box = fit_text_box(old_bitmap.shape[1] / old_bitmap.shape[0], text_box, region.aspect)
    new_box = fit_text_box(glyph_text.aspect, text_box, region.aspect)
    old_corners = typeface.compute_sheared_corners(old_box, region)
    new_corners = typeface.compute_sheared_corners(new_box, region)
    new_bitmap = match_stem_width(new_bitmap, new_corners, old_bitmap, old_corners)
    source = target = erased
    if not is_insertion:
        source = write_text(erased, region, old_bitmap, old_corners, old_color, blur)
    if not is_erasure:
        target = write_text(erased, region, new_bitmap, new_corners, color, blur)
    pair_label = Label(
        label.polygon,
        "" if is_insertion else old_text,
        "" if is_erasure else new_text,
        label.language,
        text_box,
    )
    return Sample(f"{sample.id}/pair-{pair_index}", source, (pair_label,), target, style)


def _crop_sample(sample: Sample, label: Label, inputs: InputsConfig) -> Sample:
    """Crop `sample` to the context around `label` that `inputs.view` needs.

    The crop is downscaled so that the region is at most 1.5 times `inputs.height` high.
    """
    length, height = sample.get_region(label).extent
    padding = 0.15 * length + 0.3 * height if inputs.view == "window" else max(inputs.size) / 2
    box = Box.from_points(label.polygon, get_image_size(sample.source), round(padding))
    scale = min(1.0, 1.5 * inputs.height / height)
    size = [max(1, round(side * scale)) for side in box.size]
    image = cv2.resize(sample.source[box.slices], size, interpolation=cv2.INTER_AREA)
    polygon = (label.polygon - box[:2]) * np.divide(size, box.size)
    return Sample(sample.id, image, (replace(label, polygon=polygon),))
