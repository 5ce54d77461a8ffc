"""Train, study and serve models that replace the text in a photo and keep its look.

Every name is imported on first use: torch, diffusers and Ray take seconds to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stedit.errors import InputError, RunError

if TYPE_CHECKING:
    from stedit.data.readers.plugin_records import ImageRecord, TextRegion
    from stedit.data.sample import Label, Sample, StyleImage
    from stedit.inference.edit_spec import Change
    from stedit.inference.editor import Editor
    from stedit.training.callbacks import StepEvent
    from stedit.training.losses import LossInputs
    from stedit.workflows.ablation import run_ablation
    from stedit.workflows.datasets import describe_dataset, list_datasets
    from stedit.workflows.delete import delete_items
    from stedit.workflows.edit import render_glyph
    from stedit.workflows.edit_batch import edit_batch
    from stedit.workflows.evaluate import evaluate_images, evaluate_model, export_tasks
    from stedit.workflows.export import export_model
    from stedit.workflows.languages import run_language_study
    from stedit.workflows.plan import estimate_resources
    from stedit.workflows.prepare import inspect_dataset, prepare_dataset
    from stedit.workflows.prune import prune_runs
    from stedit.workflows.rate import create_rating, tally_votes
    from stedit.workflows.runs import compare_runs, list_runs
    from stedit.workflows.serve import deploy_model, serve_model
    from stedit.workflows.show import describe_run
    from stedit.workflows.sweep import run_sweep
    from stedit.workflows.train import run_cooldown, run_pretraining, run_quickstart

__all__ = [
    "Change",
    "Editor",
    "ImageRecord",
    "InputError",
    "Label",
    "LossInputs",
    "RunError",
    "Sample",
    "StepEvent",
    "StyleImage",
    "TextRegion",
    "compare_runs",
    "create_rating",
    "delete_items",
    "deploy_model",
    "describe_dataset",
    "describe_run",
    "edit_batch",
    "estimate_resources",
    "evaluate_images",
    "evaluate_model",
    "export_model",
    "export_tasks",
    "inspect_dataset",
    "list_datasets",
    "list_runs",
    "prepare_dataset",
    "prune_runs",
    "render_glyph",
    "run_ablation",
    "run_cooldown",
    "run_language_study",
    "run_pretraining",
    "run_quickstart",
    "run_sweep",
    "serve_model",
    "tally_votes",
]

_EXPORTS = {
    "stedit.data.readers.plugin_records": ["ImageRecord", "TextRegion"],
    "stedit.data.sample": ["Label", "Sample", "StyleImage"],
    "stedit.training.callbacks": ["StepEvent"],
    "stedit.training.losses": ["LossInputs"],
    "stedit.inference.editor": ["Editor"],
    "stedit.inference.edit_spec": ["Change"],
    "stedit.workflows.ablation": ["run_ablation"],
    "stedit.workflows.datasets": ["describe_dataset", "list_datasets"],
    "stedit.workflows.delete": ["delete_items"],
    "stedit.workflows.edit": ["render_glyph"],
    "stedit.workflows.edit_batch": ["edit_batch"],
    "stedit.workflows.evaluate": ["evaluate_images", "evaluate_model", "export_tasks"],
    "stedit.workflows.export": ["export_model"],
    "stedit.workflows.languages": ["run_language_study"],
    "stedit.workflows.plan": ["estimate_resources"],
    "stedit.workflows.prepare": ["inspect_dataset", "prepare_dataset"],
    "stedit.workflows.prune": ["prune_runs"],
    "stedit.workflows.rate": ["create_rating", "tally_votes"],
    "stedit.workflows.runs": ["compare_runs", "list_runs"],
    "stedit.workflows.serve": ["deploy_model", "serve_model"],
    "stedit.workflows.show": ["describe_run"],
    "stedit.workflows.sweep": ["run_sweep"],
    "stedit.workflows.train": ["run_cooldown", "run_pretraining", "run_quickstart"],
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("stedit")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'stedit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
