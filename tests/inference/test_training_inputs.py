"""Tests that the pipeline gives a model only the kinds of input that it was trained on."""

import numpy as np
import pytest

from stedit.imaging.glyphs import render_glyph_strip
from stedit.imaging.text_rendering import render_text
from stedit.inference.edit_spec import Options, parse_changes
from stedit.inference.request import Request
from tests.inference.test_text_recovery import create_untrained_editor
from tests.support import render_sign

CANVAS = ["inputs.view=whole", "inputs.layout=canvas", "inputs.margin=[0, 0]", "inputs.height=96"]


def get_model_inputs(editor, image, **change):
    model_inputs = []

    def record_batch(batch, seeds):
        model_inputs.extend(batch)
        return editor.generate_patches(batch, seeds)

    editor.execute_request(
        Request.from_changes(image, parse_changes([change]), Options()), record_batch
    )
    return model_inputs


@pytest.mark.parametrize(("text", "direction"), [("北京", None), ("BAR", "stacked")])
def test_glyph_strip_of_a_vertical_sign_is_a_horizontal_line(text, direction):
    editor = create_untrained_editor(overrides=CANVAS)
    wall = np.full((200, 200, 3), 200, np.uint8)
    [inputs] = get_model_inputs(
        editor, wall, text=text, box=(80, 20, 120, 180), direction=direction
    )
    line = render_text(text, editor.card.inputs.glyph_font)
    assert np.array_equal(inputs.glyph, render_glyph_strip(line, editor.card.inputs.prompt_size))


@pytest.mark.parametrize(
    "change", [{"text": "Open daily until late"}, {"text": "A", "color": "red"}]
)
def test_bridge_model_starts_from_text_in_every_pass(change):
    editor = create_untrained_editor(overrides=["cooldown.objective.kind=bridge"])
    image, box = render_sign()
    model_inputs = get_model_inputs(editor, image, box=box, **change)
    assert model_inputs
    for inputs in model_inputs:
        assert inputs.source[inputs.inpaint_mask].std(axis=0).max() > 20


def test_erasing_runs_no_model_pass():
    image, box = render_sign()
    assert get_model_inputs(create_untrained_editor(), image, text="", box=box) == []
