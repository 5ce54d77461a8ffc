"""Tests that training teaches the model to render text and to preserve style."""

from functools import partial

import pytest

from stedit.config.loader import load_recipe
from stedit.evaluation.model_editing import edit_samples
from stedit.inference.editor import Editor
from stedit.models.factory import create_initial_weights
from stedit.models.model_card import ModelCard
from stedit.training.engine import export_model
from tests.support import create_engine, evaluate_samples, generate_scenes, train_phase


def compute_metrics(editor, protocol="replace"):
    return evaluate_samples(
        partial(edit_samples, editor), generate_scenes("test", 64), protocol=protocol
    ).get_metrics()


def test_untrained_model_has_zero_accuracy(editor):
    untrained = Editor(editor.card, create_initial_weights(editor.card.model_spec, 0))
    assert compute_metrics(untrained)["accuracy"] == 0


def test_pretraining_writes_unseen_words_and_cooldown_adds_the_style(models, editor):
    before = compute_metrics(Editor.load(models["pretrain"]))
    after = compute_metrics(editor)
    assert before["accuracy"] >= 0.7 and after["accuracy"] >= 0.9
    assert after["copy_rate"] == 0
    assert after["ink_error"] <= before["ink_error"] / 3


def test_reconstruct_targets_the_source_text(editor):
    scores = compute_metrics(editor, "reconstruct")
    assert scores["accuracy"] == scores["copy_rate"] >= 0.85


@pytest.mark.slow
def test_bridge_learns_to_edit_from_the_source(models, dataset, store):
    recipe = load_recipe("nano", ["cooldown.objective.kind=bridge", "train.steps=150"])
    engine = create_engine(recipe, models["pretrain"])
    train_phase(engine, dataset, recipe, "cooldown")
    export_model(engine, ModelCard.from_recipe(recipe, "cooldown"), store)
    scores = compute_metrics(Editor.load(store))
    assert scores["accuracy"] >= 0.8 and scores["copy_rate"] == 0 and scores["ink_error"] < 45
