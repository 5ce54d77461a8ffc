"""Plug-ins and the built-in training options, on whole runs without Ray."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from stedit.config.loader import load_recipe
from stedit.config.plugins import load_plugin
from stedit.errors import InputError, RunError
from stedit.models.factory import create_initial_weights, read_model_weights
from stedit.models.model_lookup import find_model
from stedit.models.registry import get_model_spec
from stedit.runs.history import StepLog
from stedit.training.batches import read_examples
from stedit.training.loop import compute_learning_rate
from stedit.training.losses import compute_sample_losses
from stedit.training.resolution import resolve_pretrain_spec
from stedit.training.run_spec import create_sampler
from tests.support import create_engine
from tests.training import plugins
from tests.training.attempts import load_short_recipe, read_digest, select_events, train_run

pytestmark = pytest.mark.usefixtures("process_group")
EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGINS = "tests.training.plugins"


def test_example_plugins_train_and_log(store, dataset, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent)

    def train_example(name, settings=""):
        settings = f"{EXAMPLES / 'edge_loss.yaml'} extra.blur_probability=0 {settings}"
        return select_events(train_run(store, name, load_short_recipe(settings, dataset)), StepLog)

    logs = train_example("edges", "train.validate_every=6 train.validation_samples=2")
    assert all(list(log.loss_terms) == ["denoising", "compute_edge_loss"] for log in logs)
    assert all(log.loss == pytest.approx(sum(log.loss_terms.values())) for log in logs)
    assert all(log.gradient_norm > 0 and log.peak_memory_gib > 0.1 for log in logs)
    assert [list(log.plugin_metrics) for log in logs] == [[]] * 5 + [["noise_loss_ratio"]]
    train_example("weightless", "extra.edge_weight=0")
    train_example("blurred", "extra.edge_weight=0 extra.blur_probability=1")
    train_run(store, "plain", load_short_recipe("nano", dataset))
    assert read_digest(store, "weightless") == read_digest(store, "plain")
    assert len({read_digest(store, name) for name in ("edges", "blurred", "plain")}) == 3


@pytest.mark.parametrize("name", ["nano", pytest.param("paper", marks=pytest.mark.slow)])
def test_loss_plugin_gets_the_scene_as_pixels(store, dataset, base, name):
    plugins.recorded_inputs.clear()
    settings = f"{name} train.steps=1 plugins.losses={PLUGINS}:record_inputs"
    recipe = load_short_recipe(settings, dataset, base)
    train_run(store, "run", recipe)
    train_run(store, "plain", load_short_recipe(f"{name} train.steps=1", dataset, base))
    assert read_digest(store, "run") != read_digest(store, "plain")

    record = resolve_pretrain_spec(store, recipe, "run").run.read_record()
    sampler = create_sampler(dataset.list_row_groups("singles"), record)
    [examples] = read_examples(sampler, range(1), range(4), recipe, "pretrain")
    [inputs] = plugins.recorded_inputs
    masks = np.stack([example.conditioning.inpaint_mask for example in examples])
    assert np.array_equal(inputs.mask[:, 0], masks)
    targets = np.stack([example.target for example in examples]).transpose(0, 3, 1, 2) / 255
    assert inputs.predicted_pixels.shape == targets.shape
    if name == "nano":  # The miniature's VAE has random weights.
        assert np.abs(inputs.target_pixels.numpy() - targets).mean() < 0.03


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"losses={PLUGINS}:return_pixels", r"return_pixels must return .* got shape \[4, 3, 48"),
        (f"losses={PLUGINS}:read_missing_setting", r"KeyError: 'missing' \(at .*plugins.py"),
        (f"callbacks={PLUGINS}:return_text", "return_text must return None or a dict"),
    ],
)
def test_faulty_plugin_is_named(store, dataset, setting, message):
    with pytest.raises(RunError, match=message):
        train_run(store, "run", load_short_recipe(f"nano plugins.{setting}", dataset))


def test_changed_plugin_source_makes_a_new_run(store, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    recipe = load_recipe("nano", ["plugins.losses=my_loss:compute"])
    with pytest.raises(InputError, match=r"my_loss:compute.*PYTHONPATH"):
        resolve_pretrain_spec(store, recipe, None)

    def get_run_name(factor, weight):
        (tmp_path / "my_weight.py").write_text(f"WEIGHT = {weight}")
        source = f"from my_weight import WEIGHT\ncompute = lambda inputs: {factor} * WEIGHT"
        (tmp_path / "my_loss.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)  # Clears the import system's caches.
        load_plugin.cache_clear()
        for name in ("my_loss", "my_weight"):
            sys.modules.pop(name, None)
        return resolve_pretrain_spec(store, recipe, None).run.name

    names = [get_run_name(1, 1), get_run_name(2, 1), get_run_name(1, 2), get_run_name(1, 1)]
    assert len(set(names)) == 3 and names[0] == names[3]


def test_model_is_the_moving_average(store, dataset):
    settings = "nano train.steps=3 train.checkpoint_every=1 train.keep_checkpoints=all"
    recipe = load_short_recipe(settings, dataset)
    train_run(store, "plain", recipe)
    train_run(store, "averaged", load_recipe(recipe, ["train.ema_decay=0.15"]))
    expected = dict(create_initial_weights(get_model_spec(recipe.inputs, recipe.model), 0))
    for step, decay in enumerate([0.1, 0.15, 0.15], 1):
        for name, weight in read_model_weights(find_model(store, f"plain@{step}")):
            expected[name] = decay * expected[name] + (1 - decay) * weight
    actual = dict(read_model_weights(find_model(store, "averaged")))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_cosine_schedule_spans_the_decay():
    overrides = ["train.schedule=cosine", "train.warmup=0", "train.decay=0.6"]
    train = load_recipe("nano", [*overrides, "train.learning_rate=1"]).train
    rates = [compute_learning_rate(train, step, 100) for step in (0, 40, 60, 70, 80)]
    assert rates == pytest.approx([1, 1, 0.75, 0.5, 0.25])


def test_region_weight_favors_the_masked_tokens():
    recipe = load_recipe("nano", ["pretrain.objective.region_weight=3"])
    zeros = torch.zeros(2, 2, 1)
    batch = dict.fromkeys(["target", "noise", "latents", "text", "text_2"], zeros)
    batch |= {"t": torch.ones(2), "mask": torch.tensor([[[1], [0]], [[0], [1]]])}
    output = torch.tensor([[[1.0], [0.0]]] * 2)
    denoiser = create_engine(recipe).module
    losses = compute_sample_losses(lambda *_: output, batch, recipe.pretrain.objective, denoiser)
    assert losses.tolist() == [0.75, 0.25]


def test_deepspeed_settings_are_merged():
    engine = create_engine(
        load_recipe("nano", ["train.deepspeed.zero_optimization.reduce_bucket_size=5e4"])
    )
    assert engine.zero_reduce_bucket_size() == 50_000 and engine.zero_optimization_stage() == 2
    with pytest.raises(InputError, match=r"train\.deepspeed.*overlap_com"):
        create_engine(load_recipe("nano", ["train.deepspeed.zero_optimization.overlap_com=true"]))
    with pytest.raises(InputError, match=r"set train\.zero_stage instead"):
        load_recipe("nano", ["train.deepspeed={zero_optimization: {stage: 3}}"])


def test_extra_section_takes_any_key(tmp_path):
    file = tmp_path / "recipe.yaml"
    file.write_text("extra: {rate: 1e-4, name: soft, nested: {a: 1, b: [2]}}")
    recipe = load_recipe(str(file), ["extra.nested.a=true", "extra.name=7", "extra.new=null"])
    expected = {"rate": 1e-4, "name": 7, "nested": {"a": True, "b": [2]}, "new": None}
    assert recipe.extra == load_recipe(recipe).extra == expected
    assert load_recipe(recipe, ["extra=null"]).extra == {}
