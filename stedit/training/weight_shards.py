"""Each rank's slice of every trainable weight, in one layout for all ZeRO stages.

A weight is flattened and cut into `world_size` equal parts, of which the last may be short or
empty. The slices of all ranks therefore concatenate to the weight at any worker count.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stedit.models.denoiser import Denoiser
from stedit.models.state_dict import Weights, get_tensor_shape

type Slices = dict[str, Tensor]
"""One rank's slices, by stored parameter name."""


def get_slice_range(element_count: int) -> slice:
    """Return this rank's range of a flattened weight with `element_count` elements."""
    size = math.ceil(element_count / dist.get_world_size())
    start = min(dist.get_rank() * size, element_count)
    return slice(start, min(start + size, element_count))


def get_weight_slices(denoiser: Denoiser) -> Slices:
    """Return this rank's slices of the current weights. They may share the weights' memory."""
    slices = {}
    for name, parameter in denoiser.get_trainable_parameters().items():
        element_range = get_slice_range(get_tensor_shape(parameter).numel())
        if hasattr(parameter, "ds_tensor"):  # ZeRO-3 stores the same slice, with padding.
            slices[name] = parameter.ds_tensor.detach()[: element_range.stop - element_range.start]
        else:
            slices[name] = parameter.detach().flatten()[element_range]
    return slices


def gather_weights(
    denoiser: Denoiser, slices: Mapping[str, Tensor], device: torch.device
) -> Weights:
    """Yield each whole weight in its parameter's dtype. Every rank must consume all of them."""
    for name, parameter in denoiser.get_trainable_parameters().items():
        yield name, _gather_weight(parameter, slices[name], device)


@contextmanager
def swap_weights(
    denoiser: Denoiser, slices: Mapping[str, Tensor], device: torch.device
) -> Iterator[None]:
    """Give `denoiser` the weights of `slices` within the context. Enter it on every rank."""
    backup = copy_to_cpu(get_weight_slices(denoiser))
    _set_weights(denoiser, slices, device)
    yield  # An error ends training, and a collective operation would hang on the other ranks.
    _set_weights(denoiser, backup, device)


def copy_to_cpu(slices: Mapping[str, Tensor]) -> Slices:
    return {name: tensor.to("cpu", copy=True) for name, tensor in slices.items()}


def _gather_weight(parameter: nn.Parameter, rank_slice: Tensor, device: torch.device) -> Tensor:
    shape = get_tensor_shape(parameter)
    world_size = dist.get_world_size()
    padded = torch.zeros(
        math.ceil(shape.numel() / world_size), dtype=parameter.dtype, device=device
    )
    padded[: len(rank_slice)] = rank_slice
    gathered = padded.new_empty(world_size * len(padded))
    dist.all_gather(list(gathered.chunk(world_size)), padded)
    return gathered[: shape.numel()].view(shape)


@torch.no_grad()
def _set_weights(denoiser: Denoiser, slices: Mapping[str, Tensor], device: torch.device) -> None:
    from deepspeed import zero

    parameters = denoiser.get_trainable_parameters()
    for name, weight in gather_weights(denoiser, slices, device):
        with zero.GatheredParameters(parameters[name], modifier_rank=0):
            parameters[name].copy_(weight)
