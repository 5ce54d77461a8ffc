"""Evaluation protocols: the edits and the ground truth for each sample."""

import zlib
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

import numpy as np

from stedit.config.schema import NamedStylesConfig
from stedit.data.sample import Sample
from stedit.data.synthetic.appearance import sample_named_color
from stedit.data.synthetic.words import sample_other_word
from stedit.evaluation import anytext
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import Edit, StyleReference
from stedit.imaging.instructions import format_instruction
from stedit.imaging.overlay import erase_text, overlay_text
from stedit.imaging.text_rendering import renders_blank
from stedit.runs.results import EvaluationConfig


class NamedStyle(NamedTuple):
    color: str
    font: str


@dataclass(frozen=True, eq=False)
class EvaluationSample:
    """One source image, the edits to apply to it, and the ground truth."""

    name: str
    """The stem of the file that holds another system's prediction."""
    seed: int
    source: Pixels
    edits: list[Edit]
    """Only the inputs that a user would give, without a label's exact text box or style image."""
    old_texts: list[str]
    ground_truth: Pixels | None
    """The ground truth, if one exists. Under `restyle` it is only a plain rendering."""
    single_pass: bool
    """Whether a model edits each region in the paper's single pass, instead of as for users."""
    styles: list[NamedStyle] = field(default_factory=list)
    """The requested style of each edit under `restyle`; otherwise empty."""


def build_evaluation_sample(
    sample: Sample, config: EvaluationConfig, name: str = ""
) -> EvaluationSample:
    """Return the edits and the ground truth for `sample` under `config.protocol`.

    `replace` requests the target text, or a held-out word if the sample has no target image.
    `reconstruct` requests the source text. `restyle` is `replace` in a random color and font.
    """
    if config.preset == "anytext":
        sample = anytext.limit_labels(sample)
    rng = Random(sample.id)
    labels = sample.labels
    old_texts = [label.source_text for label in labels]
    ground_truth: Pixels | None
    if config.protocol == "reconstruct":
        texts = old_texts
        ground_truth = sample.source
    elif sample.target is not None:
        texts = [label.target_text for label in labels]
        ground_truth = sample.target
    else:
        texts = [
            sample_other_word(rng, "test", label.source_text, label.language) for label in labels
        ]
        ground_truth = None
    edits = [
        Edit(sample.get_region(label), text, language=label.language)
        for label, text in zip(labels, texts, strict=True)
    ]
    seed = zlib.crc32(sample.id.encode())
    single_pass = config.pipeline == "single-pass"
    evaluation_sample = EvaluationSample(
        name, seed, sample.source, edits, old_texts, ground_truth, single_pass
    )
    if config.looks:
        return _apply_random_styles(evaluation_sample, config.looks, rng)
    return evaluation_sample


def _apply_random_styles(
    sample: EvaluationSample, choices: NamedStylesConfig, rng: Random
) -> EvaluationSample:
    """Return `sample` with a random color and font from `choices` for each edit.

    In a single pass, the style prompt shows the old text in the new style.
    """
    edits = []
    styles = []
    ground_truth = sample.source
    for edit, old_text in zip(sample.edits, sample.old_texts, strict=True):
        region = edit.region
        erased = erase_text(sample.source, region)
        background = np.median(erased[region.bounds.slices][region.mask], axis=0)
        color, rgb = sample_named_color(rng, choices.colors, background.astype(np.float32))
        font = rng.choice(choices.fonts)
        styles.append(NamedStyle(color, font))
        edit = replace(edit, font=font, instruction=format_instruction(edit.text, color, font))
        style_text = edit.text if not old_text or renders_blank(old_text, font) else old_text
        style_image = overlay_text(sample.source, replace(edit, text=style_text), rgb)
        edits.append(replace(edit, style=StyleReference(style_image, region)))
        ground_truth = overlay_text(ground_truth, edit, rgb)
    return replace(sample, edits=edits, ground_truth=ground_truth, styles=styles)
