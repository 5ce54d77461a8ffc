"""Resumption of an engine from the last intact checkpoint, on any number of workers."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch.distributed as dist

from stedit.config.schema import TrainConfig
from stedit.errors import CorruptFileError, InputError, RunError
from stedit.models.factory import get_denoiser_class
from stedit.models.spec import ModelSpec
from stedit.models.state_dict import Weights
from stedit.runs.checkpoints import WEIGHTS_FILE_PREFIX, Checkpoint, RankManifest, Sharding
from stedit.training.engine import TAG, Engine, reset_average, start_engine

_UNIVERSAL_TAG = "universal"
# With the default start method, each of the converter's six workers would import DeepSpeed again.
_CONVERTER_SCRIPT = """
import multiprocessing, sys
from deepspeed.checkpoint.ds_to_universal import main, parse_arguments
multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
main(parse_arguments())
"""


def resume_engine(
    model_spec: ModelSpec,
    weights: Weights,
    train: TrainConfig,
    checkpoints: Sequence[Checkpoint],
    staging_directory: Path,
    warn: Callable[[str], None],
    fresh_optimizer: bool = False,
    weights_only: Sequence[Checkpoint] = (),
) -> Engine:
    """Start an engine from the first intact one of `checkpoints`, or else from `weights`.

    Call it on every rank. The ranks of a node share `staging_directory`. Corrupt checkpoints are
    marked and reported to `warn`. With `fresh_optimizer`, a checkpoint that is sharded differently
    provides only its weights and its step. So do the checkpoints in `weights_only`.
    """
    for checkpoint in checkpoints:
        try:
            reason = None
            manifests = checkpoint.read_manifests()
            is_weights_only = checkpoint in weights_only
            needs_reshard = is_weights_only or manifests[0].sharding != Sharding.from_config(train)
            subdirectory = "all" if needs_reshard else f"rank-{dist.get_rank()}"
            directory = staging_directory / subdirectory
            files = _list_required_files(manifests, needs_reshard, bool(train.ema_decay))
            checkpoint.fetch_files(files, directory / TAG)
            if not needs_reshard:
                _touch_optimizer_files(manifests, directory / TAG)
        except CorruptFileError as error:
            reason = str(error)
        rank_reasons: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(rank_reasons, reason)
        if not any(rank_reasons):
            if is_weights_only or (needs_reshard and fresh_optimizer):
                weights = _merge_checkpoint_weights(weights, directory, model_spec)
                engine = start_engine(model_spec, weights, train)
                engine.global_steps = checkpoint.step
            else:
                engine = start_engine(
                    model_spec, weights, train, manifests[0].group_size, needs_reshard
                )
                _load_checkpoint(engine, directory, train, needs_reshard)
            reset_average(engine, train)
            # A checkpoint without an average has the weights themselves there, or has no file.
            average_files = sorted((directory / TAG).glob(f"{WEIGHTS_FILE_PREFIX}*"))
            if engine.ema and average_files:
                engine.ema.load_average(average_files, needs_reshard)
            _clear_staging(staging_directory)
            return engine
        if dist.get_rank() == 0:
            reason = next(filter(None, rank_reasons))
            checkpoint.mark_corrupt(reason)
            warn(f"Skipping the checkpoint of step {checkpoint.step}: {reason}.")
        _clear_staging(staging_directory)
    return start_engine(model_spec, weights, train)


def _is_local_rank_zero() -> bool:
    return os.environ["LOCAL_RANK"] == "0"


def _clear_staging(staging_directory: Path) -> None:
    dist.barrier()
    if _is_local_rank_zero():
        shutil.rmtree(staging_directory, ignore_errors=True)
    dist.barrier()


def _touch_optimizer_files(manifests: Sequence[RankManifest], directory: Path) -> None:
    """Create every rank's optimizer file: DeepSpeed requires all, but reads only this rank's."""
    for manifest in manifests:
        for name in manifest.files:
            if name.endswith("optim_states.pt"):
                (directory / name).touch()


def _list_required_files(
    manifests: Sequence[RankManifest], needs_reshard: bool, needs_average: bool
) -> list[tuple[str, str]]:
    """Return the name and checksum of each checkpoint file that this rank must fetch."""
    if needs_reshard:
        owned = manifests if _is_local_rank_zero() else []
        files = {name: checksum for manifest in owned for name, checksum in manifest.files.items()}
    else:
        shared = {
            name: checksum
            for name, checksum in manifests[0].files.items()
            if "zero_pp_rank" not in name and not name.startswith(WEIGHTS_FILE_PREFIX)
        }
        files = shared | manifests[dist.get_rank()].files
    return [
        (name, checksum)
        for name, checksum in files.items()
        if needs_average or not name.startswith(WEIGHTS_FILE_PREFIX)
    ]


def _load_checkpoint(
    engine: Engine, directory: Path, train: TrainConfig, needs_reshard: bool
) -> None:
    if needs_reshard:
        if train.optimizer != "adamw":
            raise InputError(
                f"the last intact checkpoint is sharded differently, and {train.optimizer}'s state "
                "cannot be resharded: pass --fresh-optimizer"
            )
        if _is_local_rank_zero():
            _convert_to_universal(directory)
        dist.barrier()
    strict = not engine.module.model_spec.uses_lora
    tag = _UNIVERSAL_TAG if needs_reshard else TAG
    group_settings = [
        {key: group[key] for key in ("betas", "weight_decay") if key in group}
        for group in engine.optimizer.param_groups
    ]
    path, _ = engine.load_checkpoint(directory, tag, strict)
    if path is None:  # DeepSpeed only warns.
        raise RunError(f"DeepSpeed could not load the checkpoint in {directory}")
    # Loading restores the checkpoint's hyperparameters, which a branch may have changed.
    for group, settings in zip(engine.optimizer.param_groups, group_settings, strict=True):
        group.update(settings)
    engine.optimizer.clip_grad = train.gradient_clip


def _convert_to_universal(directory: Path) -> None:
    """Convert the checkpoint to DeepSpeed's universal format, in a subprocess because it forks."""
    command = [sys.executable, "-c", _CONVERTER_SCRIPT, "--inject_missing_state"]
    command += [
        f"--input_folder={directory / TAG}",
        f"--output_folder={directory / _UNIVERSAL_TAG}",
    ]
    process = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        last_line = "".join(process.stderr.strip().splitlines()[-1:])
        raise RunError(f"DeepSpeed could not reshard the checkpoint: {last_line}")


def _merge_checkpoint_weights(
    initial_weights: Weights, directory: Path, model_spec: ModelSpec
) -> Weights:
    """Yield the checkpoint's weights, and for a LoRA the base weights from `initial_weights`."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    state_dict = get_fp32_state_dict_from_zero_checkpoint(directory, TAG, True, lazy_mode=True)
    denoiser_class = get_denoiser_class(model_spec)
    trained = {denoiser_class.get_stored_name(name): x for name, x in state_dict.items()}
    if model_spec.uses_lora:
        for name, tensor in initial_weights:
            if name not in trained:
                yield name, tensor
    for name, tensor in trained.items():
        yield name, tensor.contiguous()
