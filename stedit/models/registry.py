"""The mapping from a model family to its `ModelSpec` class."""

from stedit.config.model_schema import Family, Model
from stedit.config.schema import InputsConfig
from stedit.models.diffste.spec import DiffSteSpec
from stedit.models.flux.spec import FluxSpec
from stedit.models.spec import ModelSpec

_FAMILIES: dict[Family, type[FluxSpec | DiffSteSpec]] = {
    "flux": FluxSpec,
    "diffste": DiffSteSpec,
}


def get_model_spec(inputs: InputsConfig, model: Model) -> ModelSpec:
    return _FAMILIES[model.family](inputs, model)  # type: ignore[arg-type]
