import numpy as np
import pytest
from fastapi.testclient import TestClient

from stedit import Editor, InputError
from stedit.config.loader import get_named_styles, load_recipe
from stedit.evaluation.predictors import Baseline, ModelPredictor
from stedit.imaging.instructions import compute_color_distance, load_xkcd_colors
from stedit.imaging.loading import decode_rgb, encode_png
from stedit.inference.edit_spec import Options, parse_changes
from stedit.inference.request import Request
from stedit.models.model_card import ModelCard
from stedit.storage.path import open_store
from stedit.training.engine import export_model
from tests.support import (
    YELLOW,
    create_engine,
    create_finished_run,
    create_test_api,
    evaluate_samples,
    generate_scenes,
    read_samples,
    render_sign,
)

IMAGE, BOX = render_sign()
NANO = load_recipe("diffste-nano", ["model.widths=[16]"])


@pytest.fixture(scope="module")
def instructed_directory(process_group, tmp_path_factory):
    model_directory = open_store(tmp_path_factory.mktemp("instructed"))
    export_model(create_engine(NANO), ModelCard.from_recipe(NANO, "pretrain"), model_directory)
    return model_directory


@pytest.fixture(scope="module")
def instructed(instructed_directory):
    return Editor.load(instructed_directory)


def capture_prompt(editor, **fields):
    """Return the `TextPrompt` that the model receives for an edit with `fields`."""
    prompts = []

    def record_and_generate(batch, seeds):
        prompts.extend(conditioning.text_prompt for conditioning in batch)
        return editor.generate_patches(batch, seeds)

    editor.execute_request(
        Request.from_changes(IMAGE, parse_changes([{"box": BOX} | fields]), Options()),
        record_and_generate,
    )
    [prompt] = prompts
    return prompt


@pytest.mark.parametrize(
    ("fields", "instruction"),
    [
        ({"instruction": 'A mango-colored word "OPEN".'}, 'A mango-colored word "OPEN".'),
        ({"instruction": "It's “OPEN” in red"}, "It's “OPEN” in red"),
        ({"instruction": "Let's write 'OPEN'"}, "Let's write 'OPEN'"),
        ({"text": "", "instruction": '"OPEN"'}, '"OPEN"'),
        ({"text": "OPEN", "instruction": "in\nlilac"}, 'Write "OPEN" in lilac'),
        (
            {"text": "OPEN", "color": "#e50000", "font": "dejavu serif bold"},
            'Write "OPEN" in color: red and font: DejaVuSerif-Bold',
        ),
    ],
)
def test_model_receives_instruction_and_target_text(instructed, fields, instruction):
    assert capture_prompt(instructed, **fields) == ("OPEN", instruction)


def test_default_instruction_names_source_color(instructed):
    name = capture_prompt(instructed, text="OPEN").instruction.removeprefix(
        'Write "OPEN" in color: '
    )
    assert compute_color_distance(load_xkcd_colors()[name], YELLOW) < 10


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "CAFÉ"}, "'É' is not in this model's alphabet, which is ABC"),
        ({"text": "HARBOUR"}, "has 7 characters; this model's limit is 6"),
        ({"text": ""}, "cannot erase"),
        ({"instruction": "in red"}, "pass text, or quote it once"),
        ({"text": "SHUT", "instruction": 'Write "OPEN"'}, "quoted in instruction differs"),
        (
            {"text": "OPEN", "instruction": "in red", "color": "blue"},
            "cannot be combined with color",
        ),
        ({"text": "OPEN", "instruction": "very " * 40}, "subwords; this model's limit is 32"),
        ({"text": "OPEN", "style_box": BOX}, "cannot copy a style"),
    ],
)
def test_unsupported_request_raises_with_reason(instructed, fields, cause):
    with pytest.raises(InputError, match=cause):
        instructed.edit(IMAGE, box=BOX, **fields)


def test_http_api_accepts_instruction(instructed_directory, instructed, store):
    create_finished_run(store, "words", instructed_directory, 0.5)
    client = TestClient(create_test_api(store)[0], base_url="http://127.0.0.1")
    fields = {"instruction": 'Write "OPEN" in red', "box": str(BOX)}
    response = client.post("/v1/edit", data=fields, files={"image": encode_png(IMAGE)})
    assert np.array_equal(decode_rgb(response.content), instructed.edit(IMAGE, **fields))
    error_response = client.post(
        "/v1/edit", data=fields | {"instruction": '"é"'}, files={"image": encode_png(IMAGE)}
    )
    assert error_response.status_code == 400 and "alphabet" in error_response.json()["detail"]


def test_flux_model_rejects_instruction(editor):
    with pytest.raises(InputError, match="does not accept an instruction"):
        editor.edit(IMAGE, box=BOX, instruction='Write "OPEN" in red')


def test_restyle_rewards_only_the_named_style(multi_word_dataset):
    samples, settings = (
        read_samples(multi_word_dataset, "test"),
        {"protocol": "restyle", "looks": get_named_styles(NANO)},
    )
    overlay_scores, copy_scores = (
        evaluate_samples(Baseline(x).predict, samples, **settings) for x in ("overlay", "copy")
    )
    assert (
        min(overlay_scores.color_match, overlay_scores.font_match) > 0.85
        and overlay_scores.psnr is None
    )
    assert copy_scores.color_match < 0.2 and copy_scores.font_match < 0.5


def test_a_text_outside_the_alphabet_counts_as_a_failure(instructed_directory, multi_word_dataset):
    [lower_case] = [s for s in generate_scenes("test", 9) if s.labels[0].target_text.islower()][:1]
    scores = evaluate_samples(
        ModelPredictor.from_directory(instructed_directory).predict,
        [lower_case, *read_samples(multi_word_dataset, "test")[:2]],
    )
    assert (scores.missing, scores.samples) == (1, 3) and np.isfinite(scores.ink_error)
