"""Weights as a stream of named tensors, so that a 12B model is never in memory twice."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from stedit.config.schema import Precision
from stedit.errors import InputError
from stedit.storage.hub import fetch_base, list_weight_files

type Weights = Iterator[tuple[str, Tensor]]
type Files = Iterator[tuple[str, bytes]]

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
MAX_SHARD_BYTES = 1 << 30
_WEIGHTS_FILE_STEM = "diffusion_pytorch_model"


def read_base_weights(base: str, component: str) -> Weights:
    for file in list_weight_files(fetch_base(base, [component]) / component):
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                yield name, tensors.get_tensor(name)


def get_tensor_shape(parameter: nn.Parameter) -> torch.Size:
    """Return the full shape of `parameter`, which ZeRO-3 leaves empty between uses."""
    return getattr(parameter, "ds_shape", parameter.shape)


def validate_weights(weights: Weights, parameters: Mapping[str, nn.Parameter]) -> Weights:
    """Yield `weights`; raise `InputError` unless they match `parameters` in names and shapes."""
    expected_shapes = {name: get_tensor_shape(parameter) for name, parameter in parameters.items()}
    for name, tensor in weights:
        expected_shape = expected_shapes.pop(name, None)
        if expected_shape != tensor.shape:
            expected = (
                "does not exist" if expected_shape is None else f"has shape {list(expected_shape)}"
            )
            raise InputError(
                f"the denoiser's weights do not match its config: {name} has shape "
                f"{list(tensor.shape)} in the file, but {expected} in the model"
            )
        yield name, tensor
    if expected_shapes:
        raise InputError(
            f"the denoiser's files are missing weights, such as {min(expected_shapes)}"
        )


def group_by_size[Key](sizes: Mapping[Key, int], limit: int) -> list[list[Key]]:
    """Group consecutive keys up to a total size of `limit`. A larger key gets its own group."""
    groups: list[list[Key]] = []
    remaining = -1
    for key, size in sizes.items():
        if size > remaining:
            groups.append([])
            remaining = limit
        groups[-1].append(key)
        remaining -= size
    return groups


def serialize_weights(weights: Weights) -> bytes:
    """Serialize `weights` in the safetensors format."""
    return save(dict(weights), {"format": "pt"})


def serialize_diffusers_component(
    component: str, config: str, parameters: Mapping[str, nn.Parameter], weights: Weights
) -> Files:
    """Lazily yield the config, weight shards and shard index of a diffusers `component`.

    It consumes one item of `weights` for each of `parameters`, and leaves the rest.
    """
    yield f"{component}/config.json", config.encode()
    sizes = {name: get_tensor_shape(p).numel() * p.element_size() for name, p in parameters.items()}
    shards = split_state_dict_into_shards_factory(
        sizes,
        # An oversized tensor would be moved to an earlier shard, out of the order of `weights`.
        get_storage_size=lambda size: min(size, MAX_SHARD_BYTES),
        filename_pattern=_WEIGHTS_FILE_STEM + "{suffix}.safetensors",
        max_shard_size=MAX_SHARD_BYTES,
    )
    for filename, names in shards.filename_to_tensors.items():
        yield f"{component}/{filename}", serialize_weights(islice(weights, len(names)))
    if shards.is_sharded:
        metadata = {"total_size": sum(sizes.values())}
        index = {"metadata": metadata, "weight_map": shards.tensor_to_filename}
        yield f"{component}/{_WEIGHTS_FILE_STEM}.safetensors.index.json", json.dumps(index).encode()
