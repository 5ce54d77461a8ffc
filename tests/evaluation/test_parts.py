"""Tests of image selection, resuming, saved images and the predictions file, without Ray."""

import shutil
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.errors import InputError
from stedit.evaluation.aggregation import OutcomeAggregator, aggregate_outcomes
from stedit.evaluation.parts import (
    EvaluationFiles,
    PartScorer,
    ScoredPart,
    build_name_table,
    compute_evaluation_digest,
)
from stedit.evaluation.predictions import open_predictions_writer, read_legibility
from stedit.evaluation.predictors import Baseline, ImageDirectory, ModelPredictor
from stedit.evaluation.protocols import build_evaluation_sample
from stedit.evaluation.saved_images import claim_image_directory
from stedit.evaluation.scoring import find_worst_examples, score_predictions
from stedit.evaluation.selection import ImageSelection
from stedit.inference.sampling_overrides import override_sampling
from stedit.metrics.image_quality import PerceptualOutcome
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import open_store
from tests.support import generate_scenes

CONFIG = EvaluationConfig()
OVERLAY = Baseline("overlay")


def write_split(store, *shard_sizes):
    """Return a dataset whose test split has shards of `shard_sizes`, and its indices as ids."""
    dataset = Dataset.from_name(store, "scenes")
    rows = list(map(serialize_sample, generate_scenes("test", 4)))
    shards = []
    for shard_index, size in enumerate(shard_sizes):
        start = sum(shard_sizes[:shard_index])
        shard_rows = [rows[n % 4] | {"id": str(n)} for n in range(start, start + size)]
        shards.append(dataset.write_shard("test", shard_index, shard_rows))
    dataset.write_manifest(Manifest(origin={}, splits={"test": shards}))
    return dataset


def score_first_part(store, dataset, predictor, image_directory=None):
    digest = compute_evaluation_digest(predictor, CONFIG, "any")
    if image_directory:
        claim_image_directory(image_directory, digest)
    files = EvaluationFiles(digest, store / "parts", store / "unused", image_directory)
    scorer = PartScorer(predictor, ImageSelection(dataset, "test"), CONFIG, 2, files)
    return scorer.get_part(0, build_name_table(predictor, dataset, CONFIG))


@pytest.fixture(scope="module")
def outcome():
    sample = build_evaluation_sample(generate_scenes("test", 1)[0], CONFIG, "scene")
    return score_predictions([sample], OVERLAY.predict([sample]), CONFIG).images[0]


@pytest.mark.parametrize(
    ("limit", "expected_sizes"), [(None, [32, 8, 5, 32]), (99, [32, 8, 5, 32]), (50, [32, 18])]
)
def test_parts_read_each_selected_image_once_in_order(store, limit, expected_sizes):
    selection = ImageSelection(write_split(store, 40, 5, 32), "test", limit)
    parts = list(map(selection.get_indices, range(selection.part_count)))
    indices = [index for part in parts for index in part]
    assert list(map(len, parts)) == expected_sizes and indices == sorted(set(indices))
    assert [int(row["id"]) for part in parts for row in selection.read_rows(part)] == indices
    assert [selection.count_parts(count) for count in (1, 32, 33)] == [1, 1, 2]


def test_limit_represents_ordered_sources_and_alternating_languages(store):
    selection = ImageSelection(write_split(store, 400), "test", 100)
    indices = [index for part in range(4) for index in selection.get_indices(part)]
    assert Counter(index // 100 for index in indices) == dict.fromkeys(range(4), 25)
    assert min(Counter(index % 4 for index in indices)[language] for language in range(4)) > 15
    # Stored scores are comparable only while the sample stays the same.
    assert indices[:4] == [3, 4, 11, 12]


def test_stored_part_is_reused_unless_corrupt(store, monkeypatch):
    dataset = write_split(store, 3)
    first = score_first_part(store, dataset, OVERLAY)
    with monkeypatch.context() as patch:
        patch.delattr(Baseline, "predict")
        second = score_first_part(store, dataset, OVERLAY)
    assert not first.is_reused and second == first.model_copy(update={"is_reused": True})
    [file] = (store / "parts").list_children()
    file.write_bytes(file.read_bytes()[:100])
    assert score_first_part(store, dataset, OVERLAY) == first
    assert not score_first_part(store, dataset, Baseline("copy")).is_reused


def test_digest_covers_weights_settings_data_and_metrics_version(models, monkeypatch):
    model = ModelPredictor.from_directory(models["cooldown"])
    digest = compute_evaluation_digest(model, CONFIG, "a")
    variants = [
        (replace(model, card=model.card.model_copy(update={"files": {}})), CONFIG, "a"),
        (replace(model, card=override_sampling(model.card, 1, None)), CONFIG, "a"),
        (replace(model, seed=1), CONFIG, "a"),
        (model, EvaluationConfig(limit=5), "a"),
        (model, EvaluationConfig(recognisers={"thai": "none"}), "a"),
        (model, CONFIG, "b"),
    ]
    assert digest not in [compute_evaluation_digest(*variant) for variant in variants]
    monkeypatch.setattr("stedit.evaluation.parts.METRICS_VERSION", 0)
    assert compute_evaluation_digest(model, CONFIG, "a") != digest


def test_digest_covers_the_source_of_a_custom_recognizer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    config = EvaluationConfig(recognisers={"latin": "edited_recognizer:recognize_lines"})
    digests = set()
    for text in ("a", "b"):
        source = f"def recognize_lines(crops): return [{text!r}] * len(crops)"
        (tmp_path / "edited_recognizer.py").write_text(source)
        digests.add(compute_evaluation_digest(OVERLAY, config, "any"))
    assert len(digests) == 2


def test_saved_images_score_the_same_and_are_restored_on_resume(store):
    dataset = write_split(store, 3)
    directory = store / "images"
    score_first_part(store, dataset, OVERLAY)
    saved = score_first_part(store, dataset, OVERLAY, directory)
    assert score_first_part(store, dataset, OVERLAY, directory).is_reused
    assert score_first_part(store, dataset, ImageDirectory(directory)).images == saved.images

    shutil.copy((directory / "0.png").path, (directory / "2.png").path)
    (directory / "1.png").delete()
    changed = score_first_part(store, dataset, ImageDirectory(directory))
    assert [image.is_missing for image in changed.images] == [False, True, False]
    assert changed.images[2] != saved.images[2]
    assert not score_first_part(store, dataset, OVERLAY, directory).is_reused
    assert score_first_part(store, dataset, ImageDirectory(directory)).images == saved.images


def test_image_directory_with_other_files_is_rejected(store):
    claim_image_directory(store / "images", "first")
    (store / "images/a.png").write_bytes(b"image")
    (store / "mine/a.png").write_bytes(b"image")
    claim_image_directory(store / "images", "first")
    for path in ("images", "mine", "mine/a.png"):
        with pytest.raises(InputError, match="pass a new"):
            claim_image_directory(store / path, "second")


def test_perceptual_features_survive_storage(store, outcome):
    features = np.random.default_rng(0).normal(size=(2, 2048)).astype(np.float32)
    image = outcome._replace(perceptual=PerceptualOutcome(0.25, *features))
    (store / "part").write_record(ScoredPart(images=[image], examples=[], worst_examples=[]))
    perceptual = (store / "part").read_record(ScoredPart).images[0].perceptual
    assert perceptual.lpips == 0.25 and np.array_equal(perceptual[1:], features)


@pytest.mark.parametrize("location", ["directory", "s3"])
def test_predictions_average_to_the_scores_and_are_replaced_atomically(
    location, store, outcome, request
):
    if location == "s3":
        store = open_store(request.getfixturevalue("s3_bucket"))
    [region] = outcome.regions
    unmeasured = replace(region, recognized_text=None, style_match=None)
    wrong = replace(region, recognized_text="x", is_ground_truth_recognized=False)
    perceptual = PerceptualOutcome(0.25, np.zeros(4), np.ones(4))
    images = [
        outcome._replace(regions=[region, unmeasured], perceptual=perceptual),
        outcome._replace(regions=[wrong], is_missing=True),
    ]
    file = store / "predictions/a.parquet"
    with open_predictions_writer(file) as writer:
        writer.add_images([3, 7], images)
    with pytest.raises(KeyboardInterrupt), open_predictions_writer(file) as writer:
        writer.add_images([0], images[:1])
        raise KeyboardInterrupt

    assert file.parent.list_children() == [file]
    table = pq.read_table(file.path, filesystem=file.filesystem).to_pydict()
    assert (table["image_index"], table["region"]) == ([3, 3, 7], [0, 1, 0])
    assert (table["lpips"], table["missing"]) == ([0.25, None, None], [False, False, True])
    metrics = aggregate_outcomes(images, CONFIG, "any", "any").get_metrics()
    for name in metrics.keys() - {"fid", "score"}:
        values = [value for value in table[name] if value is not None]
        assert metrics[name] == (pytest.approx(np.mean(values)) if values else None)
    assert read_legibility(file, [7]) == [False] and read_legibility(file, [3]) == [True, False]
    assert read_legibility(store / "missing", [3]) is None


def test_aggregator_memory_does_not_grow_with_the_images(outcome):
    aggregator = OutcomeAggregator()

    def add_images(count):
        for index in range(count):
            regions = [replace(outcome.regions[0], ink_error=index / 100)]
            aggregator.add_images(
                [outcome._replace(name=f"{index}", regions=regions, is_missing=True)]
            )

    add_images(1000)
    tracemalloc.start()
    add_images(2000)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    scores = aggregator.compute_result(CONFIG, "any", "any")
    assert retained_bytes < 30_000 and (scores.missing, len(scores.missing_images)) == (3000, 1000)


def test_worst_examples_are_ordered_by_text_then_style(outcome):
    sample = build_evaluation_sample(generate_scenes("test", 1)[0], CONFIG)
    cases = [("d", "d", True, 5), ("c", "c", True, 90), ("b", "b", False, 5), ("az", "a", True, 5)]
    images = []
    for target, recognized, style_match, ink_error in [*cases, ("missing", "", False, 200)]:
        texts = {"target_text": target, "recognized_text": recognized}
        region = replace(outcome.regions[0], style_match=style_match, ink_error=ink_error, **texts)
        images.append(outcome._replace(regions=[region]))
    worst = find_worst_examples([sample] * 5, [sample.source] * 4 + [None], images)
    assert [ranked.example.read for ranked in worst] == ["a", "b", "c", "d"]
