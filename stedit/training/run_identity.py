"""The identity of a run: exactly the settings and the data that determine its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from stedit.config.plugins import compute_plugin_digest
from stedit.config.schema import SYNTHETIC, Phase, PhaseConfig, Recipe, Split
from stedit.data.shards import Dataset
from stedit.data.synthetic.scenes import GENERATOR_VERSION
from stedit.models.registry import get_model_spec
from stedit.runs.registry import RunRecord
from stedit.storage.path import StoragePath
from stedit.storage.record import compute_hash

RECIPE_SPLITS: tuple[Split, ...] = ("singles", "pairs", "validation")
"""The splits that a recipe uses for training and validation."""
# These change how a run is executed, not what it learns.
_EXECUTION_KEYS = {
    *("workers", "micro_batch_size", "zero_stage", "activation_checkpointing", "offload"),
    *("encoder_gpus", "wait_minutes", "checkpoint_every", "log_every"),
    *("keep_checkpoints", "validate_every", "validation_samples"),
}
_OPTIONAL_SETTINGS: dict[str, Any] = {
    "train.schedule": "linear",
    "train.ema_decay": None,
    "train.deepspeed": {},
    "pretrain.objective.region_weight": 1,
    "cooldown.objective.region_weight": 1,
    "augment": {"color": 0, "geometry": 0},
    "plugins": {"losses": [], "augmentations": [], "callbacks": []},
    "extra": {},
}
"""The values at which a setting is left out of a hash, so that runs stored without it match."""


def compute_data_digest(store: StoragePath, recipe: Recipe, splits: Sequence[Split]) -> str:
    """Return a hash of the content of `splits`; a dataset's name can be reused for other images."""
    generator = f"generator {GENERATOR_VERSION}"
    if recipe.data.dataset == SYNTHETIC:
        return generator
    dataset = Dataset.find(store, recipe.data.dataset)
    fingerprints = [dataset.compute_fingerprint(split) for split in splits]
    return compute_hash([*fingerprints, generator] if recipe.data.mixed else fingerprints)


def get_run_identity(
    phase: Phase,
    recipe: Recipe,
    parent_digest: str | None,
    data_digest: str,
    plugin_digests: Mapping[str, str],
) -> dict[str, Any]:
    """Return everything that determines the weights. `recipe` must be sized in steps."""
    phase_config = recipe.get_phase_config(phase)
    identity = recipe.model_dump(
        mode="json",
        include={"seed", "inputs", "model", "train", "augment", "plugins", "extra"},
        exclude={"train": {*_EXECUTION_KEYS, "device", "steps"}},
    )
    identity["model"] = get_model_spec(recipe.inputs, recipe.model).dump_training_settings()
    if recipe.data.uses_synthetic:
        generator_keys = {"seed", "languages", "words", phase_config.split}
        identity["data"] = recipe.data.model_dump(mode="json", include=generator_keys)
    identity[phase] = _dump_phase_config(phase_config) | {"steps": recipe.get_step_count(phase)}
    if plugin_digests:
        identity["plugin_source"] = dict(plugin_digests)
    return _drop_optional_settings(identity) | {"start": parent_digest, "data_digest": data_digest}


def get_stored_identity(record: RunRecord) -> dict[str, Any]:
    """Return the identity of the run of `record`, without importing its plug-ins."""
    return get_run_identity(
        record.phase, record.recipe, record.parent_digest, record.data_digest, record.plugin_digests
    )


def get_study_settings(store: StoragePath, recipe: Recipe) -> dict[str, Any]:
    """Return the settings that identify a study: `recipe` without its execution settings."""
    unused: dict[str, Any] = {"name": True, "wandb": True, "train": _EXECUTION_KEYS}
    if recipe.data.dataset != SYNTHETIC:
        unused["data"] = {"dataset"} if recipe.data.mixed else True
    unused["model"] = get_model_spec(recipe.inputs, recipe.model).get_redundant_keys()
    data_digest = compute_data_digest(store, recipe, RECIPE_SPLITS)
    settings = _drop_optional_settings(recipe.model_dump(mode="json", exclude=unused))
    if plugin_digests := compute_plugin_digests(recipe):
        settings["plugin_source"] = plugin_digests
    return settings | {"data_digest": data_digest}


def compute_plugin_digests(recipe: Recipe) -> dict[str, str]:
    """Import the plug-ins of `recipe`, and return a hash of each one's source, by spec."""
    return {spec: compute_plugin_digest(spec) for spec in recipe.plugins.specs}


def _drop_optional_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `settings` without those that have their value in `_OPTIONAL_SETTINGS`."""
    return {
        key: _drop_optional_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in settings.items()
        if _OPTIONAL_SETTINGS.get(f"{prefix}{key}", ...) != value
    }


def _dump_phase_config(phase_config: PhaseConfig) -> dict[str, Any]:
    """Return `phase_config` as a dict, without `epochs` and unused objective parameters."""
    unused = set()
    if phase_config.objective.time == "uniform":
        unused |= {"time_mean", "time_std"}
    if phase_config.objective.kind != "bridge":
        unused.add("path_noise")
    return phase_config.model_dump(exclude={"epochs": True, "objective": unused})
