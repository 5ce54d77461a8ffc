"""Pretraining, cooldown, and the quickstart that runs both."""

from contextlib import nullcontext
from dataclasses import dataclass

from stedit.config.loader import DEFAULT_RECIPE
from stedit.console import logger
from stedit.evaluation.predictors import ModelPredictor
from stedit.runs.provenance import warn_if_code_differs
from stedit.runs.results import EvaluationConfig, EvaluationResult
from stedit.storage.path import StoragePath, open_store
from stedit.training.data_checks import check_data
from stedit.training.resolution import (
    check_run_phase,
    resolve_cooldown_spec,
    resolve_pretrain_spec,
    resolve_spec_from_model,
)
from stedit.training.run_spec import RunSpec
from stedit.workflows.arguments import (
    DatasetLike,
    ModelLike,
    Overrides,
    RecipeLike,
    StoreLike,
    collect_overrides,
    format_model,
    resolve_recipe,
)
from stedit.workflows.session import open_ray_session


@dataclass(frozen=True)
class TrainingResult:
    run: str
    model: StoragePath
    report: StoragePath
    steps: int
    resumed_from: int
    """The step from which this call trained. It equals `steps` if the run had finished."""
    validation: EvaluationResult
    is_last_phase: bool
    """False after the pretraining of a recipe that has a cooldown."""


@dataclass(frozen=True)
class QuickstartResult:
    run: str
    model: StoragePath
    report: StoragePath
    scores: EvaluationResult
    """The final model's scores on the test split."""
    scores_before_cooldown: EvaluationResult | None


def run_pretraining(
    recipe: RecipeLike | None = None,
    *,
    model: ModelLike | None = None,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    name: str | None = None,
    fresh_optimizer: bool = False,
    store: StoreLike = None,
    address: str | None = None,
) -> TrainingResult:
    """Train a model to render text, on single images. Repeat the call to resume.

    Args:
        recipe: Defaults to the recipe that trained `model`, or to `nano` without one.
        model: The model to start from. RUN@STEP of a pretraining run is continued from that step,
            with its optimizer state and data position. Any other model gives only its weights.
        name: The run's name. Defaults to a hash of the settings that determine the weights.
        fresh_optimizer: Whether to reset the optimizer state when branching, or when resuming
            with different workers.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        The run's name, the paths of its model and report, and its validation scores.

    Raises:
        InputError: The settings, the data or the cluster do not allow the run.
        RunError: Training fails.
    """
    store = open_store(store)
    if model is None:
        resolved_recipe = resolve_recipe(store, recipe or DEFAULT_RECIPE, overrides, dataset)
        spec = resolve_pretrain_spec(store, resolved_recipe, name, fresh_optimizer)
    else:
        override_list = collect_overrides(store, overrides, dataset)
        recipe_name = None if recipe is None else str(recipe)
        spec = resolve_spec_from_model(
            store,
            "pretrain",
            recipe_name,
            override_list,
            name,
            format_model(model),
            fresh_optimizer,
        )
    return _train_run(store, spec, address)


def run_cooldown(
    model: ModelLike | None = None,
    *,
    recipe: RecipeLike | None = None,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    name: str | None = None,
    fresh_optimizer: bool = False,
    store: StoreLike = None,
    address: str | None = None,
) -> TrainingResult:
    """Train a pretrained model on pairs to preserve text style. Repeat the call to resume.

    `name`, `fresh_optimizer` and `address` are as for `run_pretraining`.

    Args:
        model: The model to start from. Defaults to the store's latest pretraining run. RUN@STEP
            of a cooldown is continued from that step, with its optimizer state and data position.
        recipe: Defaults to the recipe that trained `model`.

    Returns:
        The run's name, the paths of its model and report, and its validation scores.

    Raises:
        InputError: `model` is missing, or the settings, data or cluster do not allow the run.
        RunError: Training fails.
    """
    store = open_store(store)
    override_list = collect_overrides(store, overrides, dataset)
    parent_model = None if model is None else format_model(model)
    recipe_name = None if recipe is None else str(recipe)
    spec = resolve_cooldown_spec(
        store, recipe_name, override_list, name, parent_model, fresh_optimizer
    )
    return _train_run(store, spec, address)


def run_quickstart(
    recipe: RecipeLike = DEFAULT_RECIPE,
    *,
    dataset: DatasetLike = None,
    overrides: Overrides = None,
    name: str | None = None,
    store: StoreLike = None,
    address: str | None = None,
) -> QuickstartResult:
    """Run each phase of `recipe`, and evaluate the model on the test split after each.

    Args:
        name: The last run's name. A pretraining run before it is named NAME-pretrain.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        The last run's name, model, report and test scores, and the test scores before the
        cooldown (None if the recipe has no cooldown).

    Raises:
        InputError: The settings, the data or the cluster do not allow a run.
        RunError: Training fails.
    """
    store = open_store(store)
    resolved_recipe = resolve_recipe(store, recipe, overrides, dataset)
    last_phase = resolved_recipe.phases[-1]
    check_run_phase(store, name, last_phase)
    for split in (resolved_recipe.get_phase_config(last_phase).split, "test"):
        check_data(store, resolved_recipe, split)
    pretraining_name = f"{name}-pretrain" if name and resolved_recipe.cooldown else name
    spec = resolve_pretrain_spec(store, resolved_recipe, pretraining_name)
    with open_ray_session(store, address, "quickstart"):
        from stedit.distributed.evaluator import GroundTruthOcrCache, evaluate_predictor
        from stedit.distributed.trainer import fit_run

        ocr_cache: GroundTruthOcrCache = {}

        def evaluate_on_test_split(model: StoragePath) -> EvaluationResult:
            predictor = ModelPredictor.from_directory(model)
            return evaluate_predictor(
                store, predictor, resolved_recipe, EvaluationConfig(), ocr_cache=ocr_cache
            )

        model = fit_run(store, spec).model
        scores = evaluate_on_test_split(model)
        pretraining_scores = None
        if resolved_recipe.cooldown:
            pretraining_scores = scores
            spec = resolve_cooldown_spec(store, resolved_recipe, (), name, spec.run.name)
            model = fit_run(store, spec).model
            scores = evaluate_on_test_split(model)
    return QuickstartResult(spec.run.name, model, spec.run.report, scores, pretraining_scores)


def _train_run(store: StoragePath, spec: RunSpec, address: str | None) -> TrainingResult:
    """Run `spec`. Start a Ray cluster only if training, validation or comparison remains."""
    run = spec.run
    steps = spec.recipe.get_step_count(spec.phase)
    resumed_from = steps
    model = run.model_directory
    scores = None
    if spec.branch:
        logger.info(f"Branching from {spec.branch.source.name} to step {steps}.")
    elif spec.parent:
        logger.info(f"Starting from the weights in {spec.parent}")
    if run.is_finished():
        logger.info(f"Run {run.name} is finished already; choose another --name to repeat it.")
        warn_if_code_differs(run)
        record = run.read_record()
        if record.competes and spec.has_same_evaluation(record):
            scores = run.read_validation_result()
    if scores is None:
        branch = spec.get_pending_branch()
        with (
            branch.find_checkpoint().reserve_files() if branch else nullcontext(),
            open_ray_session(store, address, spec.phase),
        ):
            from stedit.distributed.trainer import fit_run

            resumed_from, model, scores = fit_run(store, spec)
    is_last_phase = spec.phase == spec.recipe.phases[-1]
    return TrainingResult(run.name, model, run.report, steps, resumed_from, scores, is_last_phase)
