"""A labelled dataset and its reader. A new format needs a function and an entry in `READERS`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import JsonValue

from stedit.data.readers.anyword import read_anyword
from stedit.data.readers.art import read_art
from stedit.data.readers.coco import read_cocotext, read_textocr
from stedit.data.readers.icdar import read_icdar13, read_icdar15, read_mlt
from stedit.data.readers.manifest import read_manifest
from stedit.data.readers.paddle import read_paddle
from stedit.data.readers.plugin import PluginReader
from stedit.data.readers.records import WATERMARK, AnnotatedImage
from stedit.data.readers.rustitw import read_rustitw
from stedit.data.readers.scenepair import read_scenepair
from stedit.data.readers.statistics import IngestStatistics
from stedit.data.readers.thaiocrbench import read_thaiocrbench
from stedit.errors import InputError
from stedit.storage.path import StoragePath

READERS: dict[str, Callable[[StoragePath, IngestStatistics], Iterator[AnnotatedImage]]] = {
    "anyword": read_anyword,
    "art": read_art,
    "cocotext": read_cocotext,
    "icdar13": read_icdar13,
    "icdar15": read_icdar15,
    "manifest": read_manifest,
    "mlt": read_mlt,
    "paddle": read_paddle,
    "rustitw": read_rustitw,
    "scenepair": read_scenepair,
    "textocr": read_textocr,
    "thaiocrbench": read_thaiocrbench,
}
_PLUGIN_SPEC = re.compile(r"\w+(?:\.\w+)*:\w+")
_PLUGIN_SOURCE = re.compile(rf"({_PLUGIN_SPEC.pattern}):(?!//)(.+)")


@dataclass(frozen=True)
class Source:
    """A labelled dataset to read: its format, its path, and whether all of it is test data."""

    format: str
    path: StoragePath
    is_test: bool = False
    plugin: PluginReader | None = None
    """The user's reader, if `format` is MODULE:FUNCTION."""

    @classmethod
    def parse(
        cls,
        spec: str,
        default_format: str | None,
        is_test: bool = False,
        extra: Mapping[str, JsonValue] | None = None,
    ) -> Source:
        """Parse `spec`, which is PATH (in `default_format`) or FORMAT:PATH. The path must exist.

        A format that is MODULE:FUNCTION is imported, and gets the settings `extra`.
        """
        prefix, path = _split_format_prefix(spec)
        format_name = prefix or default_format or ""
        is_plugin = bool(_PLUGIN_SPEC.fullmatch(format_name))
        if not (is_plugin or format_name in READERS):
            message = f"unknown format {format_name!r}" if format_name else "pass --format"
            raise InputError(
                f"{path}: {message}; the formats are {', '.join(READERS)}, or MODULE:FUNCTION for "
                "your own reader"
            )
        location = StoragePath.parse(path).normalize()
        if not location.exists():
            raise InputError(f"{path}: no such file or directory")
        plugin = PluginReader.from_spec(format_name, extra or {}) if is_plugin else None
        return cls(format_name, location, is_test, plugin)

    def __str__(self) -> str:
        return f"{self.format}:{self.path}"

    def read_records(self, stats: IngestStatistics) -> Iterator[AnnotatedImage]:
        """Yield the source's records, and count the rows that cannot be parsed in `stats`."""
        read_source = self.plugin.read_records if self.plugin else READERS[self.format]
        for record in read_source(self.path, stats):
            if self.is_test:  # Watermarked images are excluded from training, but not from tests.
                annotations = (
                    annotation._replace(ignore_reason=None)
                    if annotation.ignore_reason == WATERMARK
                    else annotation
                    for annotation in record.annotations
                )
                record = replace(record, annotations=tuple(annotations), role="test")
            yield record


def _split_format_prefix(spec: str) -> tuple[str | None, str]:
    """Return the FORMAT of FORMAT:PATH, or None if `spec` has no such prefix, and the path."""
    prefix, _, path = spec.partition(":")
    if prefix in READERS:
        return prefix, path
    match = _PLUGIN_SOURCE.fullmatch(spec)
    if match and not Path(spec).exists():
        return match[1], match[2]
    return None, spec
