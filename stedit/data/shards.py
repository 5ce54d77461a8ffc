"""The shard format: Parquet files of pixels and labels, listed in a manifest."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import JsonValue

from stedit.config.schema import SYNTHETIC, Split
from stedit.data.sample import Label, Sample, StyleImage
from stedit.errors import InputError, is_retryable
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.loading import decode_rgb, encode_png
from stedit.storage.path import StoragePath, check_name, compute_checksum
from stedit.storage.record import StrictModel, compute_hash

GROUP_ROWS = 32
"""The row count of a Parquet row group, which is the unit of reading."""

type Row = dict[str, Any]
_FLOAT_LIST = pa.list_(pa.float64())
_LABEL_TYPE = pa.struct(
    [
        ("polygon", _FLOAT_LIST),
        ("source_text", pa.string()),
        ("target_text", pa.string()),
        ("language", pa.string()),
        ("line", _FLOAT_LIST),
        ("color", pa.string()),
        ("font", pa.string()),
    ]
)
_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.binary()),
        ("target", pa.binary()),
        ("style", pa.binary()),
        ("style_polygon", _FLOAT_LIST),
        ("labels", pa.list_(_LABEL_TYPE)),
    ]
)


class Shard(StrictModel):
    """The manifest entry of one Parquet file. `file` is relative to the dataset directory."""

    file: str
    rows: int
    sha256: str
    language: str | None = None
    """The language of all its labels, if the dataset is partitioned by language."""


class Manifest(StrictModel):
    """A dataset's provenance (`origin`) and the shards of each split."""

    format_version: Literal[1] = 1
    origin: dict[str, JsonValue]
    splits: dict[Split, list[Shard]]
    shards_in: str | None = None
    """The sibling dataset that stores the shard files, if this one only lists a subset of them."""


class RowGroup(NamedTuple):
    """A reference to one Parquet row group: its file, its index in the file and its row count."""

    file: StoragePath
    group_index: int
    row_count: int

    def read_rows(self, *columns: str, rows: Sequence[int] | None = None) -> list[Row]:
        """Return all rows, or those at the indices `rows`, with their images still encoded."""
        try:
            with pq.ParquetFile(
                self.file.path, filesystem=self.file.filesystem, page_checksum_verification=True
            ) as parquet:
                table = parquet.read_row_group(self.group_index, columns or None, use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            if is_retryable(error):
                raise
            raise InputError(f"{self.file}: cannot read this shard ({error})") from error
        return (table if rows is None else table.take(rows)).to_pylist()


@dataclass(frozen=True)
class Dataset:
    """A directory with a manifest and shards."""

    directory: StoragePath

    @classmethod
    def from_name(cls, store: StoragePath, name: str) -> Dataset:
        """Validate `name`, and return that dataset of `store`, which need not exist yet."""
        check_name(name, "dataset", (SYNTHETIC,))
        return cls(store / "datasets" / name)

    @classmethod
    def find(cls, store: StoragePath, dataset: str) -> Dataset:
        """Return the existing `dataset`, given as a name in `store`, a path or a URI."""
        store_directories = [] if "/" in dataset else [store / "datasets" / dataset]
        for directory in (*store_directories, StoragePath.parse(dataset)):
            candidate = cls(directory)
            if candidate.exists():
                return candidate
        names = [child.name for child in list_dataset_directories(store) if cls(child).exists()]
        raise InputError(
            f"dataset {dataset!r} is not in {store}, and is not a directory written by "
            f"`stedit prepare` (datasets: {', '.join(names[-10:]) or 'none'})"
        )

    @property
    def exclusions_file(self) -> StoragePath:
        """Return the path of the JSONL file that lists the excluded rows and images."""
        return self.directory / "left-out.jsonl"

    @property
    def review_directory(self) -> StoragePath:
        """Return the directory of the contact sheets that show the pair filters' results."""
        return self.directory / "review"

    @property
    def scratch_directory(self) -> StoragePath:
        """Return the directory that `prepare --name` leases and caches validated images in."""
        return self.directory.parent / f".scratch-{self.name}"

    @property
    def name(self) -> str:
        return self.directory.name

    def exists(self) -> bool:
        return (self.directory / "manifest.json").exists()

    @functools.cached_property
    def manifest(self) -> Manifest:
        return (self.directory / "manifest.json").read_record(Manifest)

    def count_rows(self, split: Split) -> int:
        """Return the row count of `split`."""
        return sum(shard.rows for shard in self.manifest.splits[split])

    def compute_fingerprint(self, split: Split) -> str:
        """Return a hash of the shard checksums of `split`."""
        return compute_hash([shard.sha256 for shard in self.manifest.splits[split]])

    def get_shard_path(self, shard: Shard) -> StoragePath:
        """Return the path of `shard`, which is in another dataset if `shards_in` is set."""
        owner_name = self.manifest.shards_in
        directory = self.directory.parent / owner_name if owner_name else self.directory
        return directory / shard.file

    def list_row_groups(self, split: Split) -> list[RowGroup]:
        """Return the row groups of all shards of `split`."""
        return [
            group
            for shard in self.manifest.splits[split]
            for group in self.list_shard_groups(shard)
        ]

    def list_shard_groups(self, shard: Shard) -> list[RowGroup]:
        """Return the row groups of `shard`, without opening its file."""
        file = self.get_shard_path(shard)
        return [
            RowGroup(file, index, min(GROUP_ROWS, shard.rows - start))
            for index, start in enumerate(range(0, shard.rows, GROUP_ROWS))
        ]

    def write_shard(
        self, split: Split, shard_index: int, rows: Iterable[Row], language: str | None = None
    ) -> Shard:
        table = pa.Table.from_pylist(list(rows), _SCHEMA)
        buffer = pa.BufferOutputStream()
        pq.write_table(
            table,
            buffer,
            row_group_size=GROUP_ROWS,
            compression="none",  # The images are compressed already.
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        )
        file = get_shard_file_name(split, shard_index, language)
        data = buffer.getvalue().to_pybytes()
        (self.directory / file).write_bytes(data)
        return Shard(file=file, rows=len(table), sha256=compute_checksum(data), language=language)

    def find_written_shard(self, split: Split, shard_index: int) -> Shard | None:
        """Return the manifest entry for an existing shard file, or None if missing or corrupt."""
        file = get_shard_file_name(split, shard_index)
        if not (self.directory / file).exists():
            return None
        data = (self.directory / file).read_bytes()
        try:
            table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
        except OSError, pa.ArrowInvalid:
            return None
        return Shard(file=file, rows=len(table), sha256=compute_checksum(data))

    def write_manifest(self, manifest: Manifest) -> None:
        """Write `manifest`. Call this last: the dataset exists as soon as its manifest does."""
        (self.directory / "manifest.json").write_record(manifest)

    def delete(self) -> None:
        """Delete the directory. The manifest goes first, so no part looks complete."""
        (self.directory / "manifest.json").delete()
        self.directory.delete()


def list_dataset_directories(store: StoragePath) -> list[StoragePath]:
    """Return the directory of each dataset in `store`, including those without a manifest."""
    directory = store / "datasets"
    return directory.list_directories() if directory.exists() else []


def get_shard_file_name(split: Split, shard_index: int, language: str | None = None) -> str:
    prefix = f"{language}-" if language else ""
    return f"{split}/{prefix}{shard_index:05d}.parquet"


def serialize_sample(sample: Sample) -> Row:
    return {
        "id": sample.id,
        "source": sample.encoded_source or encode_png(sample.source),
        "target": None if sample.target is None else encode_png(sample.target),
        "style": None if sample.style is None else encode_png(sample.style.image),
        "style_polygon": None if sample.style is None else sample.style.polygon.ravel(),
        "labels": [
            vars(label) | {"polygon": label.polygon.ravel().tolist()} for label in sample.labels
        ],
    }


def deserialize_sample(row: Row) -> Sample:
    labels = tuple(map(_deserialize_label, row["labels"]))
    style = None
    if row["style"] is not None:
        style = StyleImage(decode_rgb(row["style"]), np.reshape(row["style_polygon"], (-1, 2)))
    target = None if row["target"] is None else decode_rgb(row["target"])
    return Sample(row["id"], decode_rgb(row["source"]), labels, target, style)


def _deserialize_label(fields: dict[str, Any]) -> Label:
    label = Label(**fields)
    polygon = np.reshape(label.polygon, (-1, 2))
    text_box = None if label.line is None else NormalizedBox(*label.line)
    return replace(label, polygon=polygon, line=text_box)
