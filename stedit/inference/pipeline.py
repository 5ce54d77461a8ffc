"""The editing pipeline that users and `evaluate` run: from a request to the edited image."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from rapidfuzz.distance import Levenshtein

from stedit.errors import UnsupportedEditError
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import StyleReference
from stedit.imaging.foreground import find_foreground
from stedit.imaging.loading import copy_as_editable, put_pixels
from stedit.imaging.redaction import Redaction, redact_region
from stedit.imaging.region import Box
from stedit.imaging.transparency import compute_edited_alpha, flatten_image
from stedit.imaging.window import get_image_size
from stedit.imaging.working_crop import WorkingCrop, get_context_box
from stedit.inference.edit_spec import Change, Options, prefix_edit_errors
from stedit.inference.instructions import plan_instruction_pass
from stedit.inference.model_passes import Pipeline, generate_text
from stedit.inference.orientation import ANY_WORD, OrientedRegion, detect_orientation
from stedit.inference.pass_planning import PassPlan, plan_passes
from stedit.inference.request import Request, Target
from stedit.inference.result import EditedImage, EditReport
from stedit.models.model_card import ModelCard
from stedit.ocr.recognizers import Recognizers, crop_text_line, normalize_ocr_text


class _Candidate(NamedTuple):
    pixels: Pixels
    seed: int
    recognized_text: str | None


def execute_request(request: Request, card: ModelCard) -> Pipeline[EditedImage]:
    """Apply the edits of `request` in order to a copy of its image."""
    check_request(request, card)
    image = copy_as_editable(request.image)
    reports = []
    for target in request.targets:
        with prefix_edit_errors(target.number, request.targets[-1].number):
            report = yield from apply_edit(image, target, request.options, card)
        reports.append(report)
    return EditedImage.from_image(image, reports)


def check_request(request: Request, card: ModelCard) -> None:
    """Raise `InputError` if the model does not support an edit. This needs only its `card`."""
    for target in request.targets:
        with prefix_edit_errors(target.number, request.targets[-1].number):
            check_target(target, card)


def check_target(target: Target, card: ModelCard) -> None:
    """Raise `UnsupportedEditError` if `target` needs an input that the model was not trained on."""
    change = target.change
    prompts = card.prompts
    if target.style and not prompts.style:
        raise UnsupportedEditError(
            "this model has no style prompt, so it cannot copy a style: "
            "remove style_box, style_find and style_image"
        )
    if change.color and not (prompts.style or prompts.specifies_attribute("color")):
        raise UnsupportedEditError("this model has no style prompt, so it cannot set a color")
    if target.glyph and not prompts.glyph:
        raise UnsupportedEditError("this model has no glyph prompt, so it cannot use a glyph image")
    if change.font and not (prompts.glyph or prompts.specifies_attribute("font")):
        raise UnsupportedEditError("this model has no glyph prompt, so it cannot set a font")
    if change.instruction and not prompts.instruction:
        raise UnsupportedEditError(
            "this model does not accept an instruction: set color and font instead"
        )
    if prompts.instruction and (change.align or change.direction == "stacked"):
        raise UnsupportedEditError(
            "this model generates its own layout, so it does not support align or direction=stacked"
        )
    if change.direction and card.inputs.view == "crop":
        raise UnsupportedEditError(
            "this model infers the text direction from the mask, so it does not support direction"
        )
    if reason := card.model_spec.get_unsupported_reason(change.text or ""):
        raise UnsupportedEditError(reason)


def apply_edit(
    image: Image.Image, target: Target, options: Options, card: ModelCard
) -> Pipeline[EditReport]:
    """Apply `target`, which has passed `check_target`, to `image` in place."""
    region = target.region
    box = _get_context_box(image, target, card)
    crop_region = region.relative_to_box(box)
    flattened = flatten_image(image.crop(box), crop_region)
    crop = WorkingCrop.from_region(flattened.rgb, crop_region)
    if card.inputs.view == "whole":
        _check_region_resolution(crop, card.inputs.size)
    oriented = _orient_region(crop, target)
    redaction = redact_region(crop.image, oriented.region)
    best = yield from _generate_best_candidate(redaction, oriented, target, options, card)

    edited = crop.restore(best.pixels, redaction.mask)[crop_region.bounds.slices]
    alpha = None
    if flattened.alpha is not None:
        alpha_rgb = cv2.cvtColor(flattened.alpha, cv2.COLOR_GRAY2RGB)
        alpha_crop = WorkingCrop.from_region(alpha_rgb, crop_region)
        alpha = compute_edited_alpha(
            alpha_crop, oriented.region, crop.image, redaction, best.pixels
        )
        alpha = alpha[crop_region.bounds.slices]
        edited = flattened.recover_color(edited, alpha)
    put_pixels(image, region.bounds, edited, region.mask, alpha)
    return EditReport(
        text=target.change.text or "",
        polygon=region.quad.round(1).tolist(),
        found=target.match.text if target.match else None,
        seed=best.seed,
        read=best.recognized_text,
    )


def _get_context_box(image: Image.Image, target: Target, card: ModelCard) -> Box:
    """Return the part of `image` that the model's view of `target` can cover."""
    if card.inputs.view == "whole":
        return Box(0, 0, *image.size)
    margin = 1 if card.inputs.view == "crop" else 0.5
    return get_context_box(target.region, image.size, margin)


def _orient_region(crop: WorkingCrop, target: Target) -> OrientedRegion:
    change = target.change
    direction = change.direction
    if target.match and not direction:
        return target.match.oriented._replace(region=crop.region)
    if target.glyph and not direction:
        direction = "right"  # A glyph image stays upright, even in a tall region.
    return detect_orientation(crop.image, crop.region, change.text or ANY_WORD, direction)


def _generate_best_candidate(
    redaction: Redaction,
    oriented: OrientedRegion,
    target: Target,
    options: Options,
    card: ModelCard,
) -> Pipeline[_Candidate]:
    """Generate `options.candidates` results, and return the one with the fewest errors."""
    change = target.change
    if card.prompts.instruction:
        plan = plan_instruction_pass(redaction.placeholder, oriented.region, change, card.prompts)
    else:
        plan = plan_passes(redaction, oriented, target, card)
    runs_ocr = (options.read or options.candidates > 1) and not target.glyph

    def generate_candidate(index: int) -> Pipeline[_Candidate]:
        seed = (options.seed + index) % 2**63
        pixels = yield from generate_text(plan.source, plan.edits, redaction.erased, seed, card)
        recognized_text = _recognize_result(pixels, plan, oriented) if runs_ocr else None
        return _Candidate(pixels, seed, recognized_text)

    best = yield from generate_candidate(0)
    for index in range(1, options.candidates):
        candidate = yield from generate_candidate(index)
        best = min(best, candidate, key=lambda entry: _compute_errors(entry, plan, change))
    return best


def _recognize_result(pixels: Pixels, plan: PassPlan, oriented: OrientedRegion) -> str | None:
    """Return the OCR text of `plan.lines` in `pixels`, or None if a script is unsupported."""
    if oriented.stacked:
        columns = [OrientedRegion(line, stacked=True) for line, _ in plan.lines]
        return "\n".join(column.recognize_text(pixels).text for column in columns)
    # Skip blank regions, in which the recognizer would report a spurious character.
    nonblank_lines = [
        (line, text) for line, text in plan.lines if not find_foreground(pixels, line).is_blank
    ]
    ocr_texts = Recognizers().recognize_lines(
        [crop_text_line(pixels, line) for line, _ in nonblank_lines],
        [text for _, text in nonblank_lines],
    )
    if None in ocr_texts:
        return None
    return "\n".join(normalize_ocr_text(line or "") for line in ocr_texts).strip()


def _compute_errors(candidate: _Candidate, plan: PassPlan, change: Change) -> tuple[int, float]:
    """Return the sort key (OCR edit distance, RGB distance from the requested text color)."""
    expected_text = "\n".join(text for _, text in plan.lines).strip()
    edit_distance = Levenshtein.distance(candidate.recognized_text or "", expected_text)
    if change.instruction:
        return edit_distance, 0.0
    color_error = 0.0
    for edit in plan.edits:
        style = edit.style or StyleReference(plan.source, edit.region)
        expected_color = change.color or find_foreground(style.image, style.region).color
        color = find_foreground(candidate.pixels, edit.region).color
        color_error += float(np.linalg.norm(color - expected_color))
    return edit_distance, color_error


def _check_region_resolution(crop: WorkingCrop, size: tuple[int, int]) -> None:
    """Raise `UnsupportedEditError` if the region is under one pixel across at the input `size`."""
    if (np.multiply(crop.region.bounds.size, size) / get_image_size(crop.image)).min() < 1:
        raise UnsupportedEditError(
            f"this model resizes the whole image to {size[0]}×{size[1]}, where the region is less "
            "than a pixel across: crop the image, or use a model with inputs.view=window"
        )
