"""Construction of denoisers and frozen encoders from a `ModelSpec`, which itself needs no torch.

A family's modules are imported on first use: diffusers takes seconds to import, and transformers
is optional.
"""

import torch
from safetensors.torch import load

from stedit.config.model_schema import (
    DiffSteInpaintingConfig,
    DiffSteScratchConfig,
    FluxFillConfig,
    FluxScratchConfig,
)
from stedit.config.schema import Precision
from stedit.models.denoiser import Denoiser
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.model_card import read_files
from stedit.models.spec import ModelSpec
from stedit.models.state_dict import Weights, validate_weights
from stedit.storage.path import StoragePath


def get_denoiser_class(model_spec: ModelSpec) -> type[Denoiser]:
    match model_spec.model:
        case FluxScratchConfig() | FluxFillConfig():
            from stedit.models.flux.denoiser import FluxDenoiser

            return FluxDenoiser
        case DiffSteScratchConfig():
            from stedit.models.diffste.denoiser import FromScratchDenoiser

            return FromScratchDenoiser
        case DiffSteInpaintingConfig():
            from stedit.models.diffste.denoiser import InpaintingDenoiser

            return InpaintingDenoiser


def load_frozen_encoders(
    model_spec: ModelSpec, device: str, precision: Precision
) -> FrozenEncoders:
    """Return the codec and text encoders. Only pretrained ones use `device` and `precision`."""
    model = model_spec.model
    match model:
        case FluxScratchConfig():
            from stedit.models.flux import fixed_encoders

            return fixed_encoders.get_fixed_encoders(model)
        case FluxFillConfig():
            from stedit.models.flux import pretrained_encoders

            return pretrained_encoders.PretrainedEncoders(model, device, precision)
        case DiffSteScratchConfig():
            from stedit.models.diffste import encoders

            return encoders.get_fixed_encoders(model)
        case DiffSteInpaintingConfig():
            from stedit.models.diffste import encoders

            return encoders.PretrainedEncoders(model, model_spec.text_tokens, device, precision)


def create_initial_weights(model_spec: ModelSpec, seed: int) -> Weights:
    """Yield the weights at step 0 of pretraining. Nothing is read until iteration starts."""
    yield from get_denoiser_class(model_spec).create_initial_weights(model_spec, seed)


def read_stored_weights(model_spec: ModelSpec, directory: StoragePath) -> Weights:
    """Yield all weights of the trained model in `directory`, including a LoRA's base weights."""
    stored_weights = read_model_weights(directory)
    return get_denoiser_class(model_spec).restore_weights(model_spec, stored_weights)


def read_model_weights(directory: StoragePath) -> Weights:
    """Yield the tensors stored in the model `directory`, without those of its base model."""
    for name, data in read_files(directory):
        if name.endswith(".safetensors"):
            yield from load(data).items()


def create_empty_denoiser(model_spec: ModelSpec, device: str, precision: Precision) -> Denoiser:
    """Return a denoiser with uninitialized weights on `device`."""
    return get_denoiser_class(model_spec).create_empty(model_spec, device, precision)


@torch.no_grad()
def load_denoiser(
    model_spec: ModelSpec, weights: Weights, device: str, precision: Precision
) -> Denoiser:
    denoiser = create_empty_denoiser(model_spec, device, precision)
    parameters = denoiser.get_stored_parameters()
    for name, tensor in validate_weights(weights, parameters):
        parameters[name].copy_(tensor)
    return denoiser
