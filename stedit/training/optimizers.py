"""The optimizers of a recipe. A parameter group's `pace` is its learning-rate multiplier."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stedit.config.schema import TrainConfig
from stedit.models.denoiser import Denoiser
from stedit.models.state_dict import get_tensor_shape, group_by_size

_MUON_LR_MULTIPLIER = 12


def create_optimizer(
    denoiser: Denoiser, train: TrainConfig, group_size: int
) -> torch.optim.Optimizer:
    """Return the optimizer, with parameter groups of up to `group_size` elements.

    ZeRO flattens each group into one tensor, and its step allocates temporaries of that size.
    """

    def build_groups(parameters: Iterable[nn.Parameter], **settings: Any) -> list[dict[str, Any]]:
        sizes = {parameter: get_tensor_shape(parameter).numel() for parameter in parameters}
        group_settings = {"pace": 1, "weight_decay": train.weight_decay} | settings
        return [{"params": group} | group_settings for group in group_by_size(sizes, group_size)]

    trainable = {name: p for name, p in denoiser.named_parameters() if p.requires_grad}
    if train.optimizer == "adamw":
        return torch.optim.AdamW(build_groups(trainable.values()), betas=train.betas, fused=True)
    if train.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(build_groups(trainable.values()), betas=train.betas)

    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    # DeepSpeed would compile its update for each shape, which takes longer than a small run.
    torch.compiler.set_stance("force_eager")
    muon_parameters: list[nn.Parameter] = []
    adam_parameters: list[nn.Parameter] = []
    for name, parameter in trainable.items():
        is_excluded = any(pattern in name for pattern in denoiser.muon_excluded_patterns)
        use_muon = parameter.ndim > 1 and not is_excluded
        parameter.use_muon = use_muon  # type: ignore[attr-defined]
        if use_muon:
            muon_parameters.append(parameter)
        else:
            adam_parameters.append(parameter)
    muon_groups = build_groups(
        muon_parameters,
        use_muon=True,
        pace=_MUON_LR_MULTIPLIER,
        weight_decay=train.weight_decay / _MUON_LR_MULTIPLIER,
    )
    adam_groups = build_groups(adam_parameters, use_muon=False, betas=train.betas, weight_decay=0.0)
    return MuonWithAuxAdam(muon_groups + adam_groups)
