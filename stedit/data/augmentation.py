"""Augmentation of training samples: the built-in transforms, then the recipe's plug-ins."""

from collections.abc import Callable
from functools import partial
from random import Random

import numpy as np

from stedit.config.plugins import load_plugin
from stedit.config.schema import Recipe
from stedit.data.color_augmentation import transform_colors
from stedit.data.geometric_augmentation import transform_geometry
from stedit.data.sample import Label, Sample, StyleImage
from stedit.errors import RunError, describe_error

_STRENGTH_FACTORS = (1, 1, 0.5, 0.5, 0.25, 0.125)
"""The multiplier of a transform's strength in each attempt."""


def augment_sample(sample: Sample, rng: Random, recipe: Recipe) -> Sample:
    """Return `sample` after `recipe.augment` and `recipe.plugins.augmentations`.

    `sample.labels[0]` is the label to edit. The result depends only on the arguments, and is
    `sample` itself if the recipe configures no augmentation.

    Raises:
        RunError: A plug-in failed, or returned an invalid sample.
    """
    if recipe.augment.geometry:
        transform = partial(transform_geometry, inputs=recipe.inputs)
        sample = _apply_transform(transform, sample, rng, recipe.augment.geometry)
    # An instruction that names the text's color would no longer describe the target.
    if recipe.augment.color and sample.labels[0].color is None:
        sample = _apply_transform(transform_colors, sample, rng, recipe.augment.color)
    for spec in recipe.plugins.augmentations:
        sample = _apply_plugin(spec, sample, rng, recipe)
    return sample


def _apply_transform(
    transform: Callable[[Sample, Random, float], Sample | None],
    sample: Sample,
    rng: Random,
    strength: float,
) -> Sample:
    """Return the first result of `transform` at decreasing strengths, or else `sample`."""
    results = (transform(sample, rng, factor * strength) for factor in _STRENGTH_FACTORS)
    return next(filter(None, results), sample)


def _apply_plugin(spec: str, sample: Sample, rng: Random, recipe: Recipe) -> Sample:
    """Call the plug-in `spec`. Raise `RunError`, because an `InputError` only skips the sample."""
    try:
        result = load_plugin(spec)(sample, rng, recipe.extra)
    except Exception as error:
        raise RunError(
            f"augmentation plug-in {spec} failed on sample {sample.id}: {describe_error(error)}"
        ) from error
    try:
        _validate_sample(result)
    except TypeError as error:
        raise RunError(
            f"augmentation plug-in {spec} gave an invalid result for sample {sample.id}: {error}"
        ) from None
    return result


def _validate_sample(sample: object) -> None:
    """Raise `TypeError` unless `sample` has the types and shapes that training needs."""
    if not isinstance(sample, Sample):
        raise TypeError(f"expected a Sample, got {_describe_value(sample)}")
    _validate_image("source", sample.source)
    if sample.target is not None:
        _validate_image("target", sample.target)
        if sample.target.shape != sample.source.shape:
            raise TypeError(
                f"target has shape {sample.target.shape}, but source has {sample.source.shape}"
            )
    if sample.style is not None:
        if not isinstance(sample.style, StyleImage):
            raise TypeError(f"style must be a StyleImage, got {_describe_value(sample.style)}")
        _validate_image("style.image", sample.style.image)
        _validate_polygon("style.polygon", sample.style.polygon)
    if not (isinstance(sample.labels, tuple | list) and sample.labels):
        raise TypeError("labels must be a tuple that starts with the label to edit")
    for index, label in enumerate(sample.labels):
        if not isinstance(label, Label):
            raise TypeError(f"labels[{index}] must be a Label, got {_describe_value(label)}")
        _validate_polygon(f"labels[{index}].polygon", label.polygon)
        if not (isinstance(label.source_text, str) and isinstance(label.target_text, str)):
            raise TypeError(f"source_text and target_text of labels[{index}] must be strings")


def _validate_image(name: str, image: object) -> None:
    if not (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] == (3,)
        and image.size
    ):
        raise TypeError(
            f"{name} must be uint8 with shape (height, width, 3), got {_describe_value(image)}"
        )


def _validate_polygon(name: str, polygon: object) -> None:
    if not (isinstance(polygon, np.ndarray) and polygon.shape[1:] == (2,) and len(polygon) >= 3):
        raise TypeError(
            f"{name} must be an array of shape (3 or more, 2), got {_describe_value(polygon)}"
        )


def _describe_value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"
