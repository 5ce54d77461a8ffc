"""Tests of edits that need more than one pass, checked by OCR with independent line detection."""

from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from benchmarks.hard_edits import CASES, matches_ocr_text
from stedit import InputError
from stedit.imaging.region import Box, Region
from stedit.imaging.text_lines import find_text_lines
from stedit.imaging.window import get_image_size
from tests.support import BLUE, YELLOW, generate_scenes, render_sign


def render_text_block(text, align="left", size=(420, 260), **options):
    image = Image.new("RGB", size, BLUE)
    layout = {"xy": (210, 130), "font": ImageFont.load_default(40), "anchor": "mm", "align": align}
    ImageDraw.Draw(image).text(text=text, fill=YELLOW, **layout, **options)
    box = np.add(ImageDraw.Draw(image).textbbox(text=text, **layout, **options), [-6, -6, 6, 6])
    return np.asarray(image), Box(*box.round().astype(int).tolist())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_hard_cases_are_legible_and_leave_outside_pixels_unchanged(editor, case):
    matches = []
    for index in range(6):
        scene = CASES[case](Random(f"test/{index}"))
        result = np.asarray(editor.edit(scene.image, scene.target_text, polygon=scene.polygon))
        size = get_image_size(result)
        outside = ~Region.from_polygon(scene.polygon, size).crop_mask(Box(0, 0, *size))
        assert np.array_equal(result[outside], scene.image[outside])
        matches.append(matches_ocr_text(scene.unwarp_crop(result), scene.target_text))
    assert sum(matches) >= 4


def test_wrapped_text_preserves_source_lines_and_alignment(editor):
    image, box = render_text_block("Fresh bread\nand cakes baked\nevery day")
    result = editor.edit(image, "Do not park on the grass or the verge", box=box, read=True)
    assert result.edits[0]["read"] == "Do not park\non the grass\nor the verge"
    region = Region.from_box(box, result.size)
    before, after = (find_text_lines(np.asarray(x), region) for x in (image, result))
    for old, new in zip(before, after, strict=True):
        assert (
            abs(old.bounds.left - new.bounds.left) < 0.03
            and abs(old.baseline - new.baseline) < 0.03
        )


def test_mask_with_two_bars_is_laid_out_as_two_lines(editor):
    image, box = render_text_block("Fresh bread\nevery day", spacing=40)
    mask = np.zeros(image.shape[:2], bool)
    mask[box.slices] = True
    mask[122:142] = False
    result = editor.edit(image, "Garden tools for sale", mask=mask, read=True)
    assert result.edits[0]["read"] in ("Garden tools\nfor sale", "Garden\ntools for sale")


def test_several_lines_are_erased(editor):
    image, box = render_text_block("Fresh bread\nand cakes baked\nevery day")
    result = editor.edit(image, "", box=box, read=True)
    assert np.abs(np.asarray(result) - np.array(BLUE)).max() < 60 and result.edits[0]["read"] == ""


def test_stacked_text_direction_is_preserved(editor):
    image, box = render_text_block("\n".join("HOTEL"), "center")
    result = editor.edit(image, "DINER", box=box)
    assert result == editor.edit(image, "DINER", box=box, direction="stacked")
    assert result != editor.edit(image, "DINER", box=box, direction="down")


@pytest.mark.parametrize(("align", "side"), [("left", 0), ("right", 2)])
def test_align_positions_short_text_at_region_edge(editor, align, side):
    image, box = render_sign("Supermarkets")
    region = Region.from_box(box, get_image_size(image))
    result = np.asarray(editor.edit(image, "Zoo", box=box, align=align))
    [old], [new] = find_text_lines(image, region), find_text_lines(result, region)
    assert abs(old.bounds[side] - new.bounds[side]) < 0.03 and new.bounds.width < 0.4


@pytest.mark.parametrize("language", ["en", "hi", "th", "ar"])
def test_diacritics_are_not_detected_as_second_line(language):
    for sample in generate_scenes("test", 25, language=language):
        assert len(find_text_lines(sample.source, sample.get_region(sample.labels[0]))) < 2


@pytest.mark.parametrize("corner", [(40, 30), (330, 130)])
def test_short_text_in_large_box_is_not_enlarged(editor, corner):
    small, box = render_sign("OK")
    word = small[Box(*box).slices]
    image = np.full((300, 800, 3), BLUE, np.uint8)
    image[corner[1] :, corner[0] :][: len(word), : word.shape[1]] = word
    erased = editor.edit(image, "", box=(20, 20, 780, 280))
    assert np.abs(np.asarray(erased) - np.array(BLUE)).max() < 60
    result = editor.edit(image, "SHUT", box=(20, 20, 780, 280), read=True)
    text_rows = (np.asarray(result)[..., 0] > 140).any(1)
    assert (
        result.edits[0]["read"] == "SHUT"
        and abs(text_rows.sum() - (word[..., 0] > 140).any(1).sum()) < 6
    )


def test_mask_with_gap_across_text_is_rejected(editor):
    image, box = render_sign("Supermarkets")
    mask = np.zeros(image.shape[:2], bool)
    mask[Box(*box).slices] = True
    mask[:, 140:210] = False
    with pytest.raises(InputError, match="gaps of the region"):
        editor.edit(image, "Closed today", mask=mask)


def test_corners_in_row_major_order_define_same_region(editor):
    image, (left, top, right, bottom) = render_sign()
    crossed = editor.edit(
        image, "Quiet", polygon=[left, top, right, top, left, bottom, right, bottom]
    )
    assert crossed == editor.edit(image, "Quiet", box=(left, top, right, bottom))
