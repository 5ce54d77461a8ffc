"""The DeepSpeed ZeRO engine around a denoiser: initialization, weight checks and export."""

import copy
import os
from collections import deque
from collections.abc import Callable, Mapping
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stedit.config.schema import TrainConfig
from stedit.errors import InputError
from stedit.estimation.memory import ZeroBufferSizes
from stedit.models.cuda_graphs import compile_blocks, is_compile_enabled
from stedit.models.factory import create_empty_denoiser, get_denoiser_class
from stedit.models.model_card import ModelCard, publish_model
from stedit.models.spec import ModelSpec
from stedit.models.state_dict import Weights, validate_weights
from stedit.storage.path import StoragePath
from stedit.training.ema import WeightAverage
from stedit.training.optimizers import create_optimizer
from stedit.training.weight_shards import Slices, gather_weights, get_weight_slices

type Engine = Any
"""A `deepspeed.DeepSpeedEngine`, which cannot be imported before the device is known.

`start_engine` adds the attributes `group_size`, and `ema`, a `WeightAverage` or None.
"""


TAG = "state"
"""DeepSpeed's checkpoint tag: the name of the subdirectory that holds the files."""


def start_engine(
    model_spec: ModelSpec,
    weights: Weights,
    train: TrainConfig,
    group_size: int | None = None,
    universal: bool = False,
) -> Engine:
    """Return an engine initialized with `weights`, which only rank 0 reads.

    Call it on every rank, once torch's process group exists. To load a checkpoint afterwards, pass
    its optimizer `group_size`, and whether it is in the `universal` format.
    """
    os.environ["DS_ACCELERATOR"] = train.device
    import deepspeed

    if train.device == "cpu":
        # Both this op and any optimizer of DeepSpeed's own would compile for minutes on first use.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # cuDNN's attention, torch's default on H100 and H200, gives FLUX wrong gradients.
    torch.backends.cuda.enable_cudnn_sdp(False)
    deepspeed.init_distributed()
    # Rank 0 may download for an hour here, and only torch's process group has that timeout.
    if dist.get_rank() == 0:
        prefetched = list(islice(weights, 1))
        weights = chain(prefetched, weights)
    else:
        weights = iter(())
    dist.barrier()
    buffers = ZeroBufferSizes.from_config(model_spec, train)
    config = _merge_settings(_build_deepspeed_config(train, buffers), train.deepspeed)
    config = _merge_settings(config, {"checkpoint": {"load_universal": universal}})
    _check_deepspeed_config(config)
    denoiser_class = get_denoiser_class(model_spec)
    if train.zero_stage == 3:
        # Each layer is sharded as soon as it is built, so no rank ever holds the whole model.
        with deepspeed.zero.Init(config_dict_or_path=config):
            denoiser = denoiser_class(model_spec)
    else:
        denoiser = create_empty_denoiser(model_spec, train.device, train.precision)
    _load_weights(denoiser.get_stored_parameters(), weights)
    if train.activation_checkpointing:
        denoiser.checkpoint_activations()
    # Without checkpointing, a compiled block would keep the weights that ZeRO-3 releases.
    if is_compile_enabled() and (train.zero_stage < 3 or train.activation_checkpointing):
        compile_blocks(denoiser.list_blocks())
        # ZeRO-3 then gathers a block's weights together, and puts no hooks inside it.
        for block in denoiser.list_blocks():
            deepspeed.utils.set_z3_leaf_module(block, True)
    group_size = group_size or buffers.group_size * train.workers
    optimizer = create_optimizer(denoiser, train, group_size)
    engine = deepspeed.initialize(model=denoiser, optimizer=optimizer, config=config)[0]
    engine.group_size = group_size
    reset_average(engine, train)
    return engine


def reset_average(engine: Engine, train: TrainConfig) -> None:
    """Set `engine.ema` to an average that starts at the current weights, or to None."""
    engine.ema = None  # Free the old average first.
    if train.ema_decay:
        engine.ema = WeightAverage(engine.module, train, engine.device)


def get_model_slices(engine: Engine) -> Slices:
    """Return this rank's slices of the run's model: the average if there is one."""
    return engine.ema.slices if engine.ema else get_weight_slices(engine.module)


def _merge_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested settings of `base` with those of `changes`."""
    merged = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_settings(merged[key], value) if is_section else value
    return merged


def _check_deepspeed_config(config: dict[str, Any]) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except (AssertionError, ValueError) as error:
        reason = " ".join(str(error).partition("For further information")[0].split())
        raise InputError(f"train.deepspeed: DeepSpeed rejects these settings: {reason}") from None


def _build_deepspeed_config(train: TrainConfig, buffers: ZeroBufferSizes) -> dict[str, Any]:
    zero_config: dict[str, Any] = {
        "stage": train.zero_stage,
        "overlap_comm": False,
        # A slower linear layer that saves no gathered weight. Checkpointing makes it redundant.
        "memory_efficient_linear": not train.activation_checkpointing,
        "reduce_bucket_size": buffers.bucket_size,
        "allgather_bucket_size": buffers.bucket_size + buffers.bucket_size % 2,
        "stage3_prefetch_bucket_size": buffers.max_live_parameters // 4,
        "stage3_param_persistence_threshold": buffers.persistence_threshold,
        "stage3_max_live_parameters": buffers.max_live_parameters,
        "stage3_max_reuse_distance": buffers.max_live_parameters,
    }
    offload_config = {"device": "cpu", "pin_memory": train.device == "cuda"}
    if train.offload != "none":
        zero_config["offload_optimizer"] = offload_config
    if train.offload == "all":
        zero_config["offload_param"] = offload_config
    return {
        "train_batch_size": train.batch_size,
        "train_micro_batch_size_per_gpu": train.effective_micro_batch_size,
        "gradient_clipping": train.gradient_clip,
        "bf16": {"enabled": train.precision == "bf16"},
        "zero_optimization": zero_config,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@torch.no_grad()
def _load_weights(parameters: dict[str, nn.Parameter], weights: Weights) -> None:
    """Copy `weights` from rank 0 into `parameters`, one tensor at a time.

    Below ZeRO stage 3, `deepspeed.initialize` later broadcasts them to the other ranks.
    """
    from deepspeed import zero

    is_rank_zero = dist.get_rank() == 0
    validated_weights = validate_weights(weights, parameters)
    while True:
        name, tensor = next(validated_weights, (None, None)) if is_rank_zero else (None, None)
        names = [name]
        dist.broadcast_object_list(names)
        if names[0] is None:
            return
        parameter = parameters[names[0]]
        with zero.GatheredParameters(parameter, modifier_rank=0):
            if tensor is not None:
                parameter.copy_(tensor)


def has_finite_weights(engine: Engine) -> bool:
    """Return whether all trainable weights are finite. Call it on every rank."""
    shards = (getattr(p, "ds_tensor", p) for p in engine.module.parameters() if p.requires_grad)
    is_nonfinite = (shard.isfinite().all().logical_not().to(engine.device) for shard in shards)
    nonfinite_count = torch.as_tensor(sum(is_nonfinite)).float()
    dist.all_reduce(nonfinite_count)
    return not nonfinite_count


def export_model(
    engine: Engine,
    card: ModelCard,
    directory: StoragePath,
    check_write: Callable[[], None] = lambda: None,
) -> None:
    """Gather `get_model_slices`, and write them from rank 0 to `directory`, file by file.

    Call it on every rank: each holds a shard of the weights. If rank 0 cannot write, every rank
    raises its `OSError`.
    """
    gathered = gather_weights(engine.module, get_model_slices(engine), engine.device)
    write_errors: list[OSError | None] = [None]
    if engine.global_rank == 0:
        cpu_weights = ((name, tensor.to("cpu", copy=True)) for name, tensor in gathered)
        try:
            publish_model(engine.module.serialize_files(cpu_weights), card, directory, check_write)
        except OSError as error:
            write_errors = [error]
    deque(gathered, maxlen=0)  # Every rank must take part in every remaining gather.
    dist.broadcast_object_list(write_errors)
    if write_errors[0] is not None:
        raise write_errors[0]
