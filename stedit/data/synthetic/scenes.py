"""Deterministic single-word synthetic samples: single images, or pixel-aligned pairs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import cv2
import numpy as np

from stedit.config.schema import Split
from stedit.data.sample import Label, Sample, StyleImage
from stedit.data.synthetic import appearance
from stedit.data.synthetic.typefaces import Typeface, match_stem_width
from stedit.data.synthetic.words import WordSplit, sample_word
from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.foreground import clamp_text_box
from stedit.imaging.glyphs import NormalizedBox, fit_text_box, warp_to_quad
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.text_rendering import render_text
from stedit.languages import LANGUAGES, compute_display_width, detect_script, is_stackable

GENERATOR_VERSION = 3
"""Part of a dataset's name. Increment it whenever the output for a given seed changes."""

type WordSampler = Callable[..., str]
"""A function that returns a word, given an RNG, a maximum display width and a word to exclude."""

_INSERTION_PROBABILITY = 0.04
_ERASURE_PROBABILITY = 0.04
_STYLE_REFERENCE_PROBABILITY = 0.04
_TIGHT_CROP_PROBABILITY = 0.08
_VERTICAL_PROBABILITY = 0.15
# The probability of slanted text in pairs. It is far higher than on real signs, because a small
# model otherwise ignores slant. Single images do not use it: they have no source slant to copy.
PAIR_SLANT_PROBABILITY = 0.45
_MAX_WORD_WIDTH = 16
_MIN_LETTER_PIXELS = 4.2
_MIN_CONTRAST = 28


def generate_sample(
    split: Split,
    index: int,
    seed: int,
    glyph_font: str,
    language: str = "en",
    word_sampler: WordSampler | None = None,
) -> Sample:
    """Generate sample `index` of `split`. Validation and test samples are all replacements.

    `word_sampler` replaces the default vocabulary of `language`.
    """
    rng = Random(f"{seed}/{split}/{index}")
    can_be_vertical = LANGUAGES[language].script in ("han", "hangul")
    vertical = can_be_vertical and rng.random() < _VERTICAL_PROBABILITY
    word_split: WordSplit = split if split in ("validation", "test") else "train"
    default_sampler = functools.partial(sample_word, rng, word_split, language=language)
    sample_text = functools.partial(word_sampler, rng) if word_sampler else default_sampler
    sample = _generate_horizontal_sample(
        rng, split, f"{split}/{index}", glyph_font, language, vertical, sample_text
    )
    return _rotate_clockwise(sample) if vertical else sample


def _generate_horizontal_sample(
    rng: Random,
    split: Split,
    sample_id: str,
    glyph_font: str,
    language: str,
    vertical: bool,
    sample_text: Callable[..., str],
) -> Sample:
    """Generate a sample whose text runs left to right. The caller rotates it if `vertical`."""
    sample_typeface = functools.partial(
        Typeface.sample, rng, LANGUAGES[language].script, language, vertical
    )
    if split != "singles":
        sample_typeface = functools.partial(sample_typeface, PAIR_SLANT_PROBABILITY)
    is_insertion, is_erasure, uses_style_reference = sample_scene_kind(rng, split == "pairs")

    typeface = sample_typeface()
    background_color = appearance.sample_color(rng)
    text_color = appearance.sample_contrasting_color(rng, background_color, _MIN_CONTRAST)
    text_paint = appearance.TextPaint.sample(rng, text_color)
    old_text = sample_text(rng.randint(4, _MAX_WORD_WIDTH))
    old_bitmap = typeface.render_text(old_text)
    resolution_factor = _get_resolution_factor(old_text)
    geometry = _SceneGeometry.sample(rng, old_bitmap, old_text, vertical)
    relative_limit = compute_display_width(old_text) * (1 + 1.4 / resolution_factor**2)
    legibility_limit = geometry.region.extent[0] / _MIN_LETTER_PIXELS / resolution_factor
    max_width = int(min(legibility_limit, relative_limit, _MAX_WORD_WIDTH))
    min_width = 4 if is_stackable(old_text) else 3
    new_text = sample_text(max(min_width, max_width), old_text)
    glyph_text = render_text(new_text, glyph_font, language, vertical)
    text_box = NormalizedBox() if is_insertion else clamp_text_box(geometry.text_box)
    new_text_box = fit_text_box(glyph_text.aspect, text_box, geometry.region.aspect)
    top_left = np.minimum(geometry.text_box, new_text_box)[:2]
    bottom_right = np.maximum(geometry.text_box, new_text_box)[2:]
    union_box = NormalizedBox(*top_left, *bottom_right)
    longer_text = max(old_text, new_text, key=compute_display_width)
    scene = _SceneBackground.sample(
        rng, replace(geometry, text_box=union_box), background_color, text_paint, longer_text
    )
    new_corners = typeface.compute_sheared_corners(new_text_box, geometry.region)
    new_bitmap = None
    if not is_erasure:
        new_bitmap = typeface.render_aligned_text(new_text, glyph_text, glyph_font)
        if split != "singles" and not uses_style_reference:
            old_corners = geometry.compute_text_corners(typeface)
            new_bitmap = match_stem_width(new_bitmap, new_corners, old_bitmap, old_corners)
    target = scene.render_scene(new_bitmap, new_corners, text_paint)
    if split == "singles":
        label = Label(geometry.region.quad, new_text, new_text, language, text_box)
        return Sample(sample_id, target, (label,))

    style = None
    old_typeface = typeface
    old_paint = text_paint
    if uses_style_reference:
        style = render_style_image(rng, typeface, text_paint, sample_text(10, new_text))
        old_typeface = sample_typeface()
        old_bitmap = old_typeface.render_text(old_text)
        old_color = appearance.sample_contrasting_color(rng, background_color, _MIN_CONTRAST)
        old_paint = appearance.TextPaint.sample(rng, old_color)
    source_bitmap = None if is_insertion else old_bitmap
    source = scene.render_scene(
        source_bitmap, geometry.compute_text_corners(old_typeface), old_paint
    )
    region_mask = geometry.region.crop_mask(Box(0, 0, *geometry.size))
    target = np.where(region_mask[..., None], target, source)
    source_text = "" if is_insertion else old_text
    target_text = "" if is_erasure else new_text
    label = Label(geometry.region.quad, source_text, target_text, language, text_box)
    return Sample(sample_id, source, (label,), target, style)


def sample_scene_kind(rng: Random, paired: bool) -> tuple[bool, bool, bool]:
    """Return whether a sample is an insertion, is an erasure, and uses a style reference.

    All three are false unless `paired` is true.
    """
    if not paired:
        return False, False, False
    choice = rng.random()
    is_insertion = choice < _INSERTION_PROBABILITY
    is_erasure = not is_insertion and choice < _INSERTION_PROBABILITY + _ERASURE_PROBABILITY
    # An insertion always needs a style reference, because its region is blank.
    uses_style_reference = is_insertion or rng.random() < _STYLE_REFERENCE_PROBABILITY
    return is_insertion, is_erasure, uses_style_reference


def _rotate_clockwise(sample: Sample) -> Sample:
    """Rotate `sample` by 90° clockwise, so that its horizontal text runs downwards."""
    [label] = sample.labels
    height = sample.source.shape[0]
    polygon = np.column_stack([height - label.polygon[:, 1], label.polygon[:, 0]])
    rotate = functools.partial(cv2.rotate, rotateCode=cv2.ROTATE_90_CLOCKWISE)
    target = None if sample.target is None else rotate(sample.target)
    labels = (replace(label, polygon=polygon),)
    return replace(sample, source=rotate(sample.source), target=target, labels=labels)


def _get_resolution_factor(text: str) -> float:
    """Return the resolution that the script of `text` needs to be legible, relative to Latin."""
    return 1.0 if detect_script(text) in ("latin", "cyrillic") else 1.8


def render_style_image(
    rng: Random, typeface: Typeface, paint: appearance.TextPaint, text: str
) -> StyleImage:
    """Render `text` with `typeface` and `paint` in a new scene, as a style reference."""
    bitmap = typeface.render_text(text)
    geometry = _SceneGeometry.sample(rng, bitmap, text)
    background_color = appearance.sample_contrasting_color(rng, paint.color, 40)
    scene = _SceneBackground.sample(rng, geometry, background_color, paint, text)
    image = scene.render_scene(bitmap, geometry.compute_text_corners(typeface), paint)
    return StyleImage(image, geometry.region.quad)


@dataclass(frozen=True, eq=False)
class _SceneGeometry:
    """A scene's image size, its region as an annotator would draw it, and the exact text box."""

    size: tuple[int, int]
    region: Region
    text_box: NormalizedBox
    corner_jitter: Points
    """Per-corner offsets in pixels, shape (4, 2), that simulate imprecise annotation."""

    def compute_text_corners(self, typeface: Typeface) -> Points:
        """Return the text's corners in the image, with the shear of `typeface` and the jitter."""
        return typeface.compute_sheared_corners(self.text_box, self.region) + self.corner_jitter

    @classmethod
    def sample(
        cls, rng: Random, bitmap: Pixels, text: str, vertical: bool = False
    ) -> _SceneGeometry:
        """Sample a geometry in which `text`, rendered as `bitmap`, is large enough to read."""
        display_width = compute_display_width(text)
        resolution_factor = _get_resolution_factor(text)
        max_margin = rng.choice([0.08, 0.2, 0.28])
        top = rng.uniform(0, max_margin)
        bottom = 1 - rng.uniform(0, max_margin)
        width_scale = rng.uniform(0.5 if resolution_factor == 1 else 0.8, 1.15)
        # Vertical text is detected only by its aspect ratio, so that has a higher minimum.
        min_aspect = 1.6 if vertical else 0.7
        aspect = max(bitmap.shape[1] / bitmap.shape[0] * width_scale * (bottom - top), min_aspect)
        left = rng.uniform(0, 1.4 * max_margin)
        right = rng.uniform(0, 1.4 * max_margin)
        aspect += left + right
        text_box = NormalizedBox(left / aspect, top, 1 - right / aspect, bottom)

        height = math.exp(rng.uniform(math.log(13 * resolution_factor), math.log(56)))
        height = min(height, 240 / aspect)
        height = max(
            height,
            12 * resolution_factor,
            _MIN_LETTER_PIXELS * resolution_factor * max(display_width, 3) / aspect,
        )
        box = get_box_corners(0, 0, round(height * aspect), round(height))
        if rng.random() < _TIGHT_CROP_PROBABILITY:
            quad = box
            size = box[2]
        else:
            quad, size = _apply_random_perspective(rng, box)
        image_size = (int(size[0]), int(size[1]))
        corner_jitter = np.array([[rng.gauss(0, 0.02 * height) for _ in "xy"] for _ in range(4)])
        region = Region.from_polygon(quad, image_size)
        return cls(image_size, region, text_box, corner_jitter)


def create_rotation_matrix(angle: float) -> Points:
    """Return the 2×2 matrix that rotates row vectors by `angle` radians."""
    return np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])


def _apply_random_perspective(rng: Random, box: Points) -> tuple[Points, Points]:
    """Return `box`, usually rotated and skewed, and an image size with a margin around it."""
    width, height = box[2]
    quad = box
    if rng.random() < 0.7:
        angle = rng.gauss(0, min(0.15, 0.3 * height / width))
        offsets = np.array([[rng.uniform(-0.1, 0.1) * height for _ in "xy"] for _ in range(4)])
        quad = (box + offsets) @ create_rotation_matrix(angle)
    margin = np.ceil([0.06 * width + 2, 0.12 * height + 2])
    quad = np.round(quad - quad.min(0) + margin, 2)
    return quad, np.ceil(quad.max(0) + margin)


@dataclass(frozen=True, eq=False)
class _SceneBackground:
    """The parts of a scene other than the word: the background and the camera effects."""

    pixels: Pixels
    camera: appearance.Camera
    text_height: float

    @classmethod
    def sample(
        cls,
        rng: Random,
        geometry: _SceneGeometry,
        background_color: appearance.Color,
        paint: appearance.TextPaint,
        text: str,
    ) -> _SceneBackground:
        # Texture, blur and noise scale with the text, so that every label stays legible.
        text_luma = appearance.compute_luma(paint.color)
        contrast = abs(text_luma - appearance.compute_luma(background_color))
        length, height = geometry.region.extent
        text_height = height * (geometry.text_box.bottom - geometry.text_box.top)
        roughness = min(0.18 * contrast, 24)
        background = appearance.sample_background(rng, background_color, geometry.size, roughness)
        if rng.random() < 0.4:
            outer_color = appearance.sample_color(rng)
            outer_background = appearance.sample_background(rng, outer_color, geometry.size, 30)
            sign_coverage = _sample_sign_coverage(rng, geometry)
            background = appearance.blend_color(outer_background, background, sign_coverage)
        if rng.random() < 0.55:
            color = paint.color if rng.random() < 0.7 else appearance.sample_color(rng)
            neighbor_coverage = _sample_neighbor_coverage(rng, geometry)
            background = appearance.blend_color(background, color, neighbor_coverage)
        max_blur = min(0.075 * text_height, 0.15 * length / compute_display_width(text))
        max_blur /= _get_resolution_factor(text)
        camera = appearance.Camera.sample(rng, geometry.size, max_blur, min(0.06 * contrast, 6))
        return cls(background, camera, text_height)

    def render_scene(
        self, bitmap: Pixels | None, corners: Points, paint: appearance.TextPaint
    ) -> Pixels:
        """Render the scene with `bitmap` warped to `corners`, or without text if it is None."""
        scene = self.pixels
        if bitmap is not None:
            coverage = compute_coverage(bitmap, corners, scene.shape[1::-1])
            scene = paint.paint_text(scene, coverage, self.text_height)
        return self.camera.apply_effects(scene)


def compute_coverage(bitmap: Pixels, corners: Points, size: tuple[int, int]) -> Pixels:
    """Warp `bitmap` to `corners` in an image of `size`, and return alpha values from 0 to 1."""
    return warp_to_quad(bitmap, corners, size).astype(np.float32) / 255


def _sample_sign_coverage(rng: Random, geometry: _SceneGeometry) -> Pixels:
    """Return the alpha mask of the sign. Its edge may lie near the text, inside a loose region."""
    gaps = [rng.choice([rng.uniform(0.05, 0.35), 1.0]) for _ in range(4)]
    left, top, right, bottom = geometry.text_box
    aspect = geometry.region.aspect
    sign_box = NormalizedBox(
        left - gaps[0] / aspect, top - gaps[1], right + gaps[2] / aspect, bottom + gaps[3]
    )
    coverage = np.zeros(geometry.size[::-1], np.uint8)
    outline = np.round(16 * (sign_box.get_corners(geometry.region.quad) - 0.5)).astype(np.int32)
    return cv2.fillConvexPoly(coverage, outline, 255, cv2.LINE_AA, 4).astype(np.float32) / 255


def _sample_neighbor_coverage(rng: Random, geometry: _SceneGeometry) -> Pixels:
    """Return the alpha mask of neighboring words on one or two sides of the text."""
    left, top, right, bottom = geometry.text_box
    height = bottom - top
    line_gap = height * rng.uniform(0.15, 0.45)
    word_gap = rng.uniform(0.15, 0.4) / geometry.region.aspect
    boxes = [
        NormalizedBox(0, top - line_gap - height, 1, top - line_gap),
        NormalizedBox(0, bottom + line_gap, 1, bottom + line_gap + height),
        NormalizedBox(min(left - word_gap, 0) - 0.8, top, min(left - word_gap, 0), bottom),
        NormalizedBox(max(right + word_gap, 1), top, max(right + word_gap, 1) + 0.8, bottom),
    ]
    coverages = []
    for box in rng.sample(boxes, rng.randint(1, 2)):
        bitmap = _render_filler_word(rng.randrange(96))
        corners = box.get_corners(geometry.region.quad)
        coverages.append(compute_coverage(bitmap, corners, geometry.size))
    return np.maximum.reduce(coverages)


@functools.cache
def _render_filler_word(seed: int) -> Pixels:
    rng = Random(seed)
    return Typeface.sample(rng).render_text(sample_word(rng, "train", 9))
