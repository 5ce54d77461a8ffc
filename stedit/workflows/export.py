"""Export of a model to a directory, with a model card in Hugging Face's format."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import JsonValue, RootModel

from stedit.config.model_schema import PretrainedConfig
from stedit.console import logger
from stedit.errors import InputError
from stedit.models.model_card import ModelCard, publish_model, read_card, read_files
from stedit.models.model_lookup import find_model
from stedit.reporting.hub_card import TrainingFacts, render_hub_card
from stedit.runs.lineage import list_ancestors
from stedit.runs.outside_systems import get_model_results
from stedit.runs.provenance import read_attempts
from stedit.runs.registry import (
    MODEL_CARD,
    Run,
    find_model_run,
    find_model_step,
    read_run_records,
)
from stedit.runs.results import EvaluationResult, ResultStore
from stedit.storage.hub import get_portable_name, is_local_directory
from stedit.storage.license import License, find_license
from stedit.storage.path import StoragePath, compute_checksum, open_directory, open_store
from stedit.workflows.arguments import ModelLike, PathLike, StoreLike, format_model

_README = "README.md"


@dataclass(frozen=True)
class ExportedModel:
    name: str
    """RUN or RUN@STEP; for a model from outside the store, `model-` and a hash of its weights."""
    model: StoragePath
    """The directory of the export."""
    card: StoragePath
    """Its README.md."""
    base: str | None
    """The base model's name in the export. None for a model trained from scratch."""
    license: str | None
    """The base model's license, if it is known."""
    size_bytes: int


def export_model(
    model: ModelLike, directory: PathLike, *, base: str | None = None, store: StoreLike = None
) -> ExportedModel:
    """Copy a model to `directory`, with a README.md for the Hugging Face hub and no local path.

    Args:
        model: `best`, a run's name, RUN@STEP, a model's path or URI, or a training result.
        directory: A directory or s3:// URI that is new or empty, apart from hidden entries such
            as `.git`. Repeat the call to complete an interrupted export.
        base: The hub name of the base model, if the model was trained from a local copy of it.

    Returns:
        The export's paths, size, base and license. Other workflows accept it as `model`.

    Raises:
        InputError: The model is missing or corrupt, `directory` has other content, or `base` is
            not a hub name or does not apply to the model.
    """
    store = open_store(store)
    destination = open_directory(directory, "export directory")
    source = find_model(store, format_model(model))
    stored_card = read_card(source)
    card = _remove_local_paths(stored_card, base)
    base_license = _find_base_license(stored_card, card)

    run_step = find_model_step(store, source)
    run = run_step.run if run_step else find_model_run(store, source)
    external_results = get_model_results(store, stored_card.digest)
    result_store: ResultStore = run_step or run or external_results
    training = (
        _read_training_facts(store, run, run_step.step if run_step else None) if run else None
    )
    font = card.inputs.glyph_font
    readme = render_hub_card(
        result_store.name,
        card,
        base_license,
        _list_results(result_store, card),
        training,
        font_to_install=None if font == stored_card.inputs.glyph_font else font,
    ).encode()

    configs = _read_portable_configs(source, stored_card)
    checksums = {name: compute_checksum(data) for name, data in configs.items()}
    card = card.model_copy(update={"files": card.files | checksums})
    _check_destination(destination, card, readme)
    files = ((name, configs.get(name, data)) for name, data in read_files(source))
    publish_model(files, card, destination)
    (destination / _README).write_bytes(readme)
    file_sizes = destination.list_file_sizes()
    return ExportedModel(
        name=result_store.name,
        model=destination,
        card=destination / _README,
        base=card.model.base,
        license=(base_license.name or base_license.identifier) if base_license else None,
        size_bytes=sum(file_sizes[name] for name in (*card.files, MODEL_CARD, _README)),
    )


def _remove_local_paths(card: ModelCard, hub_base: str | None) -> ModelCard:
    """Return `card` with names in place of the paths of its base model and its glyph font."""
    if hub_base is not None and is_local_directory(hub_base):
        raise InputError(
            f"base must be a hub name such as black-forest-labs/FLUX.1-Fill-dev, not {hub_base!r}"
        )
    model_config = card.model
    if isinstance(model_config, PretrainedConfig):
        base_name = hub_base or get_portable_name(model_config.base)
        model_config = model_config.model_copy(update={"base": base_name})
        if is_local_directory(base_name):
            logger.warning(
                f"The base model is a local directory, so the export names it {base_name!r} and "
                "loading needs --base. If it is on the hub, export with --base HUB_NAME."
            )
    elif hub_base is not None:
        raise InputError(f"base={hub_base!r} is invalid: this model was trained from scratch")

    font = Path(card.inputs.glyph_font).name
    font = re.sub(r"(?i)\.(ttf|otf|ttc)(?=#\d+$|$)", "", font)
    if font != card.inputs.glyph_font:
        logger.warning(f"The glyph font is a local file: install {font} where the export is used.")
    inputs = card.inputs.model_copy(update={"glyph_font": font})
    return card.model_copy(update={"model": model_config, "inputs": inputs})


def _read_portable_configs(source: StoragePath, card: ModelCard) -> dict[str, bytes]:
    """Return each config.json that has the path from which diffusers loaded it, without that."""
    configs = {}
    for name in card.files:
        if name.endswith("/config.json"):
            config = (source / name).read_record(RootModel[dict[str, JsonValue]]).root
            if config.pop("_name_or_path", None):
                configs[name] = json.dumps(config, indent=2).encode()
    return configs


def _find_base_license(stored_card: ModelCard, exported_card: ModelCard) -> License | None:
    if stored_card.model.base is None:
        return None
    for base in dict.fromkeys([stored_card.model.base, exported_card.model.base]):
        if base and (base_license := find_license(base)):
            return base_license
    logger.warning(f"The base model's licence is unknown: add it to {_README} before publishing.")
    return None


def _read_training_facts(store: StoragePath, run: Run, step: int | None) -> TrainingFacts:
    records, _ = read_run_records(store)
    record = run.read_record()
    if step is None:
        step = record.recipe.get_step_count(record.phase)
    attempts = [attempt for attempt in read_attempts(run) if attempt.start_step < step]
    return TrainingFacts(record, step, list_ancestors(run, records), attempts)


def _list_results(result_store: ResultStore, card: ModelCard) -> list[EvaluationResult]:
    """Return the stored scores that were measured with the sampling settings of `card`."""
    default_sampling = result_store.get_default_sampling() or card.sampling_settings
    return [
        evaluation.scores
        for evaluation in result_store.list_evaluations()
        if (evaluation.scores.sampling or default_sampling) == card.sampling_settings
    ]


def _check_destination(destination: StoragePath, card: ModelCard, readme: bytes) -> None:
    """Raise `InputError` if `destination` has a visible entry that this export does not write."""
    checksums = card.files | {
        _README: compute_checksum(readme),
        MODEL_CARD: compute_checksum(card.model_dump_json(indent=1).encode()),
    }
    subdirectories = {str(parent) for name in checksums for parent in PurePosixPath(name).parents}
    pending = destination.list_children()
    while pending:
        entry = pending.pop()
        name = entry.uri.removeprefix(f"{destination}/")
        if entry.name.startswith("."):
            continue
        is_file = entry.is_file()
        if name in subdirectories and not is_file:
            pending += entry.list_children()
        elif not (
            is_file and name in checksums and _compute_file_checksum(entry) == checksums[name]
        ):
            raise InputError(
                f"export directory {destination} has other content ({name}): pass a new or empty "
                "directory"
            )


def _compute_file_checksum(file: StoragePath) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
