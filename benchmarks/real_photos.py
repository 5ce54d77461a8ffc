"""Writes four words into every readable region of ICDAR 2015 photos, and reads them back."""

import json
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from stedit import Editor
from stedit.data.ingest.validation import RecordValidator
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.imaging.arrays import Pixels
from stedit.imaging.loading import to_rgb
from stedit.imaging.region import Box, Region
from stedit.imaging.saving import encode_image
from stedit.imaging.window import Window, get_image_size
from stedit.metrics.image_quality import compute_foreground_color_error
from stedit.ocr.recognizers import Recognizers

WORDS = ("HARBOR", "Quiet", "velvet", "4072")


def main(
    directory: Annotated[Path, typer.Argument(help="Contains img_N.jpg and gt_img_N.txt.")],
    model: str = "best",
    store: str | None = None,
    sheet: Annotated[Path | None, typer.Option(help="Save the polygon edits as a PNG.")] = None,
) -> None:
    editor = Editor.load(model, store)
    recognizer = Recognizers()
    labeled = list(_read_regions(directory))
    readable = [
        (image, region)
        for image, region, text in labeled
        if recognizer.recognize_region(image, region).casefold() == text.casefold()
    ]
    report: dict[str, Any] = {"regions": len(labeled), "readable": len(readable)}
    for region_format in ("polygon", "box", "whole_crop"):
        matches = []
        errors = []
        changed_count = 0
        rows = []
        for entry in readable:
            image, region, region_arguments = _build_region_arguments(region_format, *entry)
            results = [
                _round_trip_png(editor.edit(image, word, **region_arguments)) for word in WORDS
            ]
            outside = ~region.crop_mask(Box(0, 0, *get_image_size(image)))
            matches += [
                recognizer.recognize_region(result, region) == word
                for result, word in zip(results, WORDS, strict=True)
            ]
            errors += [compute_foreground_color_error(image, result, region) for result in results]
            changed_count += sum(int((result != image).any(2)[outside].sum()) for result in results)
            window = Window.from_region(region, (240, 80), (30, 16))
            rows.append(np.hstack([window.render_view(pixels) for pixels in (image, *results)]))
        report[region_format] = {
            "edits": len(matches),
            "accuracy": round(fmean(matches), 3),
            "median_ink_error": round(median(errors), 1),
            "pixels_changed_outside": changed_count,
        }
        if sheet and region_format == "polygon":
            Image.fromarray(np.vstack(rows)).save(sheet)
    print(json.dumps(report))


def _read_regions(directory: Path) -> Iterator[tuple[Pixels, Region, str]]:
    validator = RecordValidator("DejaVuSans", max_side=2048)
    for record in Source.parse(str(directory), "icdar15").read_records(IngestStatistics()):
        if sample := validator.validate_record(record).sample:
            yield from ((sample.source, sample.get_region(x), x.source_text) for x in sample.labels)


def _build_region_arguments(
    region_format: str, image: Pixels, region: Region
) -> tuple[Pixels, Region, dict[str, Any]]:
    """Return the image, region and `edit` arguments for a `region_format`."""
    if region_format == "polygon":
        return image, region, {"polygon": region.quad}
    if region_format == "box":
        return image, Region.from_box(region.bounds, get_image_size(image)), {"box": region.bounds}
    crop = image[region.bounds.slices]
    mask = np.ones(crop.shape[:2], bool)
    return crop, Region.from_mask(mask), {"mask": mask}


def _round_trip_png(image: Image.Image) -> Pixels:
    return to_rgb(Image.open(BytesIO(encode_image(image, Path("edited.png")))))


if __name__ == "__main__":
    typer.run(main)
