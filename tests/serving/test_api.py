import asyncio
import json
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from stedit import Editor
from stedit.errors import InputError
from stedit.imaging.conditioning import Edit, build_conditioning_images
from stedit.imaging.fonts import resolve_font_path
from stedit.imaging.loading import encode_png
from stedit.imaging.region import Box, Region
from stedit.imaging.window import get_image_size
from stedit.serving import admission
from stedit.serving.replica import ModelPass, generate_batch
from stedit.serving.settings import ServerConfig
from tests.support import create_finished_run, create_test_api, render_sign

IMAGE, BOX = render_sign()
FIELDS = {"text": "Quiet", "box": ",".join(map(str, BOX))}


@pytest.fixture
def client_of(store, models):
    create_finished_run(store, "small", models["cooldown"], 0.9)
    return lambda **options: TestClient(
        create_test_api(store, **options)[0], base_url="http://127.0.0.1"
    )


def post_request(client, fields=FIELDS, files=(), route="edit", **options):
    files = {"image": encode_png(IMAGE)} | dict(files)
    return client.post(f"/v1/{route}", data=fields, files=files, **options)


@pytest.mark.parametrize("text", ["Quiet", "", "Two\r\nlines"])
def test_edit_response_matches_editor_output(client_of, editor, text):
    response = post_request(client_of(), FIELDS | {"text": text, "seed": "3", "color": ""})
    expected, image = (
        editor.edit(IMAGE, text, box=BOX, seed=3),
        Image.open(BytesIO(response.content)),
    )
    assert np.array_equal(image, expected) and image.info["xmp"] == expected.info["xmp"]
    assert json.loads(response.headers["x-stedit-edits"]) == expected.edits
    assert response.headers["x-stedit-model"] == "small"


def test_edit_list_references_uploaded_files_by_name(client_of, editor):
    mask = np.zeros_like(IMAGE)
    mask[Box(*BOX).slices] = 255
    edits = [{"text": "Quiet", "mask": "first"}, {"text": "Now", "box": [0, 0, 90, 36]}]
    fields, files = {"edits": json.dumps(edits), "read": "true"}, {"first": encode_png(mask)}
    response = post_request(
        client_of(), fields, files, headers={"Accept": "application/json"}
    ).json()
    expected = editor.edit(IMAGE, edits=[edits[0] | {"mask": mask}, edits[1]])
    assert np.array_equal(Image.open(BytesIO(b64decode(response["image"]))), expected)
    assert [edit["read"] for edit in response["edits"]] == ["Quiet", "Now"]


def test_words_route_returns_text_and_polygons(client_of):
    [word] = post_request(client_of(), {}, route="words").json()["words"]
    assert word["text"] == "Market"
    assert np.abs(np.ravel(word["polygon"][::2]) - BOX).max() < 12


@pytest.mark.parametrize(
    ("fields", "files", "cause"),
    [
        (FIELDS, {"image": b"words"}, "image: not an image"),
        (FIELDS, {"image": b"P6 12000 11000 255 "}, "120 megapixels"),
        ({"text": "Quiet"}, {}, "exactly one of box"),
        ({"text": "Quiet"}, {"mask": encode_png(0 * IMAGE)}, "mask is empty"),
        (FIELDS | {"box": "900,0,990,30"}, {}, "covers no pixel"),
        ({"box": FIELDS["box"]}, {}, "text is missing"),
        (FIELDS | {"colour": "red"}, {}, "unknown field 'colour'; try color"),
        (FIELDS | {"seed": "many"}, {}, "seed: "),
        (FIELDS | {"seed": ["1", "2"]}, {}, "field seed is repeated"),
        (FIELDS | {"font": str(resolve_font_path("DejaVuSans"))}, {}, "is not installed"),
        ({"text": "a", "mask": __file__}, {}, "is not a file in this form"),
        ({"edits": json.dumps([FIELDS | {"glyph": __file__}])}, {}, "is not a file in this form"),
        ({"edits": "[{"}, {}, "not valid JSON"),
    ],
)
def test_invalid_input_returns_400_with_reason(client_of, fields, files, cause):
    response = post_request(client_of(), fields, files)
    assert response.status_code == 400 and cause in response.json()["detail"]


def test_full_queue_returns_429_and_oversized_body_returns_413(client_of, monkeypatch):
    busy = post_request(client_of(queue=0))
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
    monkeypatch.setattr(admission, "MAX_REQUEST_BYTES", 100)
    assert post_request(client_of()).status_code == 413


def test_metrics_count_by_route_and_status(client_of):
    client = client_of()
    post_request(client), post_request(client, {}), client.get("/anything")
    text = client.get("/metrics").text
    for labels in ('"/v1/edit",status="200"', '"/v1/edit",status="400"', '"other",status="404"'):
        assert f"stedit_requests_total{{route={labels}}} 1.0" in text
    assert 'stedit_model_info{name="small"}' in text and "stedit_requests_in_hand 0.0" in text


def test_the_docs_list_every_field(client_of):
    client = client_of()
    body = client.get("/openapi.json").json()["paths"]["/v1/edit"]["post"]["requestBody"]
    fields = body["content"]["multipart/form-data"]["schema"]["properties"]
    assert {"image", "find", "style_image", "seed", "edits"} <= set(fields)
    page = client.get("/docs").text
    assert all(f"<code>{name}</code>" in page for name in fields)


def test_foreign_host_or_origin_is_rejected_without_token(client_of, editor):
    client = client_of()
    assert client.get("/v1/model").json()["digest"] == editor.card.digest
    for name, value in [
        ("Host", "site.invalid"),
        ("Origin", "https://site.invalid"),
        ("Origin", "null"),
    ]:
        assert post_request(client, headers={name: value}).status_code == 403


def test_token_is_required_except_for_health_and_index_page(client_of):
    client = client_of(token="right")
    statuses = [client.get(path).status_code for path in ("/healthz", "/", "/v1/model", "/metrics")]
    assert statuses == [200, 200, 401, 401]
    assert post_request(client, {}, route="words").status_code == 401
    assert post_request(client, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert post_request(client, headers={"Authorization": "Bearer right"}).status_code == 200


def test_a_serve_config_needs_a_token_by_default():
    with pytest.raises(InputError, match="STEDIT_TOKEN"):
        ServerConfig().get_token()


def test_batched_requests_each_use_their_own_model_and_inputs(editor, models):
    other, region = Editor.load(models["pretrain"]), Region.from_box(BOX, get_image_size(IMAGE))

    def build_pass(pass_editor, *words):
        edits = [Edit(region, word) for word in words]
        conditioning = [
            build_conditioning_images(
                IMAGE, edit, pass_editor.card.inputs, pass_editor.card.prompts
            )
            for edit in edits
        ]
        return ModelPass(pass_editor, conditioning, [len(word) for word in words])

    passes = [
        build_pass(editor, "One", "Three"),
        build_pass(other, "Four"),
        build_pass(editor, "Eleven"),
    ]
    results = asyncio.run(generate_batch(passes))
    assert [batch for _, batch in results] == [2, 1, 2]
    for generation_pass, (scenes, _) in zip(passes, results, strict=True):
        np.testing.assert_allclose(
            scenes,
            generation_pass.editor.generate_patches(
                generation_pass.conditioning, generation_pass.seeds
            ),
            atol=0.05,
        )
