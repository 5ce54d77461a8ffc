"""Evaluation of a model, a baseline or another system's images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack

from stedit.config.loader import DEFAULT_RECIPE, get_named_styles, load_recipe
from stedit.config.schema import Protocol, Recipe
from stedit.console import logger
from stedit.errors import InputError
from stedit.evaluation.export import export_evaluation_samples
from stedit.evaluation.predictors import Baseline, ImageDirectory, ModelPredictor, Predictor
from stedit.inference.edit_spec import Options, validate_fields
from stedit.models.model_card import read_card
from stedit.models.model_lookup import find_model
from stedit.models.registry import get_model_spec
from stedit.ocr.recognizers import Recognizers, parse_choices
from stedit.reporting.run_report import write_report
from stedit.runs.registry import BEST, Run
from stedit.runs.results import (
    BASELINE_NAMES,
    VALIDATION,
    EvaluationConfig,
    EvaluationResult,
    Inception,
)
from stedit.storage.path import StoragePath, open_directory, open_store
from stedit.training.data_checks import check_data, check_data_overrides
from stedit.training.resolution import read_model_recipe
from stedit.workflows.arguments import (
    DatasetLike,
    ModelLike,
    Overrides,
    PathLike,
    RecipeLike,
    StoreLike,
    collect_overrides,
    format_model,
)
from stedit.workflows.session import open_ray_session

_RECIPE_PREFIXES = ("data", "wandb", "model.base=", "train.wait_minutes=")
_SAMPLING_PREFIXES = ("sampler", "model.guidance=")


class EvaluationOptions(TypedDict, total=False):
    """The keyword arguments of `evaluate_model`, `evaluate_images` and `export_tasks`."""

    dataset: DatasetLike
    """Defaults to the recipe's dataset."""
    split: Literal["test", "validation", "train"]
    limit: int | None
    """The number of images: a fixed, stratified sample of the split. Defaults to all."""
    seed: int
    """The seed of a model's noise. It changes neither the images nor the target texts."""
    save_images: PathLike | None
    """A new directory or URI for the edited images, which `evaluate_images` can score again."""
    protocol: Protocol | None
    """Defaults to `replace`, or to `reconstruct` if `preset` is set."""
    preset: Literal["anytext"] | None
    single_pass: bool
    """Whether to edit as the paper does, instead of as `Editor.edit` does. `preset` implies it."""
    recognizers: Mapping[str, str] | Sequence[str] | None
    """The OCR recognizer spec for each script, or for `all`: {"thai": "tesseract:tha"}."""
    perceptual: bool
    """Whether to compute FID and LPIPS too."""
    inception: Inception | None
    """The Inception backbone for FID. Implies `perceptual`."""
    references: bool
    """Whether to evaluate the `copy` and `overlay` baselines too. Defaults to True."""
    recipe: RecipeLike | None
    """Defaults to the recipe that trained the model, or to `nano` without a model."""
    overrides: Overrides
    """Only `sampler.*`, `model.guidance`, `model.base`, `data.*`, `wandb.*` and
    `train.wait_minutes`."""
    store: StoreLike
    address: str | None


@dataclass(frozen=True)
class EvaluationReport:
    system: str
    """The model's directory, the baseline's name or the directory of images."""
    label: str
    scores: EvaluationResult
    references: dict[str, EvaluationResult]
    """The baselines' scores on the same samples."""
    report: StoragePath
    predictions: StoragePath
    """The Parquet file with one row per region."""
    saved_images: StoragePath | None = None
    """The directory of the edited images, if `save_images` was passed."""


def evaluate_model(
    model: ModelLike = BEST, **options: Unpack[EvaluationOptions]
) -> EvaluationReport:
    """Evaluate a model or a baseline, and store the scores. Repeat the call to resume.

    With `split="validation"` and no other setting, an eligible run is also compared with `best`
    again, and may replace it.

    Args:
        model: A model, or the baseline `copy` or `overlay`.
        **options: See `EvaluationOptions`.

    Returns:
        The scores, the baselines' scores on the same samples, and the output paths.

    Raises:
        InputError: The model, the data or a recognizer is missing, or `options` conflict.
        TypeError: `options` has an unknown key.
    """
    config = _build_config(options)
    store = open_store(options.get("store"))
    name = format_model(model)
    directory = None if name in BASELINE_NAMES else find_model(store, name)
    recipe, config = _resolve_recipe_and_config(store, directory, config, options)
    predictor = (
        _create_predictor(store, directory, recipe, options) if directory else Baseline(name)
    )
    with open_ray_session(store, options.get("address"), "evaluate"):
        return _evaluate_and_report(
            store, predictor, str(directory or name), recipe, config, options
        )


def evaluate_images(directory: PathLike, **options: Unpack[EvaluationOptions]) -> EvaluationReport:
    """Evaluate another system's output images for the tasks that `export_tasks` wrote.

    Args:
        directory: The directory or URI of the images, each named after its task (NAME.png).
        **options: See `EvaluationOptions`. Use the same data, protocol and limit as for the export.

    Returns:
        The scores, the baselines' scores on the same samples, and the output paths.

    Raises:
        InputError: `directory` is missing, has no task's image or has two images for one task;
            the data or a recognizer is missing; or `options` conflict.
        TypeError: `options` has an unknown key.
    """
    config = _build_config(options)
    _reject_save_images(options, "--images")
    store = open_store(options.get("store"))
    recipe, config = _resolve_recipe_and_config(store, None, config, options)
    predictor = ImageDirectory(StoragePath.parse(str(directory)))
    with open_ray_session(store, options.get("address"), "evaluate"):
        from stedit.distributed.nodes import check_shared_paths

        if predictor.directory.exists():
            check_shared_paths("--images", predictor.directory)
        return _evaluate_and_report(store, predictor, str(directory), recipe, config, options)


def export_tasks(directory: PathLike, **options: Unpack[EvaluationOptions]) -> int:
    """Write the evaluation tasks as images/, masks/ and edits.jsonl, for another system to run.

    Args:
        directory: The output directory or URI. It must be new or empty, or hold an interrupted
            export with the same settings.
        **options: See `EvaluationOptions`.

    Returns:
        The number of images written.

    Raises:
        InputError: `directory` has other contents, the data or a recognizer is missing, or
            `options` conflict.
        TypeError: `options` has an unknown key.
    """
    config = _build_config(options)
    _reject_save_images(options, "--export")
    store = open_store(options.get("store"))
    recipe, config = _resolve_recipe_and_config(store, None, config, options)
    destination = open_directory(str(directory), "--export")
    with open_ray_session(store, options.get("address"), "evaluate"):
        from stedit.distributed.dataset_writer import prepare_split

        dataset = prepare_split(store, recipe, config.split)
        return export_evaluation_samples(dataset, config, destination)


def _build_config(options: EvaluationOptions) -> EvaluationConfig:
    if unknown_names := options.keys() - EvaluationOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
    preset = options.get("preset")
    protocol = options.get("protocol")
    if preset and protocol not in (None, "reconstruct"):
        raise InputError(
            f"--preset anytext requires --protocol reconstruct: remove --protocol {protocol}"
        )
    recognizers = options.get("recognizers") or ()
    if isinstance(recognizers, Mapping):
        recognizers = [f"{script}={spec}" for script, spec in recognizers.items()]
    split = options.get("split", "test")
    default_inception: Inception | None = "torchvision" if options.get("perceptual") else None
    default_protocol: Protocol = "reconstruct" if preset else "replace"
    limit = validate_fields(EvaluationConfig, {"limit": options.get("limit")}).limit
    config = EvaluationConfig(
        limit=limit,
        split="singles" if split == "train" else split,
        protocol=protocol or default_protocol,
        preset=preset,
        single_pass=options.get("single_pass", False) and not preset,
        recognisers=parse_choices(recognizers),
        inception=options.get("inception") or default_inception,
    )
    Recognizers(config.recognisers)  # Raises if a recognizer cannot be loaded.
    return config


def _reject_save_images(options: EvaluationOptions, option_name: str) -> None:
    if options.get("save_images") is not None:
        raise InputError(f"{option_name} edits no images: remove --save-images")


def _get_sampling_overrides(store: StoragePath, options: EvaluationOptions) -> list[str]:
    overrides = collect_overrides(store, options.get("overrides"))
    return [override for override in overrides if override.startswith(_SAMPLING_PREFIXES)]


def _create_predictor(
    store: StoragePath, directory: StoragePath, recipe: Recipe, options: EvaluationOptions
) -> ModelPredictor:
    """Return the model in `directory`, with `recipe`'s base and the requested sampling and seed."""
    card = read_card(directory)
    if recipe.model.base is not None:
        get_model_spec(recipe.inputs, recipe.model).check_base(trained=True)
        card = card.with_base(recipe.model.base)
    if overrides := _get_sampling_overrides(store, options):
        # Start from the model's own settings: `recipe` may be another one, to select the data.
        card = card.with_sampling(load_recipe(read_model_recipe(store, directory), overrides))
    seed = validate_fields(Options, {"seed": options.get("seed") or 0}).seed
    return ModelPredictor(directory, card, seed)


def _resolve_recipe_and_config(
    store: StoragePath,
    model: StoragePath | None,
    config: EvaluationConfig,
    options: EvaluationOptions,
) -> tuple[Recipe, EvaluationConfig]:
    """Return the recipe that selects the data, and `config` with its styles for `restyle`."""
    overrides = collect_overrides(store, options.get("overrides"), options.get("dataset"))
    for override in overrides:
        if not override.startswith(_RECIPE_PREFIXES + _SAMPLING_PREFIXES) or "=" not in override:
            raise InputError(
                f"{override!r}: evaluate accepts only sampler.*, model.guidance, model.base, "
                "data.*, wandb.* and train.wait_minutes; to use your own files, run "
                "`stedit prepare --test PATH` and pass --dataset"
            )
    sampling_overrides = _get_sampling_overrides(store, options)
    if model is None and sampling_overrides:
        raise InputError(
            f"{sampling_overrides[0]!r} applies only to a model, not to a baseline, --images or "
            "--export: remove it"
        )
    if model is None and options.get("seed"):
        logger.warning(f"--seed {options['seed']} has no effect: it only seeds a model's noise.")
    overrides = [override for override in overrides if override not in sampling_overrides]
    default_recipe = read_model_recipe(store, model) if model else DEFAULT_RECIPE
    requested_recipe = options.get("recipe")
    recipe = load_recipe(str(requested_recipe) if requested_recipe else default_recipe, overrides)
    check_data_overrides(store, recipe, overrides, is_training=False)
    check_data(store, recipe, config.split)
    if config.protocol == "restyle":
        config = config.model_copy(update={"looks": get_named_styles(recipe)})
    return recipe, config


def _evaluate_and_report(
    store: StoragePath,
    predictor: Predictor,
    description: str,
    recipe: Recipe,
    config: EvaluationConfig,
    options: EvaluationOptions,
) -> EvaluationReport:
    from stedit.distributed.evaluator import (
        GroundTruthOcrCache,
        evaluate_baselines,
        evaluate_predictor,
        get_result_store,
    )
    from stedit.distributed.promotion import promote_if_better

    ocr_cache: GroundTruthOcrCache = {}
    save_images = options.get("save_images")
    image_directory = open_directory(str(save_images), "--save-images") if save_images else None
    scores = evaluate_predictor(
        store,
        predictor,
        recipe,
        config,
        ocr_cache=ocr_cache,
        image_directory=image_directory,
        keep_parts=True,
    )
    baseline_scores = {}
    if options.get("references", True) and not isinstance(predictor, Baseline):
        baseline_scores = evaluate_baselines(store, recipe, scores, ocr_cache)
    result_store = get_result_store(store, predictor)
    write_report(store, result_store)
    if (
        config == VALIDATION
        and isinstance(result_store, Run)
        and scores.sampling == result_store.get_default_sampling()
        and result_store.read_record().competes
    ):
        promote_if_better(store, result_store)
    # Delete them last, so that an interruption during the baselines repeats no edit.
    result_store.delete_parts(scores)
    if isinstance(predictor, ImageDirectory):
        label = predictor.directory.name
    else:
        label = result_store.get_label(scores)
    return EvaluationReport(
        system=description,
        label=label,
        scores=scores,
        references=baseline_scores,
        report=result_store.report,
        predictions=result_store.get_predictions_file(scores),
        saved_images=image_directory,
    )
