"""Scenes of one to five words with named colors and fonts, for instructions (DiffSTE, 3.2).

A color or font that the instructions omit is shared by all the words of the scene.
"""

from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from stedit.config.schema import Split, WordsConfig
from stedit.data.sample import Label, Sample
from stedit.data.synthetic import appearance
from stedit.data.synthetic.scenes import compute_coverage, create_rotation_matrix
from stedit.data.synthetic.typefaces import render_monospaced_text
from stedit.data.synthetic.words import WordSplit, sample_string, sample_word
from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.loading import decode_rgb
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import compute_homography, transform_points

_MAX_WORDS = 5
# Distances from the text's top, baseline and ends to the word's box, in cap heights.
_TOP_MARGIN = 0.14
_BOTTOM_MARGIN = 0.3
_SIDE_MARGIN = 0.1
_JPEG_OPTIONS = [
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
]


class _WordStyle(NamedTuple):
    font: str
    color_name: str
    color: appearance.Color


class _StyledWord(NamedTuple):
    text: str
    style: _WordStyle
    bitmap: Pixels
    text_box: NormalizedBox
    """The text's bounds, as fractions of the word's box."""
    aspect: float
    """The aspect ratio of the word's box before distortion."""


def generate_multi_word_scene(split: Split, index: int, seed: int, config: WordsConfig) -> Sample:
    """Generate sample `index` of `split`, deterministically from `seed`.

    A `singles` sample has a label for each word. Any other is a pair in which one word changes.
    """
    rng = Random(f"{seed}/{split}/{index}/words")
    image_size = (config.side, config.side)
    word_split: WordSplit = split if split in ("validation", "test") else "train"
    word_count = rng.randint(1 if word_split == "train" else 2, _MAX_WORDS)
    # A single word has no neighbor to copy the style from, so its instruction specifies it.
    # Held-out scenes evaluate style-free edits.
    specifies_color = word_split == "train" and (word_count == 1 or rng.random() < 0.5)
    specifies_font = word_split == "train" and (word_count == 1 or rng.random() < 0.5)
    background_color = appearance.sample_color(rng)
    shared_font = rng.choice(config.looks.fonts)
    shared_color = appearance.sample_named_color(rng, config.looks.colors, background_color)

    def sample_style() -> _WordStyle:
        font = rng.choice(config.looks.fonts) if specifies_font else shared_font
        named_color = shared_color
        if specifies_color:
            named_color = appearance.sample_named_color(rng, config.looks.colors, background_color)
        return _WordStyle(font, *named_color)

    def sample_styled_word(style: _WordStyle, exclude: str = "") -> _StyledWord:
        text = _sample_text(rng, word_split, config)
        while text == exclude:
            text = _sample_text(rng, word_split, config)
        bitmap, text_box, aspect = _render_word(text, style.font, config.spacing == "even")
        return _StyledWord(text, style, bitmap, text_box, aspect)

    source_words = [sample_styled_word(sample_style()) for _ in range(word_count)]
    quads = _sample_word_quads(rng, [word.aspect for word in source_words], config.side)
    background = appearance.sample_background(rng, background_color, image_size, 10)
    box_height = float(np.hypot(*(quads[0][3] - quads[0][0])))
    camera = appearance.Camera.sample(rng, image_size, 0.025 * box_height, 3)

    def render_scene(words: list[_StyledWord]) -> Pixels:
        scene = background
        for word, quad in zip(words, quads, strict=True):
            coverage = compute_coverage(word.bitmap, word.text_box.get_corners(quad), image_size)
            scene = appearance.blend_color(scene, word.style.color, coverage)
        return camera.apply_effects(scene)

    def create_label(source_word: _StyledWord, target_word: _StyledWord, quad: Points) -> Label:
        color = target_word.style.color_name if specifies_color else None
        font = target_word.style.font if specifies_font else None
        text_box = target_word.text_box
        return Label(quad, source_word.text, target_word.text, "en", text_box, color, font)

    sample_id = f"{split}/{index}"
    source = render_scene(source_words)
    if split == "singles":
        jpeg = cv2.imencode(".jpg", source[..., ::-1], _JPEG_OPTIONS)[1]
        labels = tuple(map(create_label, source_words, source_words, quads, strict=True))
        return Sample(sample_id, decode_rgb(jpeg), labels, encoded_source=jpeg.tobytes())
    edit_index = rng.randrange(word_count)
    old_word = source_words[edit_index]
    new_word = sample_styled_word(old_word.style, exclude=old_word.text)
    target_words = list(source_words)
    target_words[edit_index] = new_word
    region = Region.from_polygon(quads[edit_index], image_size)
    region_mask = region.crop_mask(Box(0, 0, *image_size))
    target = np.where(region_mask[..., None], render_scene(target_words), source)
    label = create_label(old_word, new_word, quads[edit_index])
    return Sample(sample_id, source, (label,), target)


def _sample_text(rng: Random, split: WordSplit, config: WordsConfig) -> str:
    if config.alphabet:
        return sample_string(rng, split, config.alphabet, config.longest)
    while True:
        text = sample_word(rng, split, config.longest)
        if text.isascii() and " " not in text:
            return text


def _render_word(text: str, font: str, monospaced: bool) -> tuple[Pixels, NormalizedBox, float]:
    """Return the bitmap of `text`, its bounds within the word's box, and the box's aspect ratio."""
    render = render_monospaced_text if monospaced else render_text
    bitmap, _, cap_height = render(text, font)
    row_count, column_count = bitmap.shape
    height = max(
        (1 + _TOP_MARGIN + _BOTTOM_MARGIN) * cap_height, row_count + _TOP_MARGIN * cap_height
    )
    width = column_count + 2 * _SIDE_MARGIN * cap_height
    left = _SIDE_MARGIN * cap_height / width
    top = _TOP_MARGIN * cap_height / height
    return bitmap, NormalizedBox(left, top, 1 - left, top + row_count / height), width / height


def _sample_word_quads(rng: Random, aspects: list[float], image_size: int) -> list[Points]:
    """Return a quad, shape (4, 2), for each of `aspects`, in a square of `image_size` pixels.

    The boxes are laid out in rows without touching, and share one rotation and perspective
    transform.
    """
    boxes: list[Points] = []
    top = 0.0
    for aspect in aspects:
        left = rng.uniform(-0.4, 0.4) - aspect / 2
        if boxes and rng.random() < 0.15:
            left, top = boxes[-1][1] + (rng.uniform(0.1, 0.8), 0)
        elif boxes:
            top += 1 + rng.uniform(0.01, 0.12)
        boxes.append(get_box_corners(left, top, left + aspect, top + 1))
    points = np.vstack(boxes)
    bounds = get_box_corners(*points.min(0), *points.max(0))
    relative_offsets = np.reshape([rng.uniform(-0.08, 0.08) for _ in range(8)], (4, 2))
    corner_offsets = np.ptp(points, axis=0).min() * relative_offsets
    angle = rng.gauss(0, 0.12)
    warped_bounds = (bounds + corner_offsets) @ create_rotation_matrix(angle)
    points = transform_points(compute_homography(bounds, warped_bounds), points)
    points -= points.min(0)
    points *= min(0.92 * image_size / points.max(), image_size / 3) * rng.uniform(0.85, 1)
    points += (image_size - points.max(0)) * [rng.uniform(0.3, 0.7) for _ in "xy"]
    return list(points.round(2).reshape(-1, 4, 2))
