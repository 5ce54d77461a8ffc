"""Training and scoring of a sweep's trials, and promotion of the best trial.

A trial trains up to a rung, releases its workers, and is then scored. A stopped trial therefore
holds no resources, and scoring can use the GPUs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from stedit.config.schema import Recipe
from stedit.data.shards import Dataset
from stedit.distributed.evaluator import get_validation_scores, score_split
from stedit.distributed.placement import get_max_concurrent_runs
from stedit.distributed.promotion import promote_if_better
from stedit.distributed.trainer import evaluate_at_step, fit_run
from stedit.errors import InputError
from stedit.evaluation.predictors import ModelPredictor
from stedit.languages import detect_script
from stedit.models.model_card import copy_model, read_card
from stedit.ocr.recognizers import Recognizers
from stedit.reporting.run_report import write_report
from stedit.runs.provenance import read_attempts, save_attempts
from stedit.runs.registry import Run, StudyMembership, find_model_run
from stedit.runs.results import VALIDATION, Evaluation, ExampleEdit, MetricValues
from stedit.storage.path import StoragePath
from stedit.studies.graph import get_study_directory
from stedit.studies.search_space import (
    PRETRAINING_KEYS,
    Sweep,
    SweepState,
    Trial,
    Values,
    apply_overrides,
)
from stedit.training.resolution import resolve_cooldown_spec, resolve_pretrain_spec
from stedit.training.run_spec import RunSpec


@dataclass(frozen=True)
class SweepContext:
    """The settings and operations that all trials of one sweep share."""

    store: StoragePath
    study: str
    sweep: Sweep
    recipe: Recipe
    start_model: StoragePath | None
    """The model to sample from or to cool down. If None, a cooldown sweep pretrains one."""
    validation_data: Dataset
    """The validation data of every trial, regardless of its training data."""
    cluster_fraction: float = 1
    """The fraction of the cluster that each trial may use."""

    def iterate_rung_metrics(self, values: Values) -> Iterator[tuple[str | None, MetricValues]]:
        """Yield the run name and validation metrics at each rung of the trial with `values`.

        Training advances only as the iterator is consumed. A sampling trial has no run name.
        """
        recipe = apply_overrides(self.recipe, values)
        if self.sweep.phase == "sampling":
            assert self.start_model is not None
            predictor = self._create_predictor(self.start_model, recipe)
            yield None, self._evaluate_model(predictor, recipe).scores
            return
        spec = self.resolve_run_spec(values)
        *rung_steps, final_step = self.sweep.get_rung_steps(spec.recipe.get_step_count(spec.phase))
        for step in (*rung_steps, final_step):
            if step < final_step:
                metrics: MetricValues = evaluate_at_step(
                    self.store, spec, step, self.validation_data, self.cluster_fraction
                )
            else:
                model = fit_run(self.store, spec, self.cluster_fraction).model
                metrics = self._get_validation_scores(spec.run, model, recipe)
            yield spec.run.name, metrics

    def get_max_concurrent_trials(self, requested_count: int | None) -> int:
        """Return how many trials can run concurrently, up to `requested_count`."""
        if self.sweep.phase == "sampling":
            return 1  # Scoring is already distributed over the cluster.
        study_directory = get_study_directory(self.store, self.study)
        return get_max_concurrent_runs(self.recipe, study_directory, requested_count)

    def get_example_edits(
        self, state: SweepState, best_run: Run | None
    ) -> dict[str, list[ExampleEdit]]:
        """Return the example edits of each fully trained trial, by title.

        If no trial has a run, as in a sampling sweep, return those of `best_run`.
        """
        key = VALIDATION.compute_key(self.validation_data.compute_fingerprint("validation"))
        evaluations = {}
        for number, trial in enumerate(state.trials, 1):
            if trial.run:
                run = Run.from_name(self.store, trial.run)
                sampling = apply_overrides(self.recipe, trial.values).sampling_settings
                evaluations[f"trial {number}"] = run.read_evaluation(key, sampling)
        if not evaluations and best_run:
            evaluations["best"] = best_run.read_evaluation(key)
        return {
            title: evaluation.examples for title, evaluation in evaluations.items() if evaluation
        }

    def resolve_run_spec(self, values: Values) -> RunSpec:
        """Return the run spec for `values`, first pretraining a cooldown's parent if needed."""
        recipe = apply_overrides(self.recipe, values)
        membership = StudyMembership(study=self.study, title="trial", labels=values)
        if self.sweep.phase == "pretrain":
            return resolve_pretrain_spec(self.store, recipe, None).with_membership(membership)
        parent = self.start_model
        if parent is None:
            pretrain_values = {
                key: value for key, value in values.items() if key.startswith(PRETRAINING_KEYS)
            }
            pretrain_recipe = apply_overrides(self.recipe, pretrain_values)
            pretrain_spec = resolve_pretrain_spec(self.store, pretrain_recipe, None)
            pretrain_spec = pretrain_spec.with_membership(
                StudyMembership(study=self.study, title="start", labels=pretrain_values)
            )
            fit_run(self.store, pretrain_spec, self.cluster_fraction)
            parent = pretrain_spec.run.model_directory
        return resolve_cooldown_spec(self.store, recipe, (), None, str(parent)).with_membership(
            membership
        )

    def promote_best_trial(self, best_trial: Trial) -> Run:
        """Return a run with `best_trial`'s weights and sampling settings, eligible for `best`."""
        recipe = apply_overrides(self.recipe, best_trial.values)
        run = Run.from_name(self.store, best_trial.run) if best_trial.run else None
        if run is None or run.get_default_sampling() != recipe.sampling_settings:
            source = run.model_directory if run else self.start_model
            assert source is not None
            run = self._create_sampling_run(source, recipe)
        if not run.read_record().competes:
            promote_if_better(self.store, run)
        return run

    def check_measurable(self) -> None:
        """Raise `InputError` if no recognizer supports any script of the validation set."""
        groups = self.validation_data.list_row_groups("validation")
        labels = (
            label
            for group in groups
            for row in group.read_rows("labels")
            for label in row["labels"]
        )
        scripts = sorted({detect_script(label["target_text"]) for label in labels})
        if not any(map(Recognizers().get_recognizer, scripts)):
            raise InputError(
                f"trials are ranked by accuracy, but no recogniser reads the {', '.join(scripts)} "
                f"text of {self.validation_data.name}: install Tesseract with `make languages`"
            )

    def _create_predictor(self, source: StoragePath, recipe: Recipe) -> ModelPredictor:
        """Return a predictor for the model at `source`, with `recipe`'s sampling settings."""
        card = read_card(source).with_sampling(recipe)
        return ModelPredictor(source, card.with_base(recipe.model.base))

    def _create_sampling_run(self, source: StoragePath, recipe: Recipe) -> Run:
        """Return a run with the weights of `source` and `recipe`'s sampling settings."""
        model = self._create_predictor(source, recipe)
        card = model.card
        source_run = find_model_run(self.store, model.directory)
        assert source_run is not None
        run = Run.from_name(self.store, f"sampling-{card.identity}")
        if not run.is_finished():
            record = source_run.read_record()
            recipe_changes = {"sampler": card.sampler, "model": card.model}
            changes = {
                "recipe": record.recipe.model_copy(update=recipe_changes),
                "member": StudyMembership(study=self.study, title="winner", labels={}),
                "competes": False,
                "sampled_from": source_run.format_location(model.directory),
                "validation_set": self.validation_data.compute_fingerprint("validation"),
                "started": datetime.now(UTC),
                "finished": None,
            }
            record = record.model_copy(update=changes)
            run.save_record(record)
            copy_model(model.directory, card, run.model_directory)
            run.save_history(source_run.read_history())
            save_attempts(run, read_attempts(source_run))
            self._get_validation_scores(run, run.model_directory, recipe)
            write_report(self.store, run)
            run.save_record(record.model_copy(update={"finished": datetime.now(UTC)}))
        return run

    def _get_validation_scores(self, run: Run, model: StoragePath, recipe: Recipe) -> MetricValues:
        wait_minutes = recipe.train.wait_minutes
        predictor = ModelPredictor.from_directory(model)
        return get_validation_scores(
            run, predictor, self.validation_data, wait_minutes, self.cluster_fraction
        )

    def _evaluate_model(self, model: ModelPredictor, recipe: Recipe) -> Evaluation:
        return score_split(
            model,
            self.validation_data,
            VALIDATION,
            recipe.train.wait_minutes,
            self.cluster_fraction,
        )
