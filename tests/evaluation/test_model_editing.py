"""Tests that `evaluate` scores what users get, and the paper's single pass on request."""

from dataclasses import replace

import numpy as np
import pytest

from stedit.errors import InputError
from stedit.evaluation.model_editing import edit_samples
from stedit.evaluation.protocols import build_evaluation_sample
from stedit.imaging.conditioning import Edit, build_conditioning_images
from stedit.imaging.region import Region
from stedit.imaging.window import MASK_FILL_VALUE, get_image_size
from stedit.runs.results import EvaluationConfig, EvaluationResult
from tests.inference.test_text_recovery import create_untrained_editor
from tests.support import create_evaluation_result, generate_scenes


@pytest.fixture
def untrained_editor():
    return create_untrained_editor()


@pytest.fixture
def batches(untrained_editor, monkeypatch):
    """Return the list to which each batch that the model receives is appended."""
    recorded_batches = []
    generate = untrained_editor.generate_patches

    def record_batch(batch, seeds):
        recorded_batches.append(batch)
        return generate(batch, seeds)

    monkeypatch.setattr(untrained_editor, "generate_patches", record_batch)
    return recorded_batches


def create_sample(text=None, **settings):
    sample = build_evaluation_sample(generate_scenes("test", 1)[0], EvaluationConfig(**settings))
    return replace(sample, edits=[replace(sample.edits[0], text=text)]) if text else sample


@pytest.mark.parametrize("text", ["Harbor", "Open daily until late"])
def test_evaluation_edits_exactly_as_the_public_api(untrained_editor, text):
    scene = generate_scenes("test", 1)[0]
    sample = create_sample(text)
    [prediction] = edit_samples(untrained_editor, [sample])
    polygon = scene.labels[0].polygon
    expected = untrained_editor.edit(scene.source, text, polygon=polygon, seed=sample.seed)
    assert np.array_equal(prediction, expected)
    assert not np.array_equal(prediction, scene.source)


def test_passes_of_all_samples_share_one_batch(untrained_editor, batches):
    samples = [create_sample("Harbor"), create_sample("Open daily until late")]
    batched = edit_samples(untrained_editor, samples)
    assert len(batches) == 1 and len(batches[0]) > 2
    for sample, prediction in zip(samples, batched, strict=True):
        [expected] = edit_samples(untrained_editor, [sample])
        assert np.abs(prediction.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("settings", "shows_old_text"),
    [
        ({}, False),
        ({"protocol": "reconstruct"}, False),
        ({"single_pass": True}, True),
        ({"protocol": "reconstruct", "preset": "anytext"}, True),
    ],
)
def test_only_the_single_pass_has_the_old_text_as_style_prompt(
    untrained_editor, batches, settings, shows_old_text
):
    sample = create_sample(**settings)
    edit_samples(untrained_editor, [sample])
    card = untrained_editor.card
    edit = Edit(sample.edits[0].region, "any")
    original = build_conditioning_images(sample.source, edit, card.inputs, card.prompts).style
    assert np.array_equal(batches[0][0].style, original) == shows_old_text


def test_rejected_region_is_gray_and_does_not_stop_the_others(untrained_editor):
    sample = create_sample("Harbor")
    tiny_region = Region.from_box((0, 0, 12, 6), get_image_size(sample.source))
    too_long = Edit(tiny_region, "far too many words for this region")
    partly_rejected = replace(sample, edits=[too_long, *sample.edits])
    prediction, missing = edit_samples(
        untrained_editor, [partly_rejected, replace(sample, edits=[too_long])]
    )
    assert missing is None and (prediction[:6, :12] == MASK_FILL_VALUE).all()
    assert not np.array_equal(prediction[6:], sample.source[6:])


def test_missing_font_fails_the_evaluation_instead_of_lowering_the_score(untrained_editor):
    with pytest.raises(InputError, match="no font"):
        edit_samples(untrained_editor, [create_sample("\U00016fe4\U0010fffd")])


def test_scores_record_their_pipeline_and_are_stored_separately():
    assert EvaluationConfig().compute_key("a") != EvaluationConfig(single_pass=True).compute_key(
        "a"
    )
    stored_by_release_1 = create_evaluation_result(0.5).model_dump(exclude={"pipeline"})
    assert EvaluationResult.model_validate(stored_by_release_1).pipeline == "single-pass"
