"""Editing evaluation samples with a model, through the users' pipeline or in a single pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from stedit.errors import UnsupportedEditError
from stedit.evaluation.protocols import EvaluationSample
from stedit.imaging.arrays import Pixels
from stedit.imaging.instructions import load_xkcd_colors
from stedit.imaging.text_rendering import renders_blank
from stedit.imaging.window import MASK_FILL_VALUE
from stedit.inference.edit_spec import Change, Options
from stedit.inference.model_passes import Pipeline, edit_in_single_pass
from stedit.inference.pipeline import apply_edit, check_target
from stedit.inference.request import Target
from stedit.models.model_card import ModelCard

if TYPE_CHECKING:
    from stedit.inference.editor import Editor


def edit_samples(editor: Editor, samples: Sequence[EvaluationSample]) -> list[Pixels | None]:
    """Apply each sample's edits in order, batching the model passes across samples.

    A region that the editor rejects is filled with gray. If it rejects all regions of a sample,
    the result is None.
    """
    return editor.run_pipelines([_edit_sample(sample, editor.card) for sample in samples])


def _edit_sample(sample: EvaluationSample, card: ModelCard) -> Pipeline[Pixels | None]:
    image = sample.source
    rejected_regions = []
    for index, edit in enumerate(sample.edits):
        try:
            image = yield from _edit_region(image, sample, index, card)
        except UnsupportedEditError:
            rejected_regions.append(edit.region)
    if len(rejected_regions) == len(sample.edits):
        return None
    for region in rejected_regions:
        image[region.bounds.slices][region.mask] = MASK_FILL_VALUE
    return image


def _edit_region(
    image: Pixels, sample: EvaluationSample, index: int, card: ModelCard
) -> Pipeline[Pixels]:
    """Return a copy of `image` with edit `index` of `sample`."""
    edit = sample.edits[index]
    seed = sample.seed + index
    if renders_blank(edit.text, card.inputs.glyph_font, edit.language):
        raise UnsupportedEditError(f"the text {edit.text!r} renders no pixels")
    if sample.single_pass:
        return (yield from edit_in_single_pass(image, edit, seed, card))
    change = _create_change(sample, index, card)
    target = Target(index + 1, change, edit.region, match=None, style=None, glyph=None)
    check_target(target, card)
    edited = Image.fromarray(image)
    yield from apply_edit(edited, target, Options(seed=seed), card)
    return np.array(edited)


def _create_change(sample: EvaluationSample, index: int, card: ModelCard) -> Change:
    """Return what a user would request for edit `index`, without the region, which is known."""
    edit = sample.edits[index]
    change = Change.model_construct(text=edit.text, language=edit.language)
    if not sample.styles:
        return change
    if card.prompts.instruction:
        return change.model_copy(update={"instruction": edit.instruction})
    color_name, font = sample.styles[index]
    return change.model_copy(update={"color": load_xkcd_colors()[color_name], "font": font})
