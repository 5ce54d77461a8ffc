import pytest

from stedit.config.loader import format_recipe_file, load_recipe
from stedit.errors import InputError


def test_overrides_change_only_their_keys():
    recipe = load_recipe("nano", ["train.learning_rate=3e-4", "inputs.margin=[4, 2]"])
    assert (recipe.train.learning_rate, recipe.inputs.margin) == (3e-4, (4, 2))
    assert recipe.model == load_recipe().model


def test_train_steps_applies_to_both_phases():
    recipe = load_recipe("nano", ["train.steps=7"])
    assert recipe.get_step_count("pretrain") == recipe.get_step_count("cooldown") == 7


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "did you mean 'train.steps'"),
        ("train.lr=1", "did you mean 'train.learning_rate'"),
        ("workers=2", "did you mean 'train.workers'"),
        ("train.steps", "expected key=value"),
        ("train.steps=0", "greater than 0"),
        ("train.steps=true", "train.steps"),
        ("train.learning_rate=.nan", "finite"),
        ("train.zero_stage=4", "1, 2 or 3"),
        ("train.workers=3", "batch_size=16 must be a multiple of workers=3"),
        ("inputs.width=100", "multiple of 16"),
        ("pretrain.objective.kind=bridge", "needs paired=true"),
    ],
)
def test_invalid_override_raises_with_reason(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("nano", [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipe_file_extends_nano_in_any_encoding(tmp_path, encoding):
    file = tmp_path / "mine.yaml"
    file.write_text("train:\n  workers: 2\nseed: 5\n", encoding, newline="\r\n")
    expected = load_recipe("nano", ["train.workers=2", "seed=6", "name=mine"])
    assert load_recipe(str(file), ["seed=6"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "mine.yaml, line 2: duplicate key 'seed'"),
        ("train: [", "mine.yaml, line 1"),
        ("- seed", "must be a YAML mapping"),
        ("base: giant", "base 'giant'"),
        ("train: {step: 1}", "mine.yaml: unknown key 'train.step'"),
        ("train: &loop {steps: *loop}", "mine.yaml"),
    ],
)
def test_invalid_recipe_file_error_names_location(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "mine.yaml"))


def test_data_words_override_round_trips_through_recipe_file(tmp_path):
    words = load_recipe("diffste-nano", ["data.words.alphabet=null"]).data.words
    assert words.alphabet is None
    for name, value in [("diffste-nano", None), ("nano", words)]:
        recipe = load_recipe(name, [f"data.words={value.model_dump_json() if value else 'null'}"])
        (file := tmp_path / f"{name}.yaml").write_text(format_recipe_file(recipe, "Changed."))
        assert recipe.data.words == load_recipe(str(file)).data.words == value


@pytest.mark.parametrize(("workers", "rows"), [(1, 8), (4, 6), (8, 6), (16, 3)])
def test_micro_batch_size_divides_local_batch_within_limit(workers, rows):
    recipe = load_recipe("paper", ["train.batch_size=48", f"train.workers={workers}"])
    assert recipe.train.effective_micro_batch_size == rows
