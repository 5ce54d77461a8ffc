"""Checks of a model's memory requirement against the currently free memory."""

import psutil
import torch

from stedit.errors import InputError
from stedit.estimation.memory import format_gib


class InsufficientMemoryError(InputError):
    """A model does not fit in the free memory of its device."""


def get_free_bytes(device: str) -> int:
    """Return what this process can still allocate on `device`: `cpu`, `cuda` or `cuda:N`."""
    if device == "cpu":
        return psutil.virtual_memory().available
    driver_free_bytes, _ = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return driver_free_bytes + cached_bytes


def check_free_memory(required_bytes: float, free_bytes: float, device_description: str) -> None:
    """Raise `InsufficientMemoryError` if `required_bytes` exceeds `free_bytes`."""
    if required_bytes > free_bytes:
        raise InsufficientMemoryError(
            f"this model needs {format_gib(required_bytes)} to edit, but {device_description} has "
            f"{format_gib(free_bytes)} free: stop other processes that use its memory, or use a "
            "device with more memory"
        )
