import json
from dataclasses import replace

import numpy as np
import pytest
import regex
from PIL import Image

from stedit.data.sample import Label, Sample
from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.errors import InputError
from stedit.evaluation import anytext
from stedit.evaluation.export import export_evaluation_samples
from stedit.evaluation.predictors import Baseline, ImageDirectory
from stedit.evaluation.protocols import build_evaluation_sample
from stedit.evaluation.scoring import score_predictions
from stedit.evaluation.selection import get_sample_names
from stedit.imaging.region import Region, get_box_corners
from stedit.languages import LANGUAGES
from stedit.ocr.recognizers import Recognizers, parse_choices
from stedit.reporting.run_report import get_caveats
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import StoragePath
from tests.datasets import (
    SAMPLES,
    needs_samples,
    prepare_test_dataset,
    read_source,
    render_text_image,
    write_icdar_directory,
)
from tests.support import evaluate_samples, generate_scenes, read_samples

COPY, OVERLAY = Baseline("copy").predict, Baseline("overlay").predict


def always_market(crops):
    return ["Market "] * len(crops)


always_market.name = anytext.RECOGNIZER
CUSTOM_RECOGNIZERS = {"latin": "tests.evaluation.test_scores:always_market"}


@pytest.fixture
def real_samples(tmp_path):
    return read_source(write_icdar_directory(tmp_path / "photos", 4), "icdar15")[0]


@pytest.mark.parametrize("kind", ["pairs", "photos", pytest.param("real", marks=needs_samples)])
def test_copy_baseline_matches_ground_truth_on_reconstruct_and_scores_zero_on_replace(
    kind, real_samples
):
    samples = {"pairs": generate_scenes("test", 24), "photos": real_samples}.get(kind)
    samples = samples or read_source(SAMPLES / "icdar15", "icdar15")[0]
    reconstruct_scores, replace_scores = (
        evaluate_samples(COPY, samples, protocol=p) for p in ("reconstruct", "replace")
    )
    assert reconstruct_scores.accuracy == reconstruct_scores.ceiling > 0.4 and (
        reconstruct_scores.psnr,
        reconstruct_scores.ssim,
    ) == (100, 1)
    assert replace_scores.accuracy == 0 and replace_scores.copy_rate == reconstruct_scores.ceiling
    assert (replace_scores.psnr is None) == (kind != "pairs")


def test_overlay_baseline_is_legible_with_low_color_error():
    scores = evaluate_samples(OVERLAY, generate_scenes("test", 32))
    assert scores.accuracy > 0.8 and scores.copy_rate == 0 and scores.ink_error < 45


@pytest.mark.slow
def test_synthetic_scenes_match_their_labels_in_all_languages():
    samples = [x for code in LANGUAGES for x in generate_scenes("test", 8, language=code)]
    scores = evaluate_samples(
        lambda evaluation_samples: [
            evaluation_sample.ground_truth for evaluation_sample in evaluation_samples
        ],
        samples,
    )
    assert scores.unmeasured == 0 and set(scores.by_language) == set(LANGUAGES)
    assert {code: x.ned for code, x in scores.by_language.items() if x.ned < 0.6} == {}
    assert sum(group.samples for group in scores.by_length.values()) == scores.samples == 104


def test_language_without_recognizer_is_unmeasured_instead_of_zero():
    samples = generate_scenes("test", 4) + generate_scenes("test", 6, language="th")
    scores = evaluate_samples(OVERLAY, samples, recognisers={"thai": "none"})
    thai, english = scores.by_language["th"], scores.by_language["en"]
    assert (thai.accuracy, thai.ceiling, scores.unmeasured) == (None, None, 6) and thai.ink_error
    assert scores.accuracy == english.accuracy > 0
    assert any("Unmeasured: no recogniser for thai" in note for note in get_caveats(scores))


def test_custom_recognizer_is_recorded_and_only_preset_compares_raw_strings(real_samples):
    plain = evaluate_samples(
        COPY, real_samples, protocol="reconstruct", recognisers=CUSTOM_RECOGNIZERS
    )
    raw = evaluate_samples(
        COPY, real_samples, protocol="reconstruct", preset="anytext", recognisers=CUSTOM_RECOGNIZERS
    )
    assert (plain.accuracy, raw.accuracy) == (0.5, 0)
    assert raw.recognisers == {"latin": anytext.RECOGNIZER} and not raw.not_comparable
    assert (
        len({plain.key, raw.key, EvaluationConfig(protocol="reconstruct").compute_key("any")}) == 3
    )
    default = evaluate_samples(COPY, real_samples, protocol="reconstruct", preset="anytext")
    assert set(default.not_comparable) == {"accuracy", "ned"} and default.accuracy >= 0.5


@pytest.mark.parametrize("option", ["klingon=none", "thai", "thai=tesseract:xyz", "all=no.such:f"])
def test_invalid_recognizer_option_is_rejected(option):
    with pytest.raises(InputError, match="recogniser"):
        Recognizers(parse_choices([option]))


def test_anytext_preset_limits_labels_and_crops_regions():
    labels = [
        Label(get_box_corners(0, 5 * n, 400, 5 * n + 5), "abcde" * 5, "", "en") for n in range(25)
    ]
    labels[0] = replace(labels[0], polygon=get_box_corners(0, 1194, 400, 1300))
    sample = Sample("a", np.asarray(render_text_image().resize((400, 1200))), tuple(labels))
    evaluation_sample = build_evaluation_sample(
        sample, EvaluationConfig(protocol="reconstruct", preset="anytext")
    )
    assert evaluation_sample.source.shape == (512, 512, 3)
    assert [edit.text for edit in evaluation_sample.edits] == ["abcde" * 4] * 20
    assert anytext.crop_benchmark_line(
        evaluation_sample.source, evaluation_sample.edits[3].region
    ).shape == (48, 320, 3)
    tall = np.zeros((96, 48, 3), np.uint8)
    tall[:48] = 255
    crop = anytext.crop_benchmark_line(tall, Region.from_box((0, 0, 48, 96), (48, 96)))
    assert crop.shape == (48, 96, 3) and crop[:, :40].min() == 255


def test_exported_tasks_are_scored_from_images_and_missing_images_fail(store, tmp_path):
    dataset = prepare_test_dataset(
        store, write_icdar_directory(tmp_path / "photos", 4), holdout=1
    ).dataset
    assert (
        export_evaluation_samples(
            dataset, EvaluationConfig(), StoragePath.parse(tmp_path / "tasks")
        )
        == 4
    )
    tasks = [json.loads(line) for line in (tmp_path / "tasks/edits.jsonl").read_text().splitlines()]
    (output_directory := tmp_path / "answers").mkdir()
    for index, task in enumerate(tasks[:2]):
        assert np.asarray(Image.open(tmp_path / "tasks" / task["mask"]))[75, 100].all()
        words = {edit["text"]: (*edit["polygon"][0], *edit["polygon"][2]) for edit in task["edits"]}
        image = render_text_image(index, words, font="STIXGeneral").resize((800, 600))
        image.save(output_directory / f"{task['name']}.JPG")
    (output_directory / f"{tasks[2]['name']}.png").write_text("broken")

    predictor = ImageDirectory.from_directory(
        StoragePath.parse(output_directory), get_sample_names(dataset, "test")
    )
    scores = evaluate_samples(predictor.predict, read_samples(dataset, "test"))
    assert (scores.missing, scores.samples, scores.accuracy) == (2, 8, 0.5)


@pytest.mark.parametrize(
    ("text", "language", "new_text", "counted_under"),
    [
        ("Αθήνα", "und", "[Αθήνα]{5,6}", "und"),
        ("Αθήνα", "el", r"\p{Greek}+", "el"),
        ("2019", "ar", r"\d{4}", "und"),
        ("2019", "fr", r"\d{4}", "fr"),
    ],
)
def test_replacement_text_matches_source_script(
    real_samples, text, language, new_text, counted_under
):
    label = replace(real_samples[0].labels[0], source_text=text, language=language)
    sample = replace(real_samples[0], labels=(label,))
    [edit] = build_evaluation_sample(sample, EvaluationConfig()).edits
    assert edit.text != text and regex.fullmatch(new_text, edit.text)
    assert list(evaluate_samples(COPY, [sample]).by_language) == [counted_under]


def test_scoring_reuses_precomputed_ground_truth_legibility(real_samples):
    config = EvaluationConfig(protocol="reconstruct")
    evaluation_samples = [
        build_evaluation_sample(sample, config, sample.id) for sample in real_samples
    ]
    first = score_predictions(evaluation_samples, COPY(evaluation_samples), config).images
    legibility = [region.is_ground_truth_recognized for image in first for region in image.regions]
    assert (
        score_predictions(
            evaluation_samples, COPY(evaluation_samples), config, legible=iter(legibility)
        ).images
        == first
    )
    inverted = score_predictions(
        evaluation_samples,
        COPY(evaluation_samples),
        config,
        legible=(not flag for flag in legibility),
    ).images
    assert [
        not region.is_ground_truth_recognized for image in inverted for region in image.regions
    ] == legibility


def test_sample_names_are_unique_when_a_stem_looks_numbered(store):
    dataset, scene = Dataset.from_name(store, "names"), generate_scenes("test", 1)[0]
    rows = [serialize_sample(replace(scene, id=name)) for name in ("x/a", "y/a", "a~1", "b")]
    dataset.write_manifest(
        Manifest(origin={}, splits={"test": [dataset.write_shard("test", 0, rows)]})
    )
    assert get_sample_names(dataset, "test") == ["a~2", "a~3", "a~1", "b"]
