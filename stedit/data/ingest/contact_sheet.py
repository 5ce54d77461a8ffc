"""Contact sheets that preview a dataset's labels, prompts and pairs."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from stedit.config.schema import InputsConfig, PromptsConfig
from stedit.data.ingest.validation import ValidationResult
from stedit.data.sample import Sample
from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import build_conditioning_images
from stedit.imaging.region import Box
from stedit.imaging.saving import encode_image
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import get_image_size, resize_to_fit

_TILE_WIDTH = 840
_TILE_HEIGHT = 256
_CAPTION_HEIGHT = 22
_GAP = 8
_IMAGE_SIZE = (416, 220)
_PROMPT_SIZE = (200, 52)
_CROP_SIZE = (408, 108)
_ACCEPTED_COLOR = (0, 200, 70)
_REJECTED_COLOR = (230, 30, 30)
_BACKGROUND_LEVEL = 245
_PROMPT_ROWS = 4
_XMP_MARKER = b'xmp:CreatorTool="stedit inspect"'
_SHEET_XMP = (
    b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" %s/>
</rdf:RDF>
</x:xmpmeta>"""
    % _XMP_MARKER
)


def render_tile(result: ValidationResult, inputs: InputsConfig, location: str) -> Pixels:
    """Return an RGB tile for `result.sample`, captioned with the file name in `location`.

    A single image is shown with its regions and their style and glyph prompts. A pair is shown as
    its target image, with crops of the region before and after the edit.
    """
    sample = result.sample
    rejection = result.rejection
    assert sample is not None
    canvas = np.full((_TILE_HEIGHT, _TILE_WIDTH, 3), _BACKGROUND_LEVEL, np.uint8)
    color = _REJECTED_COLOR if rejection else _ACCEPTED_COLOR
    detail_left = _IMAGE_SIZE[0] + _GAP
    main_image = sample.source if sample.target is None else sample.target
    _paste_image(canvas, _draw_outlines(main_image, sample, color), 0, _CAPTION_HEIGHT + 4)
    summary = f"{len(sample.labels)} usable"
    if sample.target is not None:
        [label] = sample.labels
        padding = round(sample.get_region(label).extent[1] / 3)
        box = Box.from_points(label.polygon, get_image_size(main_image), padding)
        for row, image in enumerate((sample.source, sample.target)):
            crop = resize_to_fit(image[box.slices], _CROP_SIZE)
            _paste_image(canvas, crop, detail_left, _CAPTION_HEIGHT + 4 + row * (_CROP_SIZE[1] + 4))
        outcome = ": ".join(rejection) if rejection else "accepted"
        summary = f"{label.source_text} → {label.target_text} · {outcome}"
    else:
        for row, label in enumerate(sample.labels[:_PROMPT_ROWS]):
            prompts = PromptsConfig(glyph=True, style=True)
            conditioning = build_conditioning_images(
                sample.source, sample.create_edit(label), inputs, prompts
            )
            for column, prompt_image in enumerate((conditioning.style, conditioning.glyph)):
                assert prompt_image is not None
                left = detail_left + column * (_PROMPT_SIZE[0] + 4)
                top = _CAPTION_HEIGHT + 4 + row * (_PROMPT_SIZE[1] + 4)
                _paste_image(canvas, resize_to_fit(prompt_image, _PROMPT_SIZE), left, top)
    file_name = location.rpartition("/")[2]
    caption = f"{file_name[-40:]} · {summary}"[:120]
    _paste_image(canvas, _render_caption(caption, inputs.glyph_font), 0, 4)
    return canvas


def render_sheet(tiles: Sequence[Pixels]) -> Pixels:
    """Return `tiles` arranged in two columns."""
    padded_tiles = list(tiles)
    if len(tiles) % 2:
        padded_tiles.append(np.full_like(tiles[0], _BACKGROUND_LEVEL))
    return np.vstack(
        [np.hstack(padded_tiles[start : start + 2]) for start in range(0, len(padded_tiles), 2)]
    )


def encode_sheet(tiles: Sequence[Pixels], file: Path) -> bytes:
    """Encode `tiles` as a sheet for `file`, with the XMP marker that `is_sheet` detects."""
    image = Image.fromarray(render_sheet(tiles))
    image.info["xmp"] = _SHEET_XMP
    return encode_image(image, file)


def is_sheet(file: Path) -> bool:
    """Return whether `inspect` wrote `file`."""
    return file.is_file() and _XMP_MARKER in file.read_bytes()


def _draw_outlines(image: Pixels, sample: Sample, color: tuple[int, int, int]) -> Pixels:
    """Return `image` resized to fit `_IMAGE_SIZE`, with the label polygons of `sample`."""
    resized = resize_to_fit(image, _IMAGE_SIZE).copy()
    scale = np.divide(get_image_size(resized), get_image_size(image))
    outlines = [
        np.round(16 * (label.polygon * scale - 0.5)).astype(np.int32) for label in sample.labels
    ]
    return cv2.polylines(resized, outlines, True, color, 1, cv2.LINE_AA, 4)


def _render_caption(text: str, font: str) -> Pixels:
    try:
        coverage = render_text(text, font).coverage
    except InputError:  # A file name may contain characters that no font has.
        coverage = render_text(ascii(text), font).coverage
    resized = resize_to_fit(coverage, (_TILE_WIDTH - _GAP, 16))
    inverted = _BACKGROUND_LEVEL - np.minimum(resized, _BACKGROUND_LEVEL)
    return cv2.cvtColor(inverted, cv2.COLOR_GRAY2RGB)


def _paste_image(canvas: Pixels, image: Pixels, left: int, top: int) -> None:
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
