import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from stedit.imaging.region import Box
from tests.datasets import SIZE, WORDS, prepare_test_dataset, read_source, render_text_image
from tests.support import read_samples

BOX, OTHER_WORDS = WORDS["Market"], {'Tea, "hot"': WORDS['Tea, "hot"']}


def create_edited_image(word="Harbor", **style):
    image = render_text_image(0, OTHER_WORDS)
    image.paste(render_text_image(0, {word: BOX}, **style).crop((0, 0, 400, 150)))
    return image


def create_image_with_artifact():
    image = create_edited_image()
    ImageDraw.Draw(image).ellipse((300, 20, 370, 90), "red")
    return image


@pytest.fixture
def manifest(tmp_path):
    render_text_image().save(tmp_path / "source.png")

    def write_manifest(*pairs):
        rows = []
        for index, (image, extra_fields) in enumerate(pairs):
            image.save(tmp_path / f"{index}.jpg", quality=90)
            row = {"image": "source.png", "text": "Market", "edited_image": f"{index}.jpg"}
            rows.append(json.dumps(row | {"edited_text": "Harbor"} | extra_fields))
        (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
        return tmp_path / "pairs.jsonl"

    return write_manifest


@pytest.mark.parametrize(
    ("image", "more"),
    [
        (create_edited_image(), {}),
        (create_edited_image(), {"box": BOX}),
        (Image.eval(create_edited_image().resize((1024, 768)), lambda level: level + 5), {}),
        (create_edited_image().crop((2, 1, 400, 297)).resize((1040, 750)), {}),
        (create_edited_image("Marker"), {"edited_text": "Marker"}),
        (create_edited_image("Waterfront"), {"edited_text": "Waterfront", "box": BOX}),
    ],
    ids=[
        "unmarked",
        "marked",
        "resized and brighter",
        "shifted",
        "one letter",
        "longer than its box",
    ],
)
def test_valid_pair_has_mask_and_identical_pixels_outside_it(manifest, recognizer, image, more):
    samples, statistics = read_source(manifest((image, more)), "manifest")
    assert not statistics.rejected
    [pair] = samples
    [label] = pair.labels
    region = pair.get_region(label)
    inside = region.crop_mask(Box(0, 0, *SIZE))
    assert inside[62:88, 52:200].all() and not inside[130:].any()
    assert np.array_equal(pair.source[~inside], pair.target[~inside])
    assert recognizer.recognize_region(pair.target, region) == label.target_text


@pytest.mark.parametrize(
    ("image", "reason", "cause"),
    [
        (create_edited_image("Harbar"), "wrong text", "reads 'Harbar'"),
        (render_text_image(), "wrong text", "reads 'Market'"),
        (create_edited_image(foreground=(255, 120, 60)), "style not kept", "colour"),
        (create_edited_image(font="DejaVuSans"), "style not kept", "strokes"),
        (create_edited_image(font="DejaVuSans-BoldOblique"), "style not kept", "slant"),
        (create_image_with_artifact(), "rest changed", "outside the text"),
        (Image.eval(create_edited_image(), lambda level: level + 25), "rest changed", "shifted"),
        (create_edited_image().resize((300, 300)), "rest changed", "aspect ratio changed"),
    ],
)
@pytest.mark.parametrize("more", [{}, {"box": BOX}], ids=["unmarked", "marked"])
def test_invalid_pair_is_rejected_with_reason(manifest, image, reason, cause, more):
    samples, statistics = read_source(manifest((image, more)), "manifest")
    [problem] = statistics.rejected
    assert (samples, problem.reason) == ([], reason) and cause in problem.cause


def test_prepare_stores_valid_pairs_and_renders_all_pairs_for_review(manifest, store):
    file = manifest(
        (create_edited_image(), {}),
        (create_edited_image("Harbar"), {}),
        (create_image_with_artifact(), {}),
    )
    dataset, statistics, _ = prepare_test_dataset(store, f"manifest:{file}", made_pairs=None)
    [pair], [single] = read_samples(dataset, "pairs"), read_samples(dataset, "singles")
    assert (pair.labels[0].target_text, single.labels[0].target_text) == ("Harbor", "Market")
    assert len(statistics.rejected) == len(dataset.exclusions_file.read_bytes().splitlines()) == 2
    [page] = dataset.review_directory.list_children()
    assert Image.open(page.path).size == (2 * 840, 2 * 256)
