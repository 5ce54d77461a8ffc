"""Export of evaluation samples as plain files, for a system that stedit cannot run."""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from stedit.data.shards import Dataset, deserialize_sample
from stedit.errors import InputError
from stedit.evaluation.protocols import EvaluationSample, build_evaluation_sample
from stedit.evaluation.selection import ImageSelection, get_sample_names
from stedit.imaging.loading import encode_png
from stedit.imaging.region import Box
from stedit.imaging.window import get_image_size
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import StoragePath

_INCOMPLETE_MARKER = "export-incomplete"


def export_evaluation_samples(
    dataset: Dataset, config: EvaluationConfig, output_directory: StoragePath
) -> int:
    """Write images/, masks/ and edits.jsonl, and return the number of images.

    `output_directory` must be empty, or hold an interrupted export of the same dataset and config.
    """
    marker = output_directory / _INCOMPLETE_MARKER
    export_id = f"{dataset.directory}\n{config.model_dump_json()}\n".encode()
    is_occupied = output_directory.exists() and (
        output_directory.is_file() or output_directory.list_children()
    )
    if is_occupied and not (marker.exists() and marker.read_bytes() == export_id):
        raise InputError(f"--export {output_directory} is not empty: pass a new directory")
    marker.write_bytes(export_id)
    lines = []
    for sample in _iterate_samples(dataset, config):
        files = _write_image_and_mask(sample, output_directory)
        protocol = config.preset or config.protocol
        edits = _describe_edits(sample)
        task = {"name": sample.name, "protocol": protocol, **files, "edits": edits}
        lines.append(json.dumps(task, ensure_ascii=False))
    (output_directory / "edits.jsonl").write_bytes("".join(f"{line}\n" for line in lines).encode())
    marker.delete()
    return len(lines)


def _iterate_samples(dataset: Dataset, config: EvaluationConfig) -> Iterator[EvaluationSample]:
    names = get_sample_names(dataset, config.split)
    selection = ImageSelection(dataset, config.split, config.limit)
    for indices in map(selection.get_indices, range(selection.part_count)):
        for index, row in zip(indices, selection.read_rows(indices), strict=True):
            yield build_evaluation_sample(deserialize_sample(row), config, names[index])


def _write_image_and_mask(
    sample: EvaluationSample, output_directory: StoragePath
) -> dict[str, str]:
    """Write the source image and the mask of all regions, and return their relative paths."""
    image_box = Box(0, 0, *get_image_size(sample.source))
    mask = reduce(np.logical_or, (edit.region.crop_mask(image_box) for edit in sample.edits))
    mask_rgb = np.dstack([255 * mask.view(np.uint8)] * 3)
    files = {"image": f"images/{sample.name}.png", "mask": f"masks/{sample.name}.png"}
    (output_directory / files["image"]).write_bytes(encode_png(sample.source))
    (output_directory / files["mask"]).write_bytes(encode_png(mask_rgb))
    return files


def _describe_edits(sample: EvaluationSample) -> list[dict[str, Any]]:
    """Return the `edits` entries of `sample` in edits.jsonl."""
    entries = [
        {
            "polygon": edit.region.quad.round(2).tolist(),
            "old_text": old_text,
            "text": edit.text,
            "language": edit.language,
        }
        for edit, old_text in zip(sample.edits, sample.old_texts, strict=True)
    ]
    for entry, edit, style in zip(entries, sample.edits, sample.styles, strict=False):
        entry |= style._asdict() | {"instruction": edit.instruction}
    return entries
