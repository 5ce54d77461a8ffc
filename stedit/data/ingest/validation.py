"""Validation of records and their conversion to samples, shared by `inspect` and `prepare`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from shapely import Polygon

from stedit.data.ingest.images import LoadedImage, UnusableImageError, load_dataset_image
from stedit.data.ingest.pair_filters import Rejection, filter_pair
from stedit.data.readers.files import get_stem
from stedit.data.readers.records import AnnotatedImage, Annotation, EditedTarget
from stedit.data.readers.statistics import BAD_ROW, NO_FONT, TOO_SMALL, IngestStatistics, Problem
from stedit.data.sample import Label, Sample
from stedit.errors import InputError
from stedit.imaging.arrays import Points
from stedit.imaging.region import MAX_POINTS, Box, Region, get_box_corners
from stedit.imaging.text_rendering import MAX_CHARACTERS, check_drawable, clean_text
from stedit.imaging.window import get_image_size, resize_image
from stedit.languages import detect_language, get_language_code


class ValidationResult(NamedTuple):
    sample: Sample | None
    """None if an image or the edited text is invalid. It has no labels if no region is usable."""
    statistics: IngestStatistics
    rejection: Rejection | None = None

    @property
    def is_accepted(self) -> bool:
        return bool(self.sample and self.sample.labels and not self.rejection)


@dataclass(frozen=True)
class RecordValidator:
    glyph_font: str
    max_side: int
    language: str | None = None
    """The default for annotations that declare no language."""
    included_languages: tuple[str, ...] = ()
    """The languages to keep; empty for all."""

    def validate_record(self, record: AnnotatedImage) -> ValidationResult:
        """Load the image of `record` and validate its annotations, and its pair if it has one."""
        stats = IngestStatistics()
        try:
            image = load_dataset_image(record.image, self.max_side, record.size)
            target = None
            if record.edited_target:
                target = load_dataset_image(record.edited_target.image, self.max_side)
        except UnusableImageError as error:
            stats.record_skipped(record.source_location, error.reason, str(error))
            return ValidationResult(None, stats)
        stats.images += 1
        labels = []
        for annotation in self.select_usable_annotations(record, stats):
            with stats.catch_row_errors(annotation.source_location):
                polygon = _compute_polygon(annotation, record, image)
                if polygon is None:
                    stats.ignored[TOO_SMALL] += 1
                else:
                    language = str(annotation.language)
                    labels.append(Label(polygon, annotation.text, annotation.text, language))
        sample = Sample(
            get_stem(record.name), image.pixels, tuple(labels), encoded_source=image.encoded_bytes
        )
        if record.edited_target and target and labels:
            return self._validate_pair(record, record.edited_target, sample, target, stats)
        stats.languages.update(label.language for label in labels)
        return ValidationResult(sample, stats)

    def select_usable_annotations(
        self, record: AnnotatedImage, stats: IngestStatistics
    ) -> list[Annotation]:
        """Return the annotations of `record` with usable text, normalized and with a language.

        The other annotations are counted in `stats`.
        """
        annotations = []
        image_text = "".join(annotation.text for annotation in record.annotations)
        for annotation in record.annotations:
            if reason := _get_ignore_reason(annotation):
                stats.ignored[reason] += 1
                continue
            text = clean_text(annotation.text)
            declared_language = (
                annotation.language if get_language_code(annotation.language) else self.language
            )
            language = detect_language(text, declared_language, image_text)
            if self.included_languages and language not in self.included_languages:
                stats.ignored["another language"] += 1
                continue
            try:
                check_drawable(text, self.glyph_font, language)
                annotations.append(annotation._replace(text=text, language=language))
            except InputError as error:
                stats.record_skipped(annotation.source_location, NO_FONT, str(error))
        return annotations

    def _validate_pair(
        self,
        record: AnnotatedImage,
        edited: EditedTarget,
        sample: Sample,
        target: LoadedImage,
        stats: IngestStatistics,
    ) -> ValidationResult:
        """Add `target` to `sample`, and apply the pair filters unless `edited` is curated."""
        try:
            text = clean_text(edited.text)
            check_drawable(text, self.glyph_font)
        except InputError as error:
            stats.record_skipped(record.source_location, BAD_ROW, f"edited text: {error}")
            return ValidationResult(None, stats)
        [source_label] = sample.labels
        language = detect_language(text, source_label.language)
        label = replace(source_label, target_text=text, language=language)
        pair = replace(sample, labels=(label,), target=target.pixels)
        rejection = None
        if edited.is_curated:
            pair = replace(pair, target=resize_image(target.pixels, get_image_size(pair.source)))
        else:
            pair, rejection = filter_pair(
                pair, has_polygon=record.annotations[0].points is not None
            )
        if rejection:
            stats.rejected.append(Problem(record.source_location, *rejection))
        else:
            stats.pairs += 1
            stats.languages[label.language] += 1
        return ValidationResult(pair, stats, rejection)


def _get_ignore_reason(annotation: Annotation) -> str | None:
    """Return why `annotation` is excluded or has an unusable text or polygon, else None."""
    if annotation.ignore_reason:
        return annotation.ignore_reason
    text = annotation.text.replace("\ufeff", "").strip()
    if not text:
        return "no text"
    if len(text.splitlines()) > 1:
        return "several lines"
    if len(annotation.text) > MAX_CHARACTERS:
        return f"over {MAX_CHARACTERS} characters"
    if annotation.points is not None and len(annotation.points) < 6:
        return "no outline"
    return None


def _compute_polygon(
    annotation: Annotation, record: AnnotatedImage, image: LoadedImage
) -> Points | None:
    """Return the polygon in the coordinates of `image.pixels`, or None if it is too small.

    Raise `ValueError` if it has over `MAX_POINTS` points, is out of range or is outside `image`.
    """
    size = get_image_size(image.pixels)
    if annotation.points is None:
        points = get_box_corners(0, 0, *size)
    else:
        scale = np.divide(size, record.grid_size or image.full_size)
        points = np.reshape(annotation.points, (-1, 2)) * scale
    if len(points) > MAX_POINTS or not np.abs(points).max() < 1e6:
        raise ValueError(f"polygon has over {MAX_POINTS} points, or a coordinate is out of range")
    if np.ptp(points, axis=0).min() > 0 and 0 in Box.from_points(points, size).size:
        width, height = image.full_size
        raise ValueError(f"region is outside the {width}×{height} image")
    if not Polygon(points).is_valid:  # A self-intersecting polygon would mask only half the text.
        points = cv2.convexHull(points.astype(np.float32))[:, 0].astype(np.float64)
    try:
        Region.from_polygon(points, size)
    except InputError:
        return None
    return points
