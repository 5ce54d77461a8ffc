from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from stedit import Change, InputError
from stedit.imaging.foreground import find_foreground
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.window import get_image_size
from tests.support import BLUE, YELLOW, render_sign


def edit_box(editor, image, text, box):
    return np.asarray(editor.edit(image, text, box=box)), Region.from_box(
        box, get_image_size(image)
    )


@pytest.mark.parametrize(("height", "pad"), [(20, 2), (44, 0), (44, 12), (200, 20)])
def test_new_text_is_legible_in_source_color(editor, recognizer, height, pad):
    image, box = render_sign(height=height, pad=pad)
    result, region = edit_box(editor, image, "HARBOR", box)
    assert recognizer.recognize_region(result, region) == "HARBOR"
    assert np.linalg.norm(find_foreground(result, region).color - YELLOW) < 60
    outside = ~region.crop_mask(Box(0, 0, *get_image_size(image)))
    assert (result[outside] == image[outside]).all()


def test_mask_may_cover_a_whole_word_crop(editor, recognizer):
    image, box = render_sign()
    crop = image[Box(*box).slices]
    mask = np.ones(crop.shape[:2], bool)
    result = np.asarray(editor.edit(crop, "4072", mask=mask))
    assert recognizer.recognize_region(result, Region.from_mask(mask)) == "4072"


def test_empty_text_erases(editor):
    image, box = render_sign()
    assert np.abs(edit_box(editor, image, "", box)[0] - np.array(BLUE)).max() < 45


@pytest.mark.parametrize("background", [BLUE, YELLOW])
def test_text_inserted_on_blank_background_is_legible(editor, recognizer, background):
    image, box = render_sign("", background)
    result, region = edit_box(editor, image, "Bakery", box)
    assert (
        recognizer.recognize_region(result, region) == "Bakery"
        and find_foreground(result, region).contrast > 150
    )


def test_box_polygon_and_mask_match_and_seed_changes_output(editor):
    image, box = render_sign()
    mask = np.zeros(image.shape[:2], bool)
    mask[Box(*box).slices] = True
    by_box = editor.edit(image, "Quiet", box=box)
    assert by_box == editor.edit(image, "Quiet", polygon=get_box_corners(*box)[::-1])
    assert by_box == editor.edit(image, "Quiet", mask=mask)
    assert by_box.tobytes() != editor.edit(image, "Quiet", box=box, seed=1).tobytes()


@pytest.mark.parametrize("mode", ["RGBA", "L", "CMYK"])
def test_edit_preserves_image_mode_and_pixels_outside_region(editor, mode):
    source_image, box = render_sign()
    image = Image.fromarray(source_image).convert(mode)
    if mode == "RGBA":
        image.putalpha(200)
    result = editor.edit(image, "Quiet", box=box)
    assert result.mode == mode and result.tobytes() != image.tobytes()
    assert mode != "RGBA" or result.getchannel("A").getextrema() == (200, 200)
    result.paste(image.crop(box), box)
    assert result.tobytes() == image.tobytes()


@pytest.mark.parametrize(
    ("text", "where", "message"),
    [
        ("a", {}, "exactly one of"),
        ("a", {"box": (0, 0, 50, 20), "polygon": [(0, 0), (9, 0), (9, 9)]}, "exactly one of"),
        ("a", {"box": (0, 0, 50, 20), "seed": -1}, "seed"),
        ("a" * 200, {"box": (0, 0, 50, 20)}, "too small to read"),
        ("a" * 1001, {"box": (0, 0, 50, 20)}, "limit is 1000"),
        ("a", {"box": (400, 0, 450, 20)}, "covers no pixel"),
        ("a", {"bbox": (0, 0, 50, 20)}, "unknown field 'bbox'; try box"),
        ("a", {"box": (0, 0, 50, 20), "color": "crimsn"}, "did you mean 'crimson'"),
        ("a", {"box": (0, 0, 50, 20), "font": "DejaVu Sens"}, "nearest are DejaVuSans"),
        ("a", {"box": (0, 0, 50, 20), "style_box": (0, 0, 50, 20)}, "no text is detected"),
        ("a", {"find": "Marker"}, "Detected words, most similar first: 'Market'"),
        (None, {"box": (0, 0, 50, 20)}, "text is missing"),
        (None, {"edits": [{"text": "a", "find": "Market"}, {"text": "b"}]}, "edit 2: pass"),
        (None, {"edits": [{"text": "a", "box": "0,0,9,9"}] * 65}, "1 to 64"),
    ],
)
def test_invalid_request_raises_with_reason(editor, text, where, message):
    with pytest.raises(InputError, match=message):
        editor.edit(render_sign()[0], text, **where)


def test_32_bit_image_is_rejected(editor):
    with pytest.raises(InputError, match="32-bit"):
        editor.edit(Image.new("F", (200, 80)), "Quiet", box=(10, 10, 190, 70))


def test_black_cmyk_text_is_written_to_k_channel(editor, tmp_path):
    image, box = render_sign("Market", (255, 255, 255), (0, 0, 0))
    channels = [Image.new("L", get_image_size(image))] * 3 + [Image.fromarray(255 - image[..., 0])]
    result = editor.edit(Image.merge("CMYK", channels), "Quiet", box=box)
    assert np.asarray(result)[..., :3].sum() < np.asarray(result)[..., 3].sum() / 2
    result.save(tmp_path / "converted.png")
    assert Image.open(tmp_path / "converted.png").mode == "RGB"


def test_multiple_edits_equal_sequential_edits(editor):
    image, box = render_sign()
    edits = [{"text": "Quiet", "box": box}, Change(text="Now", box=(10, 4, 100, 36), color="red")]
    first = editor.edit(image, "Quiet", box=box)
    both = editor.edit(image, edits=edits, read=True)
    assert both.tobytes() == editor.edit(first, edits=edits[1:]).tobytes() != first.tobytes()
    assert [report["read"] for report in both.edits] == ["Quiet", "Now"]


def test_best_candidate_is_reproducible_from_its_seed(editor):
    source_image, box = render_sign()
    best = [
        editor.edit(source_image, word, box=box, candidates=6, seed=10)
        for word in ("Quiet", "Hill")
    ]
    for image in best:
        [report] = image.edits
        assert report["read"] == report["text"] and 10 <= report["seed"] < 16
        assert image == editor.edit(
            source_image, report["text"], box=box, seed=report["seed"], read=True
        )
    assert any(image.edits[0]["seed"] != 10 for image in best)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "avif"])
def test_saved_result_keeps_orientation_and_icc_profile_adds_xmp_and_drops_exif(
    editor, tmp_path, suffix
):
    (image, box), exif = render_sign(), Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(np.rot90(image)).save(tmp_path / "in.png", exif=exif, icc_profile=profile)
    editor.edit(tmp_path / "in.png", "Quiet", box=box).save(file := tmp_path / f"out.{suffix}")
    saved = Image.open(file)
    assert saved.size == get_image_size(image) and saved.info["icc_profile"] == profile
    assert "compositeWithTrainedAlgorithmicMedia" in str(
        ElementTree.fromstring(saved.info["xmp"])[0][0].attrib
    )
    assert b"private" not in file.read_bytes()


def test_large_region_leaves_outside_pixels_unchanged(editor, recognizer):
    image, box = render_sign(height=900, pad=60)
    result, region = edit_box(editor, image, "HARBOR", box)
    assert recognizer.recognize_region(result, region) == "HARBOR"
    result = result.copy()
    result[Box(*box).slices] = image[Box(*box).slices]
    assert np.array_equal(result, image)
