"""The sequential-language study."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from stedit.config.loader import DEFAULT_RECIPE, load_recipe
from stedit.config.schema import SYNTHETIC, Recipe
from stedit.data.ingest.pair_regeneration import fit_pairs_to_recipe
from stedit.errors import InputError
from stedit.imaging.text_rendering import check_drawable
from stedit.languages import LANGUAGES
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import open_store
from stedit.studies import sequential_languages
from stedit.studies.graph import get_study_name
from stedit.studies.language_data import create_language_subset, group_by_language, list_languages
from stedit.training.data_checks import check_data
from stedit.training.resolution import resolve_pretrain_spec
from stedit.training.run_identity import get_study_settings
from stedit.workflows.arguments import (
    DatasetLike,
    LanguageCodes,
    Overrides,
    RecipeLike,
    StoreLike,
    collect_overrides,
    parse_language_codes,
    resolve_recipe,
)
from stedit.workflows.defaults import LANGUAGE_TEST_SAMPLES
from stedit.workflows.session import open_ray_session
from stedit.workflows.study import StudyResult, finish_study


def run_language_study(
    recipe: RecipeLike = DEFAULT_RECIPE,
    *,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    order: LanguageCodes = None,
    start: LanguageCodes = None,
    drop: bool = False,
    paired: bool | None = None,
    samples: int = LANGUAGE_TEST_SAMPLES,
    protocol: Literal["replace", "reconstruct"] = "replace",
    perceptual: bool = False,
    name: str | None = None,
    parallel: int | None = None,
    store: StoreLike = None,
    address: str | None = None,
) -> StudyResult:
    """Train on languages sequentially, and evaluate all of them after every stage.

    A stage is one training run, which adds one language.
    `protocol`, `perceptual`, `name`, `parallel` and `address` are as for `run_ablation`.

    Args:
        order: The languages in training order. Defaults to those of the paper's 13 languages that
            are in the dataset.
        start: The languages to start from, or `all`. Each gives one rotation of `order`. Defaults
            to the first language.
        drop: Whether each stage trains only on its new language.
        paired: Whether to train on pairs with the style prompt. Defaults to True only for
            synthetic scenes.
        samples: The number of synthetic test scenes per language.

    Returns:
        The report's path, its tables, and `metrics` with each language's accuracy after each
        stage. A failed run is listed in `failed`, and stops only the stages that depend on it.

    Raises:
        InputError: A language is unknown, repeated or has no training text; `start` is not in
            `order`; `overrides` sets `data.languages` or `data.test`; or the settings, data or
            cluster allow no run.
    """
    store = open_store(store)
    override_list = collect_overrides(store, overrides)
    if any(override.startswith(("data.languages=", "data.test=")) for override in override_list):
        raise InputError("this study sets data.languages and data.test: use --order and --samples")
    resolved_recipe = resolve_recipe(store, recipe, override_list, dataset)
    evaluation_config = EvaluationConfig(
        protocol=protocol, inception="torchvision" if perceptual else None
    )
    codes = _parse_distinct_codes("--order", order) or list(LANGUAGES)
    start_codes = [] if start == "all" else _parse_distinct_codes("--start", start)
    if unknown_codes := [code for code in start_codes if code not in codes]:
        raise InputError(f"--start: {', '.join(unknown_codes)} is not in the order")
    resolved_recipe = _adapt_recipe(resolved_recipe, codes, paired, samples)
    split = resolved_recipe.pretrain.split
    check_data(store, resolved_recipe, "test")
    resolve_pretrain_spec(store, resolved_recipe, None)  # Raises if the base is missing.
    # The unseen-character test needs a font for Chinese.
    check_drawable("罕见", resolved_recipe.inputs.glyph_font, "zh")
    settings = get_study_settings(store, resolved_recipe)
    identity = [settings, resolved_recipe.data.dataset, codes, start, drop, samples]
    name = get_study_name("languages", name, *identity, evaluation_config.model_dump())

    with open_ray_session(store, address, "languages", many_runs=True):
        from stedit.distributed.cluster import map_distributed
        from stedit.distributed.dataset_writer import prepare_recipe_dataset
        from stedit.distributed.study_runner import run_study

        source_dataset = prepare_recipe_dataset(store, resolved_recipe)
        pairs_dataset = source_dataset
        if split == "pairs":
            pairs_dataset = fit_pairs_to_recipe(
                store, source_dataset, resolved_recipe, map_distributed
            )
        grouped_dataset = group_by_language(
            store, source_dataset, pairs_dataset, resolved_recipe, samples, map_distributed
        )
        present_codes = [code for code in codes if code in list_languages(grouped_dataset, split)]
        required_codes = start_codes
        if order or not present_codes:
            required_codes = [*codes, *start_codes]
        if missing_codes := [code for code in required_codes if code not in present_codes]:
            raise InputError(
                f"dataset {resolved_recipe.data.dataset} has no training text in "
                + ", ".join(missing_codes)
            )
        if start == "all":
            start_codes = present_codes
        elif not start_codes:
            start_codes = present_codes[:1]
        get_language_subset = partial(create_language_subset, grouped_dataset)
        design = sequential_languages.design_study(
            resolved_recipe, present_codes, get_language_subset, start_codes, drop
        )
        outcomes = run_study(store, name, design.study_runs, evaluation_config, parallel)
        metrics = sequential_languages.summarize_outcomes(design, outcomes)
        report = sequential_languages.build_report(name, design, outcomes, metrics)
        return finish_study(store, resolved_recipe, report, outcomes, metrics)


def _adapt_recipe(
    recipe: Recipe, codes: Sequence[str], paired: bool | None, test_sample_count: int
) -> Recipe:
    """Return the recipe that all stages share: the study's prompts, and scenes per language."""
    is_synthetic = recipe.data.dataset == SYNTHETIC
    if is_synthetic and recipe.data.words:
        raise InputError(f"recipe {recipe.name} generates only English words: pass --dataset")
    recipe = load_recipe(recipe, ["data.mixed=false"])  # Otherwise every stage includes English.
    if paired or (paired is None and is_synthetic):
        # Without a style prompt for the color, a model writes low-contrast text in any language.
        recipe = load_recipe(recipe, ["pretrain.paired=true", "pretrain.prompts.style=true"])
    if not is_synthetic:
        return recipe
    split_sizes = {"singles": 1, "pairs": 1, "test": test_sample_count}
    split_sizes[recipe.pretrain.split] = recipe.data.singles
    override_list = [f"data.{split}={size * len(codes)}" for split, size in split_sizes.items()]
    return load_recipe(recipe, [f"data.languages={','.join(codes)}", *override_list])


def _parse_distinct_codes(option: str, raw_codes: LanguageCodes) -> list[str]:
    codes = parse_language_codes(raw_codes)
    if len(set(codes)) < len(codes):
        raise InputError(f"{option} contains a duplicate language: {raw_codes}")
    return codes
