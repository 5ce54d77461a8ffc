"""An evaluation's predictions file: Parquet, with one row per region, in dataset order."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from stedit.metrics.image_quality import REGION_METRICS, ImageOutcome
from stedit.storage.path import StoragePath
from stedit.storage.retry import retry_storage_operation

_SCHEMA = pa.schema(
    [
        ("image", pa.string()),
        ("image_index", pa.int64()),
        ("region", pa.int64()),
        ("language", pa.string()),
        ("length", pa.int64()),
        ("source_text", pa.string()),
        ("target_text", pa.string()),
        ("recognized_text", pa.string()),
        ("missing", pa.bool_()),
        *((name, pa.float64()) for name in (*REGION_METRICS, "lpips")),
        ("script", pa.string()),
        ("polygon", pa.list_(pa.float64())),
    ]
)
_ROW_GROUP_SIZE = 8192


class PredictionsWriter:
    """Appends rows to a Parquet stream, and buffers about `_ROW_GROUP_SIZE` of them at most."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._batches: list[pa.RecordBatch] = []

    def add_images(self, indices: Sequence[int], images: Sequence[ImageOutcome]) -> None:
        """Append the regions of `images`, whose indices in the split are `indices`."""
        pairs = zip(indices, images, strict=True)
        rows = [row for index, image in pairs for row in _iterate_rows(index, image)]
        self._batches.append(pa.RecordBatch.from_pylist(rows, _SCHEMA))
        if sum(map(len, self._batches)) >= _ROW_GROUP_SIZE:
            self.flush()

    def flush(self) -> None:
        if self._batches:
            self._writer.write_table(pa.Table.from_batches(self._batches))
            self._batches.clear()


@contextmanager
def open_predictions_writer(file: StoragePath) -> Iterator[PredictionsWriter]:
    """Yield a writer whose rows replace `file` atomically, if the context exits without error."""
    with TemporaryFile() as local_file:
        with pq.ParquetWriter(local_file, _SCHEMA) as parquet_writer:
            writer = PredictionsWriter(parquet_writer)
            yield writer
            writer.flush()
        retry_storage_operation(lambda: _publish_file(local_file, file))


def read_legibility(file: StoragePath, indices: Sequence[int]) -> list[bool] | None:
    """Return whether OCR read the ground truth of each region of the images at `indices`.

    `file` has the predictions of any predictor on those images. Return None if it is unreadable.
    """
    filters = [("image_index", ">=", min(indices)), ("image_index", "<=", max(indices))]
    try:
        table = pq.read_table(
            file.path,
            filesystem=file.filesystem,
            columns=["ceiling"],
            filters=filters,
            use_threads=False,
        )
    except OSError, pa.ArrowInvalid:
        return None
    return list(map(bool, table["ceiling"].to_pylist()))


def _iterate_rows(image_index: int, image: ImageOutcome) -> Iterator[dict[str, Any]]:
    for region_index, region in enumerate(image.regions):
        row = {
            "image": image.name,
            "image_index": image_index,
            "region": region_index,
            "language": region.language,
            "length": region.length,
            "source_text": region.source_text,
            "target_text": region.target_text,
            "recognized_text": region.recognized_text,
            "missing": image.is_missing,
            "script": region.script,
            "polygon": region.polygon,
            **region.metrics,
        }
        if image.perceptual and region_index == 0:
            row["lpips"] = image.perceptual.lpips
        yield row


def _publish_file(source: BinaryIO, destination: StoragePath) -> None:
    """Stream `source` to a hidden file beside `destination`, and then rename it."""
    filesystem = destination.filesystem
    if destination.is_local:
        filesystem.create_dir(destination.parent.path)
    temporary_file = destination.parent / f".{uuid.uuid4().hex}.partial"
    source.seek(0)
    try:
        with filesystem.open_output_stream(temporary_file.path, compression=None) as stream:
            shutil.copyfileobj(source, stream)
        filesystem.move(temporary_file.path, destination.path)
    finally:
        temporary_file.delete()
