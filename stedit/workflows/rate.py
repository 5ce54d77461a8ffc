"""Blind human comparison of two systems' edits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stedit.config.loader import DEFAULT_RECIPE, get_named_styles, load_recipe
from stedit.config.schema import Recipe
from stedit.errors import InputError
from stedit.evaluation.predictors import Baseline, ModelPredictor, Predictor
from stedit.models.model_lookup import find_model, get_model_name
from stedit.reporting.study_report import Table
from stedit.runs.results import BASELINE_NAMES, EvaluationConfig, ExampleEdit
from stedit.storage.path import StoragePath, open_store
from stedit.studies import human_evaluation
from stedit.training.data_checks import check_data
from stedit.training.resolution import read_model_recipe
from stedit.workflows.arguments import (
    DatasetLike,
    ModelLike,
    StoreLike,
    collect_overrides,
    format_model,
)
from stedit.workflows.defaults import RATING_SAMPLES
from stedit.workflows.session import open_ray_session


@dataclass(frozen=True)
class RatingPage:
    rating: str
    """The rating's name: it identifies the answer key in the store, and prefixes vote files."""
    page: Path


def create_rating(
    first: ModelLike,
    second: ModelLike,
    out: str | Path,
    *,
    samples: int = RATING_SAMPLES,
    dataset: DatasetLike = None,
    store: StoreLike = None,
    address: str | None = None,
) -> RatingPage:
    """Write an HTML page on which raters choose between two systems' edits, blind.

    Args:
        first: A model, or the baseline `overlay`.
        second: The system to compare with `first`, in the same form.
        out: The page's path. It must not exist.
        samples: The number of edits per question.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        The rating's name and the page's path.

    Raises:
        InputError: `out` exists, a model or the test data is missing, or no test text is
            supported by both models.
    """
    page_file = Path(out).expanduser()
    if page_file.exists():
        raise InputError(f"--out {page_file} exists: choose another path")
    store = open_store(store)
    names = (format_model(first), format_model(second))
    predictors = [_create_predictor(store, name) for name in names]
    recipes = [
        read_model_recipe(store, predictor.directory)
        for predictor in predictors
        if isinstance(predictor, ModelPredictor)
    ]
    # An instruction-conditioned model may support only its training alphabet, colors and fonts.
    narrowest_recipe = min(recipes, key=_rank_vocabulary, default=None)
    overrides = collect_overrides(store, None, dataset)
    recipe = load_recipe(narrowest_recipe or DEFAULT_RECIPE, overrides)
    check_data(store, recipe, "test")
    with open_ray_session(store, address, "rate"):
        edits = _collect_edits(store, recipe, predictors, samples)
    labels = _get_label(store, names[0]), _get_label(store, names[1])
    name, page = human_evaluation.publish_rating(store, labels, edits)
    StoragePath.parse(page_file).write_bytes(page)
    return RatingPage(name, page_file)


def tally_votes(files: Sequence[str | Path], *, store: StoreLike = None) -> Table:
    """Count the votes of one rating.

    Args:
        files: The vote files that the rating's page saved. If a rater has several, the one with
            the most votes is used.
        store: The store that was passed to `create_rating`.

    Returns:
        A table with one row per question: the vote counts, and the first system's margin in
        percentage points with its 95% confidence interval.

    Raises:
        InputError: `files` is empty, a file is not a valid vote file, the files belong to
            different ratings, or the rating is not in `store`.
    """
    if not files:
        raise InputError("files must contain at least one vote file")
    return human_evaluation.count_votes(open_store(store), list(map(Path, files)))


def _get_label(store: StoragePath, name: str) -> str:
    """Return `name`, or for the path of a model in `store` its RUN or RUN@STEP."""
    return get_model_name(store, find_model(store, name)) if "/" in name else name


def _create_predictor(store: StoragePath, name: str) -> Predictor:
    if name in BASELINE_NAMES:
        return Baseline(name)
    return ModelPredictor.from_directory(find_model(store, name))


def _rank_vocabulary(recipe: Recipe) -> int:
    """Return 0 for strings of a fixed alphabet, 1 for English words and 2 for any text."""
    if recipe.data.words is None:
        return 2
    return 1 if recipe.data.words.alphabet is None else 0


def _collect_edits(
    store: StoragePath, recipe: Recipe, predictors: Sequence[Predictor], sample_count: int
) -> dict[str, list[tuple[ExampleEdit, ExampleEdit]]]:
    """Return, for each protocol, both systems' edits of the texts that both can write."""
    from stedit.distributed.dataset_writer import prepare_split
    from stedit.distributed.evaluator import score_split

    dataset = prepare_split(store, recipe, "test")
    wait_minutes = recipe.train.wait_minutes
    model_specs = [
        predictor.card.model_spec
        for predictor in predictors
        if isinstance(predictor, ModelPredictor)
    ]

    def is_supported(text: str) -> bool:
        return not any(model_spec.get_unsupported_reason(text) for model_spec in model_specs)

    configs = [EvaluationConfig()]
    if len(model_specs) == 2:  # Under restyle, overlay's output is the ground truth.
        configs.append(EvaluationConfig(protocol="restyle", looks=get_named_styles(recipe)))
    edits: dict[str, list[tuple[ExampleEdit, ExampleEdit]]] = {}
    for config in configs:
        first_edits, second_edits = (
            score_split(predictor, dataset, config, wait_minutes, 1, sample_count).examples
            for predictor in predictors
        )
        pairs = zip(first_edits, second_edits, strict=True)
        edits[config.protocol] = [pair for pair in pairs if is_supported(pair[0].wanted)]
    if not edits["replace"]:
        raise InputError(
            f"none of the first {sample_count} texts of {dataset.name} is supported by both models"
        )
    return edits
