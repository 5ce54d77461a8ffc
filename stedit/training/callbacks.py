"""Callback plug-ins: the user's functions that run on every worker after each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from stedit.config.plugins import call_plugin
from stedit.errors import RunError
from stedit.runs.history import ValidationLog


@dataclass(frozen=True)
class StepEvent:
    """The argument of a callback plug-in."""

    step: int
    """The number of completed steps."""
    total_steps: int
    rank: int
    loss: float
    """The mean over the step's global batch."""
    learning_rate: float
    validation: ValidationLog | None
    """The result of this step's validation, if it had one."""
    model: nn.Module
    """The denoiser. Under ZeRO-3, read a weight within `deepspeed.zero.GatheredParameters`."""
    extra: Mapping[str, Any]
    """The recipe's `extra` section."""


def run_callbacks(specs: Sequence[str], event: StepEvent) -> dict[str, float]:
    """Call each plug-in of `specs`, and return the finite metrics that they return, by name."""
    metrics: dict[str, float] = {}
    for spec in specs:
        result = call_plugin(spec, event)
        try:
            metrics |= {str(name): float(value) for name, value in (result or {}).items()}
        except AttributeError, TypeError, ValueError, RuntimeError:
            raise RunError(
                f"callback plug-in {spec} must return None or a dict of numbers, got {result!r:.80}"
            ) from None
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
