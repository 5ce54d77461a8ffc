"""Tests that no channel of an edited region retains the old text."""

import numpy as np
import pytest
from PIL import Image

from stedit.imaging.region import Box, Region
from stedit.imaging.window import get_image_size
from tests.inference.test_text_recovery import create_untrained_editor
from tests.support import render_sign

TEXT_IMAGE, BOX = render_sign("MARKET", (0, 0, 0), (255, 255, 255), pad=8)
COVERAGE = TEXT_IMAGE[..., :1] / 255
REGION = Region.from_box(BOX, get_image_size(TEXT_IMAGE))
CAPTIONS = {
    "translucent bar": ((0, 0, 0, 128), (255, 255, 255, 255)),
    "logo": ((0, 0, 0, 0), (200, 30, 60, 255)),
    "alpha only": ((255, 255, 255, 60), (255, 255, 255, 200)),
    "cut out": ((20, 60, 150, 255), (20, 60, 150, 0)),
}


def render_caption(background, foreground):
    pixels = np.add(background, COVERAGE * np.subtract(foreground, background))
    return Image.fromarray(pixels.round().astype(np.uint8))


def assert_region_is_constant(image):
    assert not np.ptp(np.asarray(image)[Box(*BOX).slices], axis=(0, 1)).any()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("name", CAPTIONS)
def test_erasing_clears_color_and_alpha(name, mode):
    image = render_caption(*CAPTIONS[name])
    image = image.quantize(256) if mode == "P" else image.convert(mode)
    erased = create_untrained_editor().edit(image, "", box=BOX)
    assert_region_is_constant(erased)
    assert erased.getpixel(BOX[:2])[-1] == image.convert("RGBA").getpixel(BOX[:2])[-1]


def test_erasing_clears_color_hidden_under_zero_alpha():
    image = render_caption((0, 0, 0, 0), (255, 255, 255, 0))
    assert_region_is_constant(create_untrained_editor().edit(image, "", box=BOX))


def test_erasing_clears_the_low_byte_and_the_black_separation():
    editor, text_mask = create_untrained_editor(), COVERAGE[..., 0] > 0.5
    sixteen_bit = Image.fromarray(np.uint16(100 * 257 + 90 * text_mask))
    assert_region_is_constant(editor.edit(sixteen_bit, "", box=BOX))
    channels = np.uint8(np.where(text_mask[..., None], (0, 0, 0, 100), (100, 100, 100, 0)))
    cmyk = Image.frombytes("CMYK", get_image_size(channels), channels.tobytes())
    assert_region_is_constant(editor.edit(cmyk, "", box=BOX))


@pytest.mark.parametrize("name", CAPTIONS)
def test_new_text_has_source_opacity(editor, recognizer, name):
    background, foreground = CAPTIONS[name]
    edited = editor.edit(render_caption(background, foreground), "HARBOR", box=BOX)
    alpha = edited.getchannel("A")
    assert recognizer.recognize_region(np.asarray(alpha.convert("RGB")), REGION) == "HARBOR"
    region_alpha = np.asarray(alpha)[Box(*BOX).slices]
    assert np.median(region_alpha) == background[3]
    assert np.mean(region_alpha == foreground[3]) > 0.05
    backdrop = Image.new("RGBA", edited.size, (120, 200, 120, 255))
    composite = Image.alpha_composite(backdrop, edited).convert("RGB")
    assert recognizer.recognize_region(np.asarray(composite), REGION) == "HARBOR"
