"""Text detection in an image, and search for the words given in `find`."""

import math
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import regex
from PIL import Image
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.loading import to_rgb
from stedit.imaging.region import Box, Region
from stedit.imaging.text_lines import compute_column_profile, find_nearest_gap, get_subregion
from stedit.imaging.text_rendering import is_right_to_left
from stedit.imaging.window import get_image_size, resize_image
from stedit.inference.orientation import ANY_WORD, OrientedRegion, detect_orientation
from stedit.languages import Script, detect_script
from stedit.ocr import ppocr
from stedit.ocr.recognizers import (
    Recognizers,
    crop_text_line,
    get_install_advice,
    normalize_ocr_text,
)

_MAX_DETECTION_SIDE = 1333
_DETECTION_SCALES = (1.0, 1.5)
"""A larger scale is tried only if the previous one gave no match."""
_MAX_LINES = 400
_MAX_LISTED_WORDS = 40
_MIN_LINE_CONFIDENCE = 0.5
_HIGH_CONFIDENCE = 0.9
_CHARACTERS_PER_OCR_ERROR = 6
# These scripts leave no space between words, so a match may start at any character.
_UNSPACED_SCRIPTS = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")


class Word(NamedTuple):
    """Recognized text of one or more words, and its oriented region in the image."""

    text: str
    oriented: OrientedRegion


@dataclass(frozen=True, eq=False)
class _RecognizedLine:
    text: str
    oriented: OrientedRegion
    positions: list[float]
    """The position of each non-space character, as a fraction of the line's length."""
    column_profile: Pixels
    confidences: list[float]
    """The same characters' confidences. Empty for Tesseract, whose positions are estimates."""

    def extract_word(self, start: int, stop: int) -> Word:
        """Return `text[start:stop]` with the part of the line's region that shows it."""
        indices = self._get_character_indices(start, stop)
        left, right = sorted(map(self._find_cut_position, indices))
        region = self.oriented.region
        if left < right:
            region = get_subregion(region, NormalizedBox(left, 0, right, 1)) or region
        return Word(self.text[start:stop], self.oriented._replace(region=region))

    def has_low_confidence(self, start: int, stop: int) -> bool:
        """Return whether any character of `text[start:stop]` has a low OCR confidence."""
        first, last = self._get_character_indices(start, stop)
        return min(self.confidences[first:last], default=1) < _HIGH_CONFIDENCE

    def _get_character_indices(self, *indices: int) -> list[int]:
        """Convert indices into `text` to indices into `positions`, which omits spaces."""
        return [len("".join(self.text[:index].split())) for index in indices]

    def _find_cut_position(self, index: int) -> float:
        """Return the position of the gap before character `index`, as a fraction of the line."""
        height = 1 / self.oriented.region.aspect
        if index in (0, len(self.positions)):
            right_to_left = self.positions[0] > self.positions[-1]
            is_first = index == 0
            end = 1.0 if is_first == right_to_left else 0.0
            character_position = self.positions[0 if is_first else -1]
            if not self.confidences or abs(end - character_position) < 1.1 * height:
                return end
            # The detected line includes a non-text object, such as an arrow.
            text_edge = character_position + math.copysign(0.55 * height, end - character_position)
            return find_nearest_gap(self.column_profile, text_edge, 0.3 * height, height)
        neighbors = self.positions[index - 1 : index + 1]
        tolerance = 0 if self.confidences else 0.8 * height
        radius = abs(neighbors[1] - neighbors[0]) / 2 + tolerance
        return find_nearest_gap(self.column_profile, sum(neighbors) / 2, radius, height)


class TextLocator:
    """Text search in one image. Lines are detected lazily and cached per script and scale."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self._line_cache: dict[tuple[Script, float], list[_RecognizedLine]] = {}

    def list_words(self, script: Script = "latin") -> list[Word]:
        """Return every whitespace-separated word that the recognizer for `script` reads."""
        return [
            line.extract_word(*word.span())
            for line in self._get_lines(script)
            for word in regex.finditer(r"\S+", line.text)
        ]

    def find_largest_line(self) -> Region | None:
        """Return the region of the tallest text line, or None if there is no text."""
        regions = [line.oriented.region for line in self._get_lines("latin")]
        return max(regions, key=lambda region: region.extent[1], default=None)

    def find_matches(self, query: str) -> list[Word]:
        """Return the whole-word matches of `query`, ignoring case, accents and spacing.

        If some matches equal `query` exactly, return only those. If there is no match, fall back to
        fuzzy matching, and then raise `InputError` with the most similar detected words.
        """
        if not _fold_text(query):
            raise InputError(f"find is empty: pass the words to replace, got {query[:40]!r}")
        script = detect_script(query)
        all_lines: list[_RecognizedLine] = []
        for zoom in _DETECTION_SCALES:
            lines = self._get_lines(script, zoom)
            if matches := _find_exact_matches(lines, query):
                return matches
            all_lines += lines
        for zoom in _DETECTION_SCALES:
            if matches := _find_fuzzy_matches(self._get_lines(script, zoom), query):
                return matches
        raise InputError(
            f"{query!r} is not found. {_describe_detected_words(all_lines, query)}. "
            "Pass box, polygon or mask to select the region directly"
        )

    def _get_lines(self, script: Script, zoom: float = 1) -> list[_RecognizedLine]:
        script = "latin" if script == "han" else script  # One recognizer reads both.
        if (script, zoom) not in self._line_cache:
            regions = self._detect_line_regions(zoom)
            lines = (self._recognize_line(region, script) for region in regions)
            self._line_cache[script, zoom] = [line for line in lines if line]
        return self._line_cache[script, zoom]

    def _recognize_line(self, region: Region, script: Script) -> _RecognizedLine | None:
        box = Box.from_points(region.quad, self._image.size, pad=2)
        crop = to_rgb(self._image.crop(box))
        oriented = detect_orientation(
            crop, region.relative_to_box(box), ANY_WORD, None, one_line=True
        )
        if script == "latin":
            text, confidence, positions, confidences = oriented.recognize_text(crop)
        else:
            line_crop = crop_text_line(crop, oriented.region)
            text, confidence, positions, confidences = _recognize_other_script(line_crop, script)
        if confidence < _MIN_LINE_CONFIDENCE or not positions:
            return None
        image_region = oriented.region.relative_to_box(Box(-box.left, -box.top, 0, 0))
        column_profile = compute_column_profile(crop, oriented.region)
        return _RecognizedLine(
            text, oriented._replace(region=image_region), positions, column_profile, confidences
        )

    def _detect_line_regions(self, zoom: float) -> list[Region]:
        image = self._image
        scale = zoom * min(1, _MAX_DETECTION_SIDE / max(image.size))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        resized = resize_image(to_rgb(image), size)
        # The detector enlarges the short side, which would make a narrow image huge.
        pad_right, pad_bottom = (max(0, max(*size, 96) // 2 - side) for side in size)
        padded = cv2.copyMakeBorder(resized, 0, pad_bottom, 0, pad_right, cv2.BORDER_REPLICATE)
        inverse_scale = np.divide(image.size, get_image_size(resized))
        regions = []
        for corners in ppocr.detect_lines(padded)[:_MAX_LINES]:
            polygon = np.minimum(corners * inverse_scale, image.size)
            with suppress(InputError):  # Too small to edit.
                regions.append(Region.from_polygon(polygon, image.size))
        return regions


def _recognize_other_script(crop: Pixels, script: Script) -> ppocr.OcrResult:
    """Recognize a line with `script`'s recognizer, and assume evenly spaced characters."""
    recognizer = Recognizers().get_recognizer(script)
    if not recognizer:
        advice = get_install_advice(script).split(", or")[0]
        raise InputError(f"find needs a recogniser, and {advice}")
    text = normalize_ocr_text(recognizer.recognize_lines([crop])[0])
    positions = [
        (index + 0.5) / len(text) for index, character in enumerate(text) if character != " "
    ]
    if is_right_to_left(text):
        positions = [1 - position for position in positions]
    return ppocr.OcrResult(text, 1, positions, [])


def _describe_detected_words(lines: list[_RecognizedLine], query: str) -> str:
    """Return a sentence that lists the words of `lines` by their similarity to `query`."""
    words = list(dict.fromkeys(word for line in lines for word in line.text.split()))
    if not words:
        return "No text was detected"
    words.sort(key=lambda word: -fuzz.ratio(_fold_text(word), _fold_text(query)))
    listed = ", ".join(map(repr, words[:_MAX_LISTED_WORDS]))
    if len(words) > _MAX_LISTED_WORDS:
        listed += f" and {len(words) - _MAX_LISTED_WORDS} more"
    return f"Detected words, most similar first: {listed}"


def _fold_text(text: str) -> str:
    """Return `text` case-folded, without accents or whitespace, and with ASCII apostrophes."""
    folded = unicodedata.normalize("NFKD", text.casefold().replace("\u2019", "'"))
    return regex.sub(r"[\s\u0300-\u036f]", "", folded)


def _find_exact_matches(lines: list[_RecognizedLine], query: str) -> list[Word]:
    """Return the words that equal `query`, or else those that equal it after `_fold_text`."""
    matches = [
        line.extract_word(*span) for line in lines for span in _find_exact_spans(line.text, query)
    ]
    return [word for word in matches if word.text == query] or matches


def _find_exact_spans(line: str, query: str) -> list[tuple[int, int]]:
    """Return the non-overlapping (start, stop) spans of whole words that fold to `query`."""
    source_indices = [index for index, character in enumerate(line) for _ in _fold_text(character)]
    folded_line = "".join(map(_fold_text, line))
    spans: list[tuple[int, int]] = []
    for match in regex.finditer(regex.escape(_fold_text(query)), folded_line, overlapped=True):
        start = source_indices[match.start()]
        stop = source_indices[match.end() - 1] + 1
        overlaps_previous = bool(spans) and start < spans[-1][1]
        if (
            _is_word_boundary(line, start)
            and _is_word_boundary(line, stop)
            and not overlaps_previous
        ):
            spans.append((start, stop))
    return spans


def _find_fuzzy_matches(lines: list[_RecognizedLine], query: str) -> list[Word]:
    """Return the low-confidence words that approximately match `query`.

    The maximum edit distance is 1 per `_CHARACTERS_PER_OCR_ERROR` characters of `query`, or 0 if
    `query` contains a digit.
    """
    folded_query = _fold_text(query)
    has_digit = regex.search(r"\d", query)
    max_distance = 0 if has_digit else len(folded_query) // _CHARACTERS_PER_OCR_ERROR
    pattern = rf"(?=(?<!\S)((?:\S+ ){{{query.count(' ')}}}\S+))"
    return [
        line.extract_word(*match.span(1))
        for line in lines
        for match in regex.finditer(pattern, line.text)
        if Levenshtein.distance(_fold_text(match[1]), folded_query) <= max_distance
        and line.has_low_confidence(*match.span(1))
    ]


def _is_word_boundary(line: str, index: int) -> bool:
    """Return whether `index` is a word boundary. The punctuation in 4.99, 9:24 or Joe's is not."""
    before, after = line[:index], line[index:]
    if _UNSPACED_SCRIPTS.search(before[-1:] + after[:1]):
        return True
    connector = r"[-.,:/'\u2019]?"
    return not any(
        regex.search(rf"\w{suffix}$", before) and regex.match(rf"{prefix}\w", after)
        for suffix, prefix in ((connector, ""), ("", connector))
    )
