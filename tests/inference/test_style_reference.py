import numpy as np
import pytest
from PIL import Image, ImageDraw

from stedit import Editor, InputError
from stedit.imaging.region import Box, Region
from stedit.imaging.window import get_image_size
from stedit.metrics.style import measure_style
from tests.support import BLUE, YELLOW, render_sign

PINK = (255, 90, 160)
IMAGE, BOX = render_sign()
STYLE_IMAGE, STYLE_BOX = render_sign("Style", (10, 60, 10), PINK, height=24)


def measure_box_style(image):
    return measure_style(np.asarray(image), Region.from_box(BOX, get_image_size(IMAGE)))


@pytest.mark.parametrize("old", ["Market", ""])
@pytest.mark.parametrize(
    "style",
    [
        {"color": "#ff5aa0"},
        {"color": "255, 90, 160"},
        {"style_image": STYLE_IMAGE},
        {"style_image": STYLE_IMAGE, "style_box": STYLE_BOX},
        {"style_image": STYLE_IMAGE, "style_find": "style"},
    ],
    ids=lambda style: "+".join(style),
)
def test_style_sets_foreground_color_and_preserves_background(editor, old, style):
    result = editor.edit(render_sign(old)[0], "Harbor", box=BOX, read=True, **style)
    assert result.edits[0]["read"] == "Harbor"
    assert np.linalg.norm(measure_box_style(result).foreground_color - PINK) < 40
    assert np.linalg.norm(measure_box_style(result).background_color - BLUE) < 15


def test_dark_color_replaces_light_text(editor):
    style = measure_box_style(editor.edit(IMAGE, "Harbor", box=BOX, color="black"))
    assert (
        np.linalg.norm(style.foreground_color) < 40
        and np.linalg.norm(style.background_color - BLUE) < 15
    )


def test_named_font_sets_slant_and_keeps_source_color(editor):
    style = measure_box_style(editor.edit(IMAGE, "Hill", box=BOX, font="dejavu sans bold italic"))
    assert style.slant > 6 and np.linalg.norm(style.foreground_color - YELLOW) < 50


@pytest.mark.parametrize(
    ("mode", "background", "foreground"),
    [("L", 0, 255), ("L", 255, 0), ("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))],
)
def test_glyph_image_is_used_for_any_polarity_or_alpha(editor, mode, background, foreground):
    glyph = Image.new(mode, (300, 100), background)
    ImageDraw.Draw(glyph).polygon([(10, 10), (290, 50), (10, 90)], fill=foreground)
    columns = (
        np.asarray(editor.edit(IMAGE, box=BOX, glyph=glyph))[Box(*BOX).slices][..., 0] > 140
    ).sum(0)
    heights = columns[columns > 0]
    assert np.corrcoef(heights, np.arange(len(heights)))[0, 1] < -0.85


def test_model_without_style_prompt_rejects_color(models):
    with pytest.raises(InputError, match="no style prompt"):
        Editor.load(models["pretrain"]).edit(IMAGE, "Harbor", box=BOX, color="red")
