"""Tests that the old text cannot be recovered from an edited image."""

import cv2
import numpy as np
import pytest

from benchmarks.hard_edits import Sign, bend_sign
from benchmarks.text_recovery import (
    SCENARIOS,
    Scenario,
    compute_chance_limit,
    compute_recovery_rates,
    render_coverage,
    render_scene,
    run_trials,
)
from stedit import Editor
from stedit.config.loader import load_recipe
from stedit.imaging.region import get_box_corners
from stedit.imaging.window import get_image_size
from stedit.inference.edit_spec import Options, parse_changes
from stedit.inference.request import Request
from stedit.models.factory import create_initial_weights
from stedit.models.model_card import ModelCard

DIGIT_COUNT = 48


def create_untrained_editor(recipe="nano", overrides=(), phase="cooldown"):
    card = ModelCard.from_recipe(load_recipe(recipe, list(overrides)), phase)
    return Editor(card, create_initial_weights(card.model_spec, 0))


def get_best_recovery_rate(edit_image, scenario, operation):
    trials = run_trials(edit_image, scenario, operation, DIGIT_COUNT // len(scenario.cells))
    return max(compute_recovery_rates(trials, scenario, ocr=False).values())


@pytest.mark.parametrize("operation", ["erase", "replace"])
@pytest.mark.parametrize("name", ["flat", "noise", "two lines"])
def test_edit_leaves_digit_recovery_at_chance(editor, name, operation):
    def edit_image(image, text, box):
        return np.asarray(editor.edit(image, text, box=box))

    rate = get_best_recovery_rate(edit_image, SCENARIOS[name], operation)
    assert rate <= compute_chance_limit(DIGIT_COUNT)


def test_attacks_recover_injected_residual():
    def remove_text(image, text, box):
        return render_scene(SCENARIOS["flat"], "", 0)

    assert get_best_recovery_rate(remove_text, SCENARIOS["flat"], "control") > 0.9


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["cooldown.objective.kind=bridge"],
        ["inputs.view=whole", "inputs.layout=canvas", "inputs.margin=[0, 0]", "inputs.height=96"],
        ["inputs.view=crop", "inputs.margin=[0, 0]", "inputs.height=96"],
    ],
    ids=["window", "bridge", "whole", "crop"],
)
@pytest.mark.parametrize("input_name", ["source", "style"])
def test_a_model_that_copies_its_input_reveals_no_digits(overrides, input_name):
    editor = create_untrained_editor(overrides=overrides)

    def copy_input(batch, seeds):
        size = editor.card.inputs.size
        return [
            cv2.resize(getattr(conditioning, input_name), size).astype(np.float32)
            for conditioning in batch
        ]

    def edit_image(digits):
        scenario = SCENARIOS["flat"]
        changes = parse_changes([{"text": "WALK", "box": scenario.box}])
        request = Request.from_changes(render_scene(scenario, digits, 0), changes, Options())
        return np.asarray(editor.execute_request(request, copy_input), np.float32)

    # Swapping the inner digits preserves the text's bounds and its global statistics.
    assert np.abs(edit_image("0380") - edit_image("0830")).max() < 12


def test_erasing_curved_text_leaves_no_outline():
    scenario = Scenario(digit_count=12)
    polygon = get_box_corners(*scenario.box)
    sign = bend_sign(Sign(render_scene(scenario, "038592640715", 0), polygon, "", "", np.copy), 100)
    erased = create_untrained_editor().edit(sign.image, "", polygon=sign.polygon)
    assert np.array_equal(erased, np.broadcast_to(sign.image[0, 0], sign.image.shape))


def test_erasing_a_downscaled_region_leaves_no_fine_detail():
    image = np.full((1300, 2400, 3), 100, np.uint8)
    foreground_mask = cv2.resize(render_coverage(Scenario(), "2052"), get_image_size(image)) > 0.5
    checkerboard = np.indices(foreground_mask.shape).sum(0) % 2 * 2 - 1
    # Downscaling averages this text away, so the working copy is already flat.
    image[foreground_mask] = (100 + checkerboard[foreground_mask])[:, None]
    erased = create_untrained_editor().edit(image, "", box=(10, 10, 2390, 1290))
    assert np.ptp(np.asarray(erased)) == 0


def test_text_too_faint_to_detect_is_erased():
    scenario = SCENARIOS["flat"]
    empty = render_scene(scenario, "", 0)
    image = empty + np.uint8(3 * render_coverage(scenario, "2052"))[..., None]
    assert np.array_equal(create_untrained_editor().edit(image, "", box=scenario.box), empty)
