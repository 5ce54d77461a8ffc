"""Local dataset validation, without a cluster."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched, islice

from stedit.config.schema import InputsConfig
from stedit.console import track_progress
from stedit.data.ingest.contact_sheet import render_tile
from stedit.data.ingest.validation import RecordValidator
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import MISSING_IMAGE, IngestStatistics
from stedit.imaging.arrays import Pixels

SHEET_TILES = 24


@dataclass
class Inspection:
    """The statistics and contact sheet tiles of one source."""

    statistics: IngestStatistics = field(default_factory=IngestStatistics)
    tiles: list[Pixels] = field(default_factory=list)
    labels_only: bool = False
    """Whether no image was found, so that `tally` counts only the labels."""


def inspect_sources(
    source: Source, validator: RecordValidator, limit: int | None, inputs: InputsConfig | None
) -> Inspection:
    """Validate the first `limit` records of `source`, or all of them if `limit` is None.

    If `inputs` is given, also render tiles for the first `SHEET_TILES` images with usable regions.
    """
    inspection = Inspection()
    label_stats = IngestStatistics()
    record_count = 0
    thread_count = min(os.cpu_count() or 1, 8) if source.path.is_local else 16
    records = islice(source.read_records(inspection.statistics), limit)
    with (
        ThreadPoolExecutor(thread_count) as pool,
        track_progress("inspect", limit) as update_progress,
    ):
        for batch in batched(records, 4 * thread_count, strict=False):
            for record, result in zip(
                batch, pool.map(validator.validate_record, batch), strict=True
            ):
                inspection.statistics.add(result.statistics)
                needs_tile = len(inspection.tiles) < SHEET_TILES
                if result.sample is None and not inspection.statistics.images:
                    annotations = validator.select_usable_annotations(record, label_stats)
                    label_stats.languages.update(
                        str(annotation.language) for annotation in annotations
                    )
                elif inputs and needs_tile and result.sample and result.sample.labels:
                    inspection.tiles.append(render_tile(result, inputs, record.source_location))
            record_count += len(batch)
            update_progress(record_count, "images")
    has_missing_image = any(
        problem.reason == MISSING_IMAGE for problem in inspection.statistics.skipped
    )
    if has_missing_image and not inspection.statistics.images:
        inspection.labels_only = True
        inspection.statistics.add(label_stats)
    inspection.statistics.require_labels(str(source.path))
    return inspection
