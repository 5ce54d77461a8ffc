"""Validation during training, on whole runs without Ray."""

from dataclasses import replace

import pytest

from stedit.data.shards import Manifest, serialize_sample
from stedit.evaluation.predictors import ModelPredictor
from stedit.models.model_lookup import find_model
from stedit.runs.checkpoints import list_complete_checkpoints
from stedit.runs.history import ValidationResult
from stedit.runs.registry import Run
from tests.support import evaluate_samples, generate_scenes, read_samples, write_dataset
from tests.training.attempts import (
    load_short_recipe,
    read_digest,
    resolve_branch,
    select_events,
    train_run,
    train_spec,
)

pytestmark = pytest.mark.usefixtures("process_group")
FEW = "train.validation_samples=2 sampler.steps=2"


@pytest.mark.parametrize(
    "settings",
    [
        "nano",
        "nano train.zero_stage=3 train.ema_decay=0.9",
        "diffste-nano",
        pytest.param("paper", marks=pytest.mark.slow),
        pytest.param("lora train.ema_decay=0.9", marks=pytest.mark.slow),
        pytest.param("diffste", marks=pytest.mark.slow),
    ],
)
def test_validation_leaves_the_weights_unchanged(store, dataset, base, inpainting, settings):
    if settings.startswith("diffste"):
        dataset = write_dataset(store, "diffste-nano", singles=16, pairs=1, validation=4)
        base = inpainting
    recipe = load_short_recipe(f"{settings} {FEW} train.validate_every=4", dataset, base)
    results = select_events(train_run(store, "on", recipe), ValidationResult)
    recipe = load_short_recipe(f"{settings} train.validate_every=0", dataset, base)
    assert not select_events(train_run(store, "off", recipe), ValidationResult)
    assert read_digest(store, "on") == read_digest(store, "off")
    assert [result.log.step for result in results] == [4, 6]
    assert results[0].log.loss != results[1].log.loss
    assert all(result.log.scores.samples == len(result.examples) == 2 for result in results)


def test_scores_equal_a_single_pass_evaluation(store, dataset, models):
    settings = f"data.dataset={dataset.directory} train.steps=2 train.validate_every=2"
    spec = resolve_branch(
        store, "run", str(models["cooldown"]), f"{settings} train.ema_decay=0.5", "cooldown"
    )
    [result] = select_events(train_spec(spec), ValidationResult)
    predictor = ModelPredictor.from_directory(spec.run.model_directory)
    samples = read_samples(dataset, "validation")
    expected = evaluate_samples(predictor.predict, samples, single_pass=True)
    assert expected.accuracy > 0
    for name in ("accuracy", "ned", "ink_error", "psnr", "ssim"):
        assert getattr(result.log.scores, name) == pytest.approx(getattr(expected, name), rel=0.01)


def test_best_validated_step_is_kept(store, dataset):
    settings = f"nano {FEW} train.validate_every=2 train.checkpoint_every=100 train.steps=8"
    settings += " train.keep_checkpoints=1 train.warmup=0 train.decay=0"
    settings += " plugins.callbacks=tests.training.plugins:offset_output extra.step=4"
    results = select_events(
        train_run(store, "run", load_short_recipe(settings, dataset)), ValidationResult
    )
    assert min(results, key=lambda result: result.log.loss).log.step == 4
    checkpoints = list_complete_checkpoints(Run.from_name(store, "run").checkpoint_directory)
    assert [checkpoint.step for checkpoint in checkpoints] == [8, 4]
    assert find_model(store, "run@best") == find_model(store, "run@4")


@pytest.mark.parametrize(("setting", "expected"), [("3", [6, 5, 4]), ("all", [6, 5, 4, 3, 2, 1])])
def test_keep_checkpoints_sets_how_many_stay(store, dataset, setting, expected):
    settings = f"nano train.checkpoint_every=1 train.keep_checkpoints={setting}"
    train_run(store, "run", load_short_recipe(settings, dataset))
    checkpoints = list_complete_checkpoints(Run.from_name(store, "run").checkpoint_directory)
    assert [checkpoint.step for checkpoint in checkpoints] == expected


def test_few_images_contribute_several_regions_each(store):
    dataset = write_dataset(store, singles=16, pairs=1)
    scenes = [replace(scene, labels=scene.labels * 3) for scene in generate_scenes("validation", 2)]
    shard = dataset.write_shard("validation", 0, map(serialize_sample, scenes))
    splits = dataset.manifest.splits | {"validation": [shard]}
    dataset.write_manifest(Manifest(origin={}, splits=splits))
    settings = "nano train.steps=1 train.validate_every=1 train.validation_samples=5"
    events = train_run(store, "run", load_short_recipe(settings, dataset))
    [result] = select_events(events, ValidationResult)
    first, second = (scene.labels[0].target_text for scene in scenes)
    assert [example.wanted for example in result.examples] == [first, second, first, second, first]
