"""Scoring of a predictor's output images against evaluation samples."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import mode
from typing import NamedTuple

import numpy as np

from stedit.evaluation import anytext
from stedit.evaluation.protocols import EvaluationSample
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import Edit
from stedit.imaging.loading import encode_png
from stedit.imaging.placeholder import is_placeholder
from stedit.imaging.region import Box, Region
from stedit.imaging.window import MASK_FILL_VALUE, get_image_size, resize_image
from stedit.languages import LANGUAGES, UNDETERMINED, detect_script, split_graphemes
from stedit.metrics.color_font import find_nearest_font, matches_color
from stedit.metrics.image_quality import (
    ImageOutcome,
    RegionOutcome,
    compute_foreground_color_error,
    compute_psnr_ssim,
)
from stedit.metrics.style import matches_style
from stedit.ocr.recognizers import Recognizers, crop_text_line, normalize_ocr_text
from stedit.runs.results import EvaluationConfig, ExampleEdit

_MAX_EXAMPLE_SIDE = 320
_MAX_EXAMPLES_PER_IMAGE = 4
MAX_WORST_EXAMPLES = 12


class ScoredPredictions(NamedTuple):
    """The outcome of each image, and example crops for the report."""

    images: list[ImageOutcome]
    examples: list[ExampleEdit]


class RankedExample(NamedTuple):
    sort_key: tuple[float, float, float]
    """Lower for a worse edit."""
    example: ExampleEdit


def score_predictions(
    samples: Sequence[EvaluationSample],
    predictions: Sequence[Pixels | None],
    config: EvaluationConfig,
    max_examples: int = 0,
    legible: Iterator[bool] | None = None,
) -> ScoredPredictions:
    """Return the outcomes of `predictions`, one per sample, and up to `max_examples` examples.

    A missing prediction is scored as a gray image whose recognized text is empty. `legible` yields
    whether OCR reads each region's ground truth, if another evaluation has already computed that.
    """
    outputs = [
        np.full_like(sample.source, MASK_FILL_VALUE) if prediction is None else prediction
        for sample, prediction in zip(samples, predictions, strict=True)
    ]
    target_texts = [[edit.text for edit in sample.edits] for sample in samples]
    recognized_texts = _recognize_regions(samples, outputs, target_texts, config)
    if legible is None:
        legible = _check_reference_legibility(samples, config)

    scored = ScoredPredictions([], [])
    for sample, prediction, output in zip(samples, predictions, outputs, strict=True):
        is_missing = prediction is None
        outcomes = []
        for index in range(len(sample.edits)):
            recognized = next(recognized_texts)
            if recognized:
                recognized = "" if is_missing else _normalize_text(recognized, config)
            outcomes.append(_score_region(sample, index, output, recognized, next(legible), config))
            if len(scored.examples) < max_examples and index < _MAX_EXAMPLES_PER_IMAGE:
                scored.examples.append(_create_example(sample, index, output, recognized))
        scored.images.append(_score_image(sample, output, outcomes, is_missing, config))
    return scored


def find_worst_examples(
    samples: Sequence[EvaluationSample],
    predictions: Sequence[Pixels | None],
    images: Sequence[ImageOutcome],
) -> list[RankedExample]:
    """Return the worst `MAX_WORST_EXAMPLES` edits, worst first. `images` are their outcomes.

    Missing predictions are skipped, because they have no image to show.
    """
    candidates = [
        (outcome, sample, index, prediction)
        for sample, prediction, image in zip(samples, predictions, images, strict=True)
        if prediction is not None
        for index, outcome in enumerate(image.regions)
    ]
    candidates.sort(key=lambda candidate: _get_sort_key(candidate[0]))
    return [
        RankedExample(
            _get_sort_key(outcome),
            _create_example(sample, index, prediction, outcome.recognized_text),
        )
        for outcome, sample, index, prediction in candidates[:MAX_WORST_EXAMPLES]
    ]


def keep_worst_examples(examples: Iterable[RankedExample]) -> list[RankedExample]:
    """Return the worst `MAX_WORST_EXAMPLES` of `examples`, worst first. Ties keep their order."""
    return heapq.nsmallest(MAX_WORST_EXAMPLES, examples, key=lambda example: example.sort_key)


def _get_sort_key(outcome: RegionOutcome) -> tuple[float, float, float]:
    """Return a key that orders edits by NED, then by style mismatches, then by color error."""
    metrics = outcome.metrics
    style_matches = sum(metrics.get(f"{name}_match", 1) for name in ("style", "color", "font"))
    return metrics.get("ned", 1), style_matches, -outcome.ink_error


def _get_reference_image(sample: EvaluationSample) -> Pixels:
    """Return the reference for OCR accuracy and style: the ground truth, or else the source."""
    return sample.source if sample.ground_truth is None else sample.ground_truth


def _get_reference_texts(sample: EvaluationSample) -> list[str]:
    """Return the text that each region of `sample`'s reference image shows."""
    return sample.old_texts if sample.ground_truth is None else [edit.text for edit in sample.edits]


def _normalize_text(text: str, config: EvaluationConfig) -> str:
    """Return `text` in the form in which it is compared. AnyText-benchmark compares raw text."""
    return text if config.preset == "anytext" else normalize_ocr_text(text)


def _check_reference_legibility(
    samples: Sequence[EvaluationSample], config: EvaluationConfig
) -> Iterator[bool]:
    """Yield for each region whether OCR reads its text correctly in the reference image."""
    images = list(map(_get_reference_image, samples))
    texts = list(map(_get_reference_texts, samples))
    recognized_texts = _recognize_regions(samples, images, texts, config)
    for recognized, text in zip(recognized_texts, chain(*texts), strict=True):
        expected = _normalize_text(text, config)
        yield recognized is not None and _normalize_text(recognized, config) == expected


def _score_region(
    sample: EvaluationSample,
    index: int,
    output: Pixels,
    recognized: str | None,
    is_legible: bool,
    config: EvaluationConfig,
) -> RegionOutcome:
    """Return the outcome of edit `index`, whose normalized OCR text in `output` is `recognized`."""
    edit = sample.edits[index]
    reference = _get_reference_image(sample)
    expected = _normalize_text(edit.text, config)
    old_text = _normalize_text(sample.old_texts[index], config)
    is_copied = recognized == old_text
    if recognized is not None and recognized != expected and is_placeholder(recognized):
        is_copied = True  # Reproducing the redaction's placeholder counts as copying.
    psnr = ssim = None
    if sample.ground_truth is not None and not sample.styles:
        psnr, ssim = compute_psnr_ssim(sample.ground_truth, output, edit.region)
    color_match = font_match = None
    if config.looks and edit.text:
        color, font = sample.styles[index]
        color_match = matches_color(output, edit.region, color, reference)
        fonts = config.looks.fonts
        font_match = find_nearest_font(output, edit.region, edit.text, fonts, reference) == font
    text_pair = (_get_reference_texts(sample)[index], edit.text)
    return RegionOutcome(
        language=_get_reporting_language(edit),
        script=detect_script(edit.text),
        length=len(split_graphemes(edit.text)),
        polygon=edit.region.quad.astype(float).round(2).ravel().tolist(),
        source_text=old_text,
        target_text=expected,
        recognized_text=recognized,
        is_copied=is_copied,
        is_ground_truth_recognized=is_legible,
        ink_error=compute_foreground_color_error(reference, output, edit.region, text_pair),
        style_match=matches_style(reference, output, edit.region, text_pair),
        psnr=psnr,
        ssim=ssim,
        color_match=color_match,
        font_match=font_match,
    )


def _score_image(
    sample: EvaluationSample,
    output: Pixels,
    outcomes: list[RegionOutcome],
    is_missing: bool,
    config: EvaluationConfig,
) -> ImageOutcome:
    """Return the region `outcomes` together with the whole-image measurements of `output`."""
    perceived = None
    if config.inception:
        from stedit.metrics.perceptual import load_perceptual_metrics  # Imports torchvision.

        metrics = load_perceptual_metrics(config.inception)
        perceived = metrics.compare_images(_get_reference_image(sample), output)
    language = mode(outcome.language for outcome in outcomes)
    return ImageOutcome(sample.name, outcomes, language, is_missing, perceived)


def _create_example(
    sample: EvaluationSample, index: int, output: Pixels, recognized: str | None
) -> ExampleEdit:
    edit = sample.edits[index]
    return ExampleEdit(
        before=_encode_example_crop(sample.source, edit.region),
        after=_encode_example_crop(output, edit.region),
        truth=None
        if sample.ground_truth is None
        else _encode_example_crop(sample.ground_truth, edit.region),
        wanted=edit.text,
        read=recognized,
    )


def _get_reporting_language(edit: Edit) -> str:
    """Return the edit's language, or `UNDETERMINED` if its text is in another script.

    For example, ASCII digits on an Arabic sign do not measure how well Arabic is generated.
    """
    language = LANGUAGES.get(str(edit.language))
    if language and language.script != detect_script(edit.text):
        return UNDETERMINED
    return str(edit.language)


def _recognize_regions(
    samples: Sequence[EvaluationSample],
    images: Sequence[Pixels],
    texts: Sequence[Sequence[str]],
    config: EvaluationConfig,
) -> Iterator[str | None]:
    """Return the recognized text of every edit's region. `texts` only select the recognizers."""
    crop_region = anytext.crop_benchmark_line if config.preset == "anytext" else crop_text_line
    crops = [
        crop_region(image, edit.region)
        for sample, image in zip(samples, images, strict=True)
        for edit in sample.edits
    ]
    return iter(Recognizers(config.recognisers).recognize_lines(crops, list(chain(*texts))))


def _encode_example_crop(image: Pixels, region: Region) -> bytes:
    """Return a PNG of `region` and a margin, at most `_MAX_EXAMPLE_SIDE` pixels on a side."""
    corners = np.reshape(region.bounds, (2, 2))
    box = Box.from_points(corners, get_image_size(image), pad=round(0.4 * region.extent[1]))
    scale = min(1.0, _MAX_EXAMPLE_SIDE / max(box.size))
    width, height = (max(1, round(side * scale)) for side in box.size)
    return encode_png(resize_image(image[box.slices], (width, height)))
