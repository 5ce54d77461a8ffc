"""Memory estimates, in bytes. `benchmarks.full_size` checks them against real runs."""

import math
from typing import NamedTuple

from stedit.config.schema import Precision, TrainConfig
from stedit.models.spec import ModelSpec

GIB = 1 << 30
BYTES: dict[Precision, int] = {"fp32": 4, "bf16": 2}
_OPTIMIZER_STATE_BYTES = {"adamw": 8.0, "muon": 8.0, "adamw8bit": 2 + 8 / 256}
_INFERENCE_BATCH_TOKENS = 8192
# Assumed, not measured: the overhead of a process's CUDA context and NCCL, and of fragmentation.
_CUDA_PROCESS_BYTES = 1.5 * GIB
_FRAGMENTATION_FRACTION = 0.1
_HOST_PROCESS_BYTES = {"cuda": 3 * GIB, "cpu": GIB // 2}


class ZeroBufferSizes(NamedTuple):
    """DeepSpeed's buffer sizes, in parameters. Its defaults are far too large for a small model."""

    bucket_size: int
    """Number of gradient elements that are reduced together."""
    max_live_parameters: int
    """Number of unsharded parameters that ZeRO-3 may keep in memory."""
    persistence_threshold: int
    """Persistence threshold: ZeRO-3 keeps smaller tensors (biases and norms) unsharded."""
    group_size: int
    """Parameters that one worker's optimizer updates at once. bitsandbytes uses a 32-bit count."""

    @classmethod
    def from_config(cls, model_spec: ModelSpec, train: TrainConfig) -> ZeroBufferSizes:
        inner_dim = model_spec.size.inner_dim
        trainable_count = model_spec.size.trainable_count
        return cls(
            bucket_size=min(trainable_count + 1, 200_000_000),
            max_live_parameters=72 * inner_dim**2,  # Two of FLUX's double blocks.
            persistence_threshold=10 * inner_dim,
            group_size=min(math.ceil(trainable_count / train.workers), 1 << 26),
        )


class MemoryEstimate(NamedTuple):
    """Memory requirements of one worker and its encoders, in bytes."""

    tensors: dict[str, float]
    """Peak bytes on the training device, by category."""
    encoders: float
    offloaded: float
    checkpoint: float
    """Size of the worker's checkpoint shard."""
    train: TrainConfig

    @property
    def gpu_breakdown(self) -> dict[str, float]:
        """Return the bytes on the worker's GPU, by category."""
        colocated_bytes = self.encoders if not self.train.encoder_gpus else 0
        parts = self.tensors | {"encoders": colocated_bytes}
        process_count = 2 if colocated_bytes else 1
        return parts | {"allowance": _estimate_overhead(sum(parts.values()), process_count)}

    @property
    def gpu(self) -> float:
        return sum(self.gpu_breakdown.values())

    @property
    def encoder_gpu(self) -> float:
        """Return the bytes on each dedicated encoder GPU, or 0 if there is none."""
        encoder_bytes = self.encoders + _estimate_overhead(self.encoders, 1)
        return encoder_bytes * self.train.encoders_per_gpu if self.train.encoder_gpus else 0

    @property
    def host(self) -> float:
        """Return the bytes of host memory."""
        process_count = 2 if self.encoders else 1
        process_bytes = process_count * _HOST_PROCESS_BYTES[self.train.device]
        tensor_bytes = 0.0
        if self.train.device == "cpu":
            tensor_bytes = sum(self.tensors.values()) + self.encoders
        # Resuming reads the worker's whole shard into memory before it loads any of it.
        return process_bytes + self.offloaded + tensor_bytes + self.checkpoint


def estimate_training_memory(model_spec: ModelSpec, train: TrainConfig) -> MemoryEstimate:
    element_bytes = BYTES[train.precision]
    zero_stage = train.zero_stage
    buffers = ZeroBufferSizes.from_config(model_spec, train)
    parameter_count = model_spec.size.parameter_count
    trainable_count = model_spec.size.trainable_count
    shard_params = trainable_count / train.workers
    activations = _estimate_activation_bytes(model_spec, train)
    gathered_params = min(parameter_count, buffers.max_live_parameters) if zero_stage == 3 else 0
    step_bytes = buffers.group_size * (4 + element_bytes)
    if train.optimizer == "adamw8bit" and train.device == "cpu":
        # On a CPU, bitsandbytes dequantizes its states into fp32 temporaries.
        step_bytes += 28 * buffers.group_size
    # The forward and backward passes never overlap the optimizer step.
    transient_bytes = max(
        element_bytes * (gathered_params + buffers.bucket_size), step_bytes - activations
    )
    tensors = {
        "weights": element_bytes * parameter_count / (train.workers if zero_stage == 3 else 1),
        "gradients": element_bytes * (shard_params + (trainable_count if zero_stage == 1 else 0)),
        # Includes the fp32 master weights.
        "optimizer": (4 + _OPTIMIZER_STATE_BYTES[train.optimizer]) * shard_params,
        "buffers": element_bytes * buffers.bucket_size + transient_bytes,
        "activations": activations,
    }
    checkpoint = tensors["optimizer"] + (element_bytes * shard_params if zero_stage < 3 else 0)
    # A checkpoint also has the model's weights, or their average in fp32, for RUN@STEP.
    checkpoint += (4 if train.ema_decay else element_bytes) * shard_params
    if train.ema_decay:
        tensors["optimizer"] += 4 * shard_params
    offloaded_parts = {"none": [], "optimizer": ["optimizer", "gradients"]}
    offloaded_parts["all"] = [*offloaded_parts["optimizer"], "weights"]
    offloaded = sum(tensors[part] for part in offloaded_parts[train.offload])
    if offloaded:
        offloaded += 4 * shard_params  # The gradients again, in fp32.
        tensors |= dict.fromkeys(offloaded_parts[train.offload], 0)
    encoders = estimate_encoder_bytes(model_spec, train.precision, train.local_batch_size)
    return MemoryEstimate(tensors, encoders, offloaded, checkpoint, train)


def _estimate_activation_bytes(model_spec: ModelSpec, train: TrainConfig) -> float:
    per_sample = model_spec.size.activations
    element_count = (
        per_sample.checkpointed if train.activation_checkpointing else per_sample.training
    )
    return BYTES[train.precision] * train.effective_micro_batch_size * element_count


def estimate_encoder_bytes(model_spec: ModelSpec, precision: Precision, batch_size: int) -> float:
    size = model_spec.estimate_encoder_size(batch_size)
    return BYTES[precision] * (size.parameter_count + size.peak_activations)


def get_inference_batch_size(model_spec: ModelSpec) -> int:
    """Return the number of samples per inference batch, from `_INFERENCE_BATCH_TOKENS`."""
    return max(1, _INFERENCE_BATCH_TOKENS // model_spec.sequence_length)


def estimate_inference_tensors(model_spec: ModelSpec, precision: Precision) -> float:
    """Return the peak bytes of weights and activations in inference."""
    batch_size = get_inference_batch_size(model_spec)
    size = model_spec.size
    encoders = model_spec.estimate_encoder_size(batch_size)
    peak_activations = max(encoders.peak_activations, batch_size * size.activations.inference)
    return BYTES[precision] * (size.parameter_count + encoders.parameter_count + peak_activations)


def estimate_inference_memory(model_spec: ModelSpec, precision: Precision, on_gpu: bool) -> float:
    """Return the peak bytes in inference, including the process overhead."""
    process_bytes = _CUDA_PROCESS_BYTES if on_gpu else _HOST_PROCESS_BYTES["cpu"]
    return estimate_inference_tensors(model_spec, precision) + process_bytes


def _estimate_overhead(tensor_bytes: float, process_count: int) -> float:
    return _FRAGMENTATION_FRACTION * tensor_bytes + process_count * _CUDA_PROCESS_BYTES


def format_gib(byte_count: float) -> str:
    return f"{byte_count / GIB:,.1f} GiB"


def suggest_memory_savings(model_spec: ModelSpec, train: TrainConfig) -> str:
    """Return a message that lists the unused settings that would free GPU memory."""
    has_base = model_spec.model.base is not None
    without_muon = " and train.optimizer=adamw" if train.optimizer == "muon" else ""
    suggestions = {
        "more train.workers": True,
        f"train.zero_stage=3{without_muon}": train.zero_stage < 3 and train.workers > 1,
        "train.precision=bf16": train.precision != "bf16",
        "train.activation_checkpointing=true": not train.activation_checkpointing,
        "train.micro_batch_size=1": train.effective_micro_batch_size > 1,
        "train.encoder_gpus=2": has_base and not train.encoder_gpus,
        "train.offload=optimizer with train.optimizer=adamw": train.offload == "none",
        f"train.offload=all with train.zero_stage=3{without_muon}": train.offload != "all",
    } | dict.fromkeys(model_spec.suggest_memory_savings(), True)
    applicable = [suggestion for suggestion, applies in suggestions.items() if applies]
    return "Try one or more of: " + "; ".join(applicable)
