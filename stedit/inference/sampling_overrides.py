"""The `steps` and `guidance` options of `edit`, `batch` and `Editor.load`."""

from stedit.config.model_schema import FluxFillConfig
from stedit.config.schema import SamplerConfig
from stedit.inference.edit_spec import validate_fields
from stedit.models.model_card import ModelCard


def override_sampling(card: ModelCard, steps: int | None, guidance: float | None) -> ModelCard:
    """Return `card` with `steps` and `guidance`. None keeps the card's value.

    `guidance` is the `guidance_scale` of the model's diffusers pipeline: `model.guidance` for a
    pretrained FLUX Fill, and the classifier-free `sampler.guidance` for any other model.
    """
    model = card.model
    sampler = dict(card.sampler)
    if steps is not None:
        sampler["steps"] = steps
    if guidance is not None and isinstance(model, FluxFillConfig):
        validated_model = validate_fields(FluxFillConfig, dict(model) | {"guidance": guidance})
        model = model.with_sampling_guidance(validated_model.guidance)
    elif guidance is not None:
        sampler["guidance"] = guidance
    validated_sampler = validate_fields(SamplerConfig, sampler)
    return card.model_copy(update={"sampler": validated_sampler, "model": model})
