"""The README.md of an exported model: a model card in Hugging Face's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from stedit.config.loader import flatten_settings
from stedit.config.model_schema import FluxFillConfig
from stedit.models.model_card import ModelCard
from stedit.reporting.study_report import Table
from stedit.runs.lineage import RunSource
from stedit.runs.provenance import Attempt, list_environment_changes
from stedit.runs.registry import RunRecord
from stedit.runs.results import EvaluationResult
from stedit.storage.hub import is_local_directory
from stedit.storage.license import License

_TEMPLATE_FILE = Path(__file__).parent / "hub_card.md.j2"
_TASK = "image-to-image"
_TRAIN_KEYS = {
    *("batch_size", "optimizer", "learning_rate", "warmup", "decay", "schedule", "betas"),
    *("weight_decay", "gradient_clip", "ema_decay", "precision", "workers", "zero_stage"),
}
"""An allowlist, because free sections such as `deepspeed` and `extra` may hold paths or secrets."""


@dataclass(frozen=True)
class TrainingFacts:
    """What the store records about the run that trained a model."""

    record: RunRecord
    step: int
    ancestors: Sequence[RunSource]
    attempts: list[Attempt]


def render_hub_card(
    name: str,
    card: ModelCard,
    base_license: License | None,
    results: Sequence[EvaluationResult],
    training: TrainingFacts | None,
    font_to_install: str | None,
) -> str:
    """Return the README.md of the model `name`, whose `card` has no local path."""
    base = card.model.base
    hub_base = base.partition("@")[0] if base and not is_local_directory(base) else None
    uses_lora = isinstance(card.model, FluxFillConfig) and card.model.lora_rank is not None
    tags = ["stedit", "scene-text-editing", "inpainting", card.family]
    if uses_lora:
        tags.append("lora")
    metadata = huggingface_hub.ModelCardData(
        library_name="stedit",
        pipeline_tag=_TASK,
        tags=tags,
        base_model=hub_base,
        license=base_license.identifier if base_license else None,
        license_name=base_license.name if base_license else None,
        license_link=base_license.link if base_license else None,
        model_name=name,
        eval_results=[entry for scores in results for entry in _convert_scores(scores)] or None,
    )
    if hub_base:
        metadata["base_model_relation"] = "adapter" if uses_lora else "finetune"
    tables = [_build_results_table(results)] if results else []
    tables.append(_build_settings_table("Model", _get_model_settings(card)))
    if training:
        tables.append(_build_settings_table("Training", _get_training_settings(training)))
        tables += _build_provenance_tables(training.attempts)
    hub_card = huggingface_hub.ModelCard.from_template(
        metadata,
        template_path=str(_TEMPLATE_FILE),
        name=name,
        base=base,
        hub_base=hub_base,
        base_license=base_license,
        font_to_install=font_to_install,
        tables=tables,
    )
    return f"{hub_card.content.rstrip()}\n"


def _convert_scores(scores: EvaluationResult) -> list[huggingface_hub.EvalResult]:
    return [
        huggingface_hub.EvalResult(
            task_type=_TASK,
            task_name="Scene text editing",
            dataset_type=scores.dataset,
            dataset_name=scores.dataset,
            dataset_config=scores.key,  # The hub merges the results that have equal dataset fields.
            dataset_split=scores.setup.split,
            metric_type=metric,
            metric_value=round(value, 4),
        )
        for metric, value in scores.get_metrics().items()
        if value is not None
    ]


def _build_results_table(results: Sequence[EvaluationResult]) -> Table:
    metrics = ("accuracy", "ned", "copy_rate", "ink_error", "style_match", "psnr", "ssim", "fid")
    rows = []
    for scores in results:
        cells = [
            None if getattr(scores, metric) is None else scores.format_with_interval(metric)
            for metric in metrics
        ]
        setup = scores.setup
        rows.append([scores.dataset, setup.split, setup.title, scores.samples, *cells])
    note = (
        "Brackets give 95% confidence intervals. Lower is better for copy_rate, ink_error and fid; "
        "higher is better for the others. Accuracy is measured by OCR."
    )
    columns = ["dataset", "split", "protocol", "regions", *metrics]
    return Table("results", "Results", columns, rows, note)


def _get_model_settings(card: ModelCard) -> dict[str, Any]:
    settings = card.model_dump(
        mode="json", include={"family", "objective", "precision", "inputs", "prompts", "sampler"}
    )
    return settings | {"base": card.model.base, "weights digest": card.digest}


def _get_training_settings(training: TrainingFacts) -> dict[str, Any]:
    record = training.record
    recipe = record.recipe
    lineage = [f"{source.relation} from {source.name}" for source in training.ancestors]
    return {
        "recipe": recipe.name,
        "phase": record.phase,
        "steps": f"{training.step} of {recipe.get_step_count(record.phase)}",
        "dataset": record.dataset,
        "lineage": ", which ".join(lineage) or None,
        "seed": recipe.seed,
        "train": recipe.train.model_dump(mode="json", include=_TRAIN_KEYS),
        "objective": recipe.get_phase_config(record.phase).objective.model_dump(mode="json"),
        "augment": recipe.augment.model_dump(exclude_defaults=True),
        "plug-ins": ", ".join(recipe.plugins.specs) or None,
    }


def _build_provenance_tables(attempts: list[Attempt]) -> list[Table]:
    tables: list[Table] = []
    for attempt in list_environment_changes(attempts):
        title = f"Provenance from step {attempt.start_step}" if tables else "Provenance"
        settings = {"date": attempt.time.date(), **attempt.environment.describe()}
        tables.append(_build_settings_table(title, settings))
    return tables


def _build_settings_table(title: str, settings: dict[str, Any]) -> Table:
    rows = [[key, str(value)] for key, value in flatten_settings(settings) if value is not None]
    return Table(title.lower(), title, ["key", "value"], rows)
