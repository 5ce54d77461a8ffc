"""CPU time of the built-in augmentations: `python -m benchmarks.augmentation FORMAT:PATH`."""

import sys
import time
from random import Random

import cv2

from stedit.config.loader import load_recipe
from stedit.data.augmentation import augment_sample
from stedit.data.ingest.validation import RecordValidator
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.workflows.defaults import MAX_IMAGE_SIDE


def main(source: str) -> None:
    cv2.setNumThreads(1)
    validator = RecordValidator(load_recipe().inputs.glyph_font, MAX_IMAGE_SIDE)
    records = Source.parse(source, None).read_records(IngestStatistics())
    results = map(validator.validate_record, records)
    samples = [result.sample for result in results if result.sample and result.is_accepted]
    for recipe_name in ("nano", "diffste", "paper"):
        for key in ("augment.color", "augment.geometry"):
            recipe = load_recipe(recipe_name, [f"{key}=1"])
            start_time = time.process_time()
            changed_count = sum(
                augment_sample(sample, Random(seed), recipe) is not sample
                for seed, sample in enumerate(samples)
            )
            milliseconds = 1000 * (time.process_time() - start_time) / len(samples)
            changed = f"{changed_count} of {len(samples)} changed"
            print(f"{recipe_name:<8} {key:<17} {milliseconds:5.1f} ms per sample, {changed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
