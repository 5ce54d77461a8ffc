"""Validation of datasets and data settings, before any cluster starts."""

from collections.abc import Sequence
from random import Random

from stedit.config.schema import SYNTHETIC, Recipe, Split
from stedit.console import logger
from stedit.data.shards import Dataset
from stedit.data.synthetic.generation import generate_split_sample
from stedit.data.synthetic.words import sample_word
from stedit.errors import InputError
from stedit.imaging.text_rendering import check_drawable
from stedit.models.spec import ModelSpec
from stedit.storage.path import StoragePath

_GENERATOR_KEYS = ("data.singles", "data.pairs", "data.languages", "data.words")
_MISSING_SPLIT_MESSAGES: dict[Split, str] = {
    "singles": "no training images: prepare it with a source that is not passed as --test",
    "pairs": "no training pairs: prepare it with --make-pairs, or use --dataset synthetic",
    "validation": "too few images for a validation split: use --split test or train",
    "test": "no test images: use --split train, or prepare it with --test or --holdout",
}


def check_data(store: StoragePath, recipe: Recipe, split: Split) -> None:
    """Raise `InputError` if a font, the dataset or its `split` is missing."""
    synthetic = recipe.data.dataset == SYNTHETIC
    for language in recipe.data.languages if synthetic else ["en"]:
        word = sample_word(Random(0), "test", 12, language=language)
        check_drawable(word, recipe.inputs.glyph_font, language)
    if words := recipe.data.words:
        for font in words.looks.fonts:
            check_drawable(words.alphabet or "Word", font, "en")
    if synthetic and not getattr(recipe.data, split):
        raise InputError(
            f"this command needs synthetic {split}, but data.{split} is 0: increase it"
        )
    if not synthetic and not Dataset.find(store, recipe.data.dataset).count_rows(split):
        raise InputError(f"dataset {recipe.data.dataset} has {_MISSING_SPLIT_MESSAGES[split]}")


def check_texts_supported(
    store: StoragePath, recipe: Recipe, split: Split, model_spec: ModelSpec
) -> None:
    """Raise `InputError` if the model cannot render most texts in a sample of `split`.

    Also raise if `data.words` exceeds the model's limits. Warn if only some texts are unsupported:
    those samples are trained unconditionally.
    """
    if recipe.data.dataset == SYNTHETIC:
        words = recipe.data.words
        scenes = (generate_split_sample(recipe, split, index) for index in range(8))
        texts = [label.target_text for scene in scenes for label in scene.labels]
        if words:
            for letter in words.alphabet or "a":
                if reason := model_spec.get_unsupported_reason(letter * words.longest):
                    raise InputError(f"data.words is incompatible with the model: {reason}")
    else:
        groups = Dataset.find(store, recipe.data.dataset).list_row_groups(split)
        rows = (
            row for group in groups[:: len(groups) // 8 + 1] for row in group.read_rows("labels")
        )
        texts = [label["target_text"] for row in rows for label in row["labels"]]
    reasons = list(filter(None, map(model_spec.get_unsupported_reason, texts)))
    if len(reasons) > len(texts) / 2:
        raise InputError(
            f"the model cannot render most texts in dataset {recipe.data.dataset}: {reasons[0]}"
        )
    if reasons:
        logger.warning(
            f"{len(reasons) / len(texts):.0%} of the texts are unsupported, so their samples are "
            f"trained without text conditioning: {reasons[0]}"
        )


def find_unused_data_keys(
    recipe: Recipe, keys: Sequence[str], is_training: bool = True
) -> list[str]:
    """Return those of `keys` that affect only synthetic scenes which a real dataset replaces.

    With `data.mixed`, a training command (`is_training`) uses synthetic training scenes too.
    """
    unused = (
        ("data.test",) if is_training and recipe.data.mixed else ("data.test", *_GENERATOR_KEYS)
    )
    # `data.words.looks` also sets the styles that `restyle` asks for, on any dataset.
    return [
        key for key in keys if key.startswith(unused) and not key.startswith("data.words.looks")
    ]


def check_data_overrides(
    store: StoragePath, recipe: Recipe, overrides: Sequence[str], is_training: bool = True
) -> None:
    """Raise `InputError` if a `data.*` override has no effect on the prepared dataset."""
    if recipe.data.dataset == SYNTHETIC:
        return
    dataset = Dataset.find(store, recipe.data.dataset)
    keys = [override.partition("=")[0] for override in overrides]
    unused_keys = find_unused_data_keys(recipe, keys, is_training)
    if "data.validation" in keys and dataset.count_rows("validation") > recipe.data.validation:
        unused_keys.append("data.validation")
    generates_scenes = is_training and (recipe.data.mixed or not dataset.count_rows("validation"))
    prepared_seed = dataset.manifest.origin.get("seed", recipe.data.seed)
    if "data.seed" in keys and not generates_scenes and prepared_seed != recipe.data.seed:
        unused_keys.append("data.seed")
    if unused_keys:
        raise InputError(
            f"{unused_keys[0]} has no effect on the prepared dataset {dataset.name}, whose splits "
            "are fixed. Remove it, prepare the dataset again (see --holdout and --make-pairs), or "
            "pass --dataset synthetic"
        )
