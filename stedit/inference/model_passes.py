"""The model passes of an edit, as generators, so that a caller can batch those of many edits.

A pass is one run of the whole sampler on one region or segment. It takes at least one forward pass
of the network per sampler step.

A `Pipeline` yields model inputs, and `run_pipelines` sends it the generated patches.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from stedit.errors import UnsupportedEditError
from stedit.imaging.arrays import Pixels
from stedit.imaging.compositing import composite_patch
from stedit.imaging.conditioning import (
    ConditioningImages,
    Edit,
    StyleReference,
    TextPrompt,
    build_conditioning_images,
    ensure_visible_style,
)
from stedit.imaging.redaction import redact_region
from stedit.models.model_card import ModelCard


class PassInputs(NamedTuple):
    """The inputs of one or more model passes that share a seed."""

    conditioning: list[ConditioningImages]
    seed: int


type Pipeline[Result] = Generator[PassInputs, list[Pixels], Result]
type GenerateFunction = Callable[[Sequence[ConditioningImages], Sequence[int]], list[Pixels]]
"""Return one generated patch for each conditioning and seed."""


def run_pipelines[Result](
    pipelines: Sequence[Pipeline[Result]],
    generate: GenerateFunction,
    get_unsupported_reason: Callable[[TextPrompt], str | None],
) -> list[Result]:
    """Run `pipelines` in lockstep, with one call of `generate` per round, and return their results.

    A prompt that the model cannot encode raises `UnsupportedEditError` inside its own pipeline.
    """
    results: dict[int, Result] = {}
    pending: dict[int, PassInputs] = {}

    def advance_pipeline(index: int, patches: list[Pixels] | None) -> None:
        pipeline = pipelines[index]
        try:
            inputs = next(pipeline) if patches is None else pipeline.send(patches)
            while reason := find_unsupported_prompt(inputs):
                inputs = pipeline.throw(UnsupportedEditError(reason))
            pending[index] = inputs
        except StopIteration as stop:
            results[index] = stop.value

    def find_unsupported_prompt(inputs: PassInputs) -> str | None:
        reasons = (get_unsupported_reason(images.text_prompt) for images in inputs.conditioning)
        return next(filter(None, reasons), None)

    for index in range(len(pipelines)):
        advance_pipeline(index, None)
    while pending:
        current_round = pending.copy()
        pending.clear()
        batch = [images for inputs in current_round.values() for images in inputs.conditioning]
        seeds = [inputs.seed for inputs in current_round.values() for _ in inputs.conditioning]
        patches = iter(generate(batch, seeds))
        for index, inputs in current_round.items():
            advance_pipeline(index, list(islice(patches, len(inputs.conditioning))))
    return [results[index] for index in range(len(pipelines))]


def generate_text(
    source: Pixels, edits: Sequence[Edit], background: Pixels, seed: int, card: ModelCard
) -> Pipeline[Pixels]:
    """Return a copy of `background` with the text of `edits`, each from one pass on `source`."""
    output = background.copy()
    edits = [ensure_visible_style(source, edit) for edit in edits if edit.text or edit.glyph]
    if not edits:
        return output
    batch = [build_conditioning_images(source, edit, card.inputs, card.prompts) for edit in edits]
    patches = yield PassInputs(batch, seed)
    for edit, conditioning, patch in zip(edits, batch, patches, strict=True):
        style = edit.style or StyleReference(source, edit.region, has_same_background=True)
        styled_edit = replace(edit, style=style)
        composite_patch(output, styled_edit, conditioning.window, patch, seed, card.prompts.style)
    return output


def edit_in_single_pass(image: Pixels, edit: Edit, seed: int, card: ModelCard) -> Pipeline[Pixels]:
    """Return a copy of `image` that is edited as in the paper: one line in one model pass.

    The model gets the inputs of training, with the old text as its style prompt. That text can be
    recovered from the result, so this is for evaluation only.
    """
    return generate_text(image, [edit], redact_region(image, edit.region).erased, seed, card)
