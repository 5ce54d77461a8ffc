"""The memory limit of a replica's container, which psutil does not report."""

from stedit.distributed.ray_patches import get_container_memory
from stedit.estimation.free_memory import check_free_memory
from stedit.estimation.memory import estimate_inference_memory
from stedit.models.model_card import ModelCard


def check_container_memory(card: ModelCard) -> None:
    """Raise `InsufficientMemoryError` if loading the model on the CPU would exceed the limit."""
    statistics = get_container_memory()
    if statistics is not None:
        used_bytes, limit_bytes = statistics
        required_bytes = estimate_inference_memory(card.model_spec, card.precision, on_gpu=False)
        check_free_memory(required_bytes, limit_bytes - used_bytes, "the container")
