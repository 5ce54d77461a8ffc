"""Edit requests, validated and located in the image before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import StyleReference
from stedit.imaging.fonts import EM_PIXELS, resolve_font_name
from stedit.imaging.foreground import find_foreground
from stedit.imaging.loading import ImageLike, open_image, open_mask, to_rgb
from stedit.imaging.region import Box, Region
from stedit.imaging.text_lines import find_text_lines, get_word_region
from stedit.imaging.text_rendering import RenderedText
from stedit.imaging.window import resize_to_fit
from stedit.imaging.working_crop import WorkingCrop, get_context_box
from stedit.inference.edit_spec import MAX_EDITS, Change, Options, prefix_edit_errors
from stedit.inference.orientation import ANY_WORD
from stedit.inference.text_search import TextLocator, Word
from stedit.languages import detect_script
from stedit.ocr.recognizers import Recognizers


@dataclass(frozen=True, eq=False)
class Target:
    """A change and one region to which it applies. With `find`, a change may have several."""

    number: int
    """The 1-based index of the change in the request."""
    change: Change
    region: Region
    match: Word | None
    """The match of `change.find`, or None if the region was given directly."""
    style: StyleReference | None
    glyph: RenderedText | None


@dataclass(frozen=True, eq=False)
class Request:
    """An opened image, its located edits and their options."""

    image: Image.Image
    targets: list[Target]
    options: Options

    @classmethod
    def from_changes(cls, image: ImageLike, changes: Sequence[Change], options: Options) -> Request:
        """Open `image` and resolve each change's regions and style, or raise `InputError`."""
        opened = open_image(image, single_frame=True)
        to_rgb(opened.crop((0, 0, 1, 1)))  # Raises for an unsupported bit depth.
        locator = TextLocator(opened)
        targets: list[Target] = []
        for number, change in enumerate(changes, 1):
            with prefix_edit_errors(number, len(changes)):
                if options.candidates > 1:
                    _check_ocr_support(change)
                targets += _resolve_targets(number, change, opened, locator)
        if len(targets) > MAX_EDITS:
            raise InputError(f"find matches {len(targets)} regions; the limit is {MAX_EDITS}")
        return cls(opened, targets, options)


def _resolve_targets(
    number: int, change: Change, image: Image.Image, locator: TextLocator
) -> list[Target]:
    if change.font:
        change = change.model_copy(update={"font": resolve_font_name(change.font)})
    glyph = None if change.glyph is None else _open_glyph(change.glyph)
    locations: list[tuple[Region, Word | None]]
    if change.find is None:
        locations = [(_resolve_region(change, image), None)]
    else:
        locations = [(word.oriented.region, word) for word in locator.find_matches(change.find)]
    style = _resolve_style_reference(change, image, locator)
    return [Target(number, change, region, word, style, glyph) for region, word in locations]


def _resolve_region(change: Change, image: Image.Image) -> Region:
    if change.box is not None:
        return Region.from_box(change.box, image.size)
    if change.polygon is not None:
        # Points far outside the image would make every window around the region very large.
        if (np.abs(change.polygon) > 3 * max(image.size)).any():
            raise InputError(f"the polygon lies far outside the {image.width}×{image.height} image")
        if len(change.polygon) == 8:
            # Four corners in row-major order would self-intersect, so prefer their convex hull.
            hull = cv2.convexHull(np.reshape(change.polygon, (4, 2)).astype(np.float32))
            if len(hull) == 4:
                return Region.from_polygon(hull, image.size)
        return Region.from_polygon(change.polygon, image.size)
    assert change.mask is not None
    return Region.from_mask(open_mask(change.mask, image.size))


def _resolve_style_reference(
    change: Change, image: Image.Image, locator: TextLocator
) -> StyleReference | None:
    """Return the reference that `change`'s style fields select, or None if none is set."""
    if change.style_image is not None:
        image = open_image(change.style_image)
        locator = TextLocator(image)
    if change.style_find is not None:
        region = locator.find_matches(change.style_find)[0].oriented.region
    elif change.style_box is not None:
        field_name = "box" if len(change.style_box) == 4 else "polygon"
        try:
            style_change = Change.model_validate({"text": "", field_name: change.style_box})
            region = _resolve_region(style_change, image)
        except InputError as error:
            raise InputError(f"style_box: {error}") from None
    elif change.style_image is not None:
        region = locator.find_largest_line() or Region.from_box((0, 0, *image.size), image.size)
    else:
        return None
    box = get_context_box(region, image.size)
    crop_pixels = _crop_and_flatten(image, box)
    crop_region = region.relative_to_box(box).orient_for_text(ANY_WORD)
    crop = WorkingCrop.from_region(crop_pixels, crop_region)
    lines = find_text_lines(crop.image, crop.region)
    tallest = max(lines, key=lambda line: line.bounds.height, default=None)
    text_region = get_word_region(crop.region, tallest) if tallest else None
    if text_region is None or find_foreground(crop.image, text_region).is_blank:
        raise InputError(
            "no text is detected in the region that style_image, style_box or style_find selects"
        )
    return StyleReference(crop.image, text_region)


def _crop_and_flatten(image: Image.Image, box: Box) -> Pixels:
    """Return `box` of `image` as RGB, with transparency replaced by contrasting black or white."""
    crop = image.crop(box)
    if not crop.has_transparency_data:
        return to_rgb(crop)
    crop = crop.convert("RGBA")
    pixels = np.asarray(crop)
    is_light = np.average(pixels[..., :3].mean(2), weights=pixels[..., 3] + 1e-3) > 128
    background = Image.new("RGBA", crop.size, "black" if is_light else "white")
    return to_rgb(Image.alpha_composite(background, crop))


def _open_glyph(glyph: ImageLike) -> RenderedText:
    """Load a glyph image as coverage. It may be light on dark, dark on light or on transparency."""
    image = open_image(glyph)
    gray = cv2.cvtColor(_crop_and_flatten(image, Box(0, 0, *image.size)), cv2.COLOR_RGB2GRAY)
    contrast = int(gray.max()) - int(gray.min())
    if contrast < 32:
        raise InputError(f"the glyph image is blank: its contrast is {contrast} of 255")
    coverage = cv2.normalize(gray, gray, 0, 255, cv2.NORM_MINMAX)
    border = np.concatenate([coverage[0], coverage[-1], coverage[:, 0], coverage[:, -1]])
    transparent = np.asarray(image.convert("RGBA"))[..., 3] < 128
    background = coverage[transparent] if transparent.any() else border
    if np.median(background) > 127:
        coverage = 255 - coverage
    left, top, width, height = cv2.boundingRect((coverage > 96).view(np.uint8))
    coverage = coverage[top : top + height, left : left + width]
    coverage = resize_to_fit(coverage, (64 * EM_PIXELS, 2 * EM_PIXELS))
    return RenderedText(coverage, 0, len(coverage))


def _check_ocr_support(change: Change) -> None:
    """Raise `InputError` if OCR cannot rank the candidates for `change`."""
    if change.glyph is not None:
        raise InputError("candidates > 1 requires OCR, which cannot rank a glyph image's results")
    script = detect_script(change.text or "")
    if not Recognizers().get_recognizer(script):
        raise InputError(f"candidates > 1 requires OCR, but no recogniser reads {script} script")
