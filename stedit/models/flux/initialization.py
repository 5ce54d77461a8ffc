"""Initial weights of a FLUX transformer.

Names follow diffusers. A LoRA weight has its layer's name plus `lora_A.weight` or `lora_B.weight`.
"""

import torch
from diffusers import FluxTransformer2DModel
from torch.nn.functional import pad

from stedit.models.flux.spec import INPUT_LAYER, FluxSpec
from stedit.models.state_dict import Weights


def pad_input_layer(model_spec: FluxSpec, base_weights: Weights) -> Weights:
    """Yield `base_weights`, with the input layer zero-padded for the prompt channels.

    The padded transformer computes the same output as the base model.
    """
    for name, tensor in base_weights:
        if name == f"{INPUT_LAYER}.weight":
            tensor = pad(tensor, (0, model_spec.prompt_channels))
        yield name, tensor


def init_adapters(model_spec: FluxSpec, seed: int) -> Weights:
    """Yield LoRA weights: a uniform A, shape (rank, inputs), and a zero B, (outputs, rank)."""
    generator = torch.Generator().manual_seed(seed)
    for name, (layer, rank) in model_spec.list_adapters().items():
        down = (
            2 * torch.rand(rank, layer.in_features, generator=generator) - 1
        ) / layer.in_features**0.5
        if name == INPUT_LAYER:
            # Pretraining disables the style prompt; enabling it must not change the output.
            down[:, layer.in_features - model_spec.prompt_channels // 2 :] = 0
        yield f"{name}.lora_A.weight", down
        yield f"{name}.lora_B.weight", torch.zeros(layer.out_features, rank)


def init_weights(model_spec: FluxSpec, seed: int) -> Weights:
    """Return weights for training from scratch, with which every block is the identity."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        weights = FluxTransformer2DModel(**model_spec.transformer.model_dump()).state_dict()
    for name, tensor in weights.items():
        if name.startswith("proj_out") or ("norm" in name and ".linear." in name):
            tensor.zero_()
    input_weight = weights[f"{INPUT_LAYER}.weight"]
    fill_config = model_spec.fill_config
    # A prompt that pretraining disables must not change the output when cooldown enables it.
    input_weight[:, fill_config.in_channels :] = 0
    # The noise and the mask's 256 near-identical channels would dominate the image early on.
    input_weight[:, : fill_config.packed_latent_channels] = 0
    input_weight[:, 2 * fill_config.packed_latent_channels : fill_config.in_channels] *= 0.25
    return iter(weights.items())
