"""Dataset validation, and conversion of labeled images or synthetic scenes to shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stedit.config.loader import DEFAULT_RECIPE, load_recipe
from stedit.config.schema import Recipe, Split
from stedit.data.ingest.building import build_dataset, read_labels
from stedit.data.ingest.chunks import IngestConfig
from stedit.data.ingest.contact_sheet import encode_sheet, is_sheet
from stedit.data.ingest.inspection import inspect_sources
from stedit.data.ingest.validation import RecordValidator
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics, Problem
from stedit.data.shards import Dataset
from stedit.errors import InputError
from stedit.imaging.saving import get_image_format
from stedit.languages import parse_language
from stedit.storage.path import StoragePath, open_store
from stedit.training.data_checks import check_data, find_unused_data_keys
from stedit.workflows.arguments import (
    LanguageCodes,
    Overrides,
    PathLike,
    RecipeLike,
    StoreLike,
    collect_overrides,
    list_overrides,
    parse_language_codes,
)
from stedit.workflows.defaults import (
    HOLDOUT_FRACTION,
    MAX_HOLDOUT_IMAGES,
    MAX_IMAGE_SIDE,
    MAX_SKIPPED_FRACTION,
)
from stedit.workflows.session import open_ray_session


@dataclass(frozen=True)
class DatasetInspection:
    statistics: IngestStatistics
    problems: list[Problem]
    labels_only: bool
    """True if no image was found, so that regions were counted from the labels alone."""
    stop_reason: str | None
    """The reason why `prepare_dataset` would reject the source, or None."""
    sheet: Path | None


@dataclass(frozen=True)
class PreparedDataset:
    dataset: StoragePath
    splits: dict[Split, int]
    """The sample count of each split."""
    statistics: IngestStatistics | None = None
    """None for synthetic scenes."""
    problems: Sequence[Problem] = ()
    copy_count: int = 0
    """The number of training images that duplicate held-out ones. Each is in `problems`."""
    review: StoragePath | None = None
    """The directory of contact sheets for filtered pairs."""

    @property
    def name(self) -> str:
        return self.dataset.name

    @property
    def left_out(self) -> StoragePath:
        return Dataset(self.dataset).exclusions_file


def inspect_dataset(
    source: PathLike,
    *,
    file_format: str | None = None,
    sheet: str | Path | None = None,
    overwrite: bool = False,
    limit: int | None = None,
    language: str | None = None,
    only: LanguageCodes = None,
    max_side: int = MAX_IMAGE_SIDE,
    recipe: RecipeLike = DEFAULT_RECIPE,
    overrides: Overrides = None,
) -> DatasetInspection:
    """Count the text regions of `source` and report unusable records, without a Ray cluster.

    `file_format`, `language`, `only`, `max_side` and `overrides` are as for `prepare_dataset`.

    Args:
        source: A directory, label file or URI, optionally as FORMAT:PATH.
        sheet: The output path of a contact sheet: the first 24 images with regions and prompts.
        overwrite: Whether `sheet` may replace a file that is not a contact sheet.
        limit: The maximum number of images to read.

    Returns:
        The counts, the skipped and rejected records, and the reason, if any, why
        `prepare_dataset` would reject `source`.

    Raises:
        InputError: `source` has no readable label, or `sheet` has an unsupported suffix or would
            replace another file without `overwrite`.
    """
    resolved_recipe = load_recipe(str(recipe), list_overrides(overrides))
    parsed_source = Source.parse(str(source), file_format, extra=resolved_recipe.extra)
    sheet_file = Path(sheet).expanduser() if sheet else None
    if sheet_file:
        get_image_format(sheet_file)
        if sheet_file.exists() and not overwrite and not is_sheet(sheet_file):
            raise InputError(
                f"--sheet {sheet_file} exists and is not a contact sheet: choose another path, or "
                "pass --overwrite"
            )
    validator = _create_validator(resolved_recipe, max_side, language, only)
    sheet_inputs = resolved_recipe.inputs if sheet_file else None
    result = inspect_sources(parsed_source, validator, limit, sheet_inputs)
    if sheet_file and result.tiles:
        StoragePath.parse(sheet_file).write_bytes(encode_sheet(result.tiles, sheet_file))
    statistics = result.statistics
    stop_reason = statistics.describe_excess_skips(MAX_SKIPPED_FRACTION)
    if not stop_reason:
        stop_reason = statistics.describe_empty_source()
    return DatasetInspection(
        statistics=statistics,
        problems=statistics.skipped + statistics.rejected,
        labels_only=result.labels_only,
        stop_reason=stop_reason,
        sheet=sheet_file if result.tiles else None,
    )


def prepare_dataset(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    file_format: str | None = None,
    test: PathLike | Sequence[PathLike] = (),
    holdout: float | None = None,
    make_pairs: int | None = None,
    language: str | None = None,
    only: LanguageCodes = None,
    max_side: int = MAX_IMAGE_SIDE,
    max_skipped: float = MAX_SKIPPED_FRACTION,
    name: str | None = None,
    recipe: RecipeLike = DEFAULT_RECIPE,
    overrides: Overrides = None,
    store: StoreLike = None,
    address: str | None = None,
) -> PreparedDataset:
    """Write labeled images to the store as shards, or synthetic scenes if no source is given.

    Args:
        sources: One or more paths or URIs, each optionally as FORMAT:PATH.
        file_format: The format of sources without a FORMAT: prefix. MODULE:FUNCTION names your
            own reader: `function(path, extra)` yields `ImageRecord` objects.
        test: Test-only sources. Their images are never used for training.
        holdout: The fraction of each source's images held out for testing. Defaults to 0.2 and
            at most 5,000 images, or to 0 if `test` is given. An explicit fraction has no cap.
        make_pairs: The number of pairs to generate from the images.
        language: The language code for labels that specify none.
        only: The languages to keep. Regions in other languages are dropped.
        max_side: The maximum image side, in pixels. Larger images are downscaled.
        max_skipped: The maximum fraction of a source's images or rows that may be invalid.
        name: The dataset's name. Defaults to a hash of the content.
        overrides: Recipe overrides. A reader plug-in gets those under `extra`.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        The dataset's path, split sizes and ingest statistics. Other workflows accept it as
        `dataset`.

    Raises:
        InputError: A source cannot be read or exceeds `max_skipped`, a fraction is outside
            [0, 1], or an argument or override does not apply to this kind of dataset.
    """
    for option, fraction in (("holdout", holdout), ("max_skipped", max_skipped)):
        if fraction is not None and not 0 <= fraction <= 1:
            raise InputError(f"{option} must be from 0 to 1, not {fraction}")
    store = open_store(store)
    override_list = collect_overrides(store, overrides)
    resolved_recipe = load_recipe(str(recipe), override_list)
    parsed_sources = [
        Source.parse(path, file_format, is_test, resolved_recipe.extra)
        for paths, is_test in ((sources, False), (test, True))
        for path in _list_paths(paths)
    ]
    check_data(store, resolved_recipe, "singles")
    if not parsed_sources:
        source_options = (file_format, holdout, make_pairs, language, only, name)
        if any(value is not None for value in source_options):
            raise InputError(
                "pass a PATH; synthetic scenes are configured by data.*, such as data.languages=all"
            )
        return _prepare_synthetic(store, resolved_recipe, address)

    override_keys = [override.partition("=")[0] for override in override_list]
    if unused_keys := find_unused_data_keys(resolved_recipe, override_keys):
        raise InputError(
            f"{unused_keys[0]} applies only to synthetic scenes: for a PATH, use --holdout, "
            "--make-pairs, --language or --only"
        )
    if name:
        Dataset.from_name(store, name)  # Raises if `name` is invalid.
    max_holdout_images = MAX_HOLDOUT_IMAGES if holdout is None else None
    if holdout is None:
        holdout = 0 if test else HOLDOUT_FRACTION
    validator = _create_validator(resolved_recipe, max_side, language, only)
    ingest_config = IngestConfig(
        tuple(parsed_sources),
        validator,
        resolved_recipe,
        holdout,
        max_skipped,
        make_pairs,
        name,
        max_holdout_images,
    )
    return _prepare_sources(store, ingest_config, address)


def _prepare_synthetic(store: StoragePath, recipe: Recipe, address: str | None) -> PreparedDataset:
    with open_ray_session(store, address, "prepare"):
        from stedit.distributed.dataset_writer import prepare_recipe_dataset

        dataset = prepare_recipe_dataset(store, recipe)
    return PreparedDataset(dataset.directory, _count_rows(dataset))


def _prepare_sources(
    store: StoragePath, ingest_config: IngestConfig, address: str | None
) -> PreparedDataset:
    with read_labels(store, ingest_config) as labels, open_ray_session(store, address, "prepare"):
        from stedit.distributed.cluster import map_distributed
        from stedit.distributed.nodes import check_shared_paths

        for source in ingest_config.sources:
            check_shared_paths("source", source.path)
        dataset, statistics, duplicates = build_dataset(store, labels, map_distributed)
    return PreparedDataset(
        dataset=dataset.directory,
        splits=_count_rows(dataset),
        statistics=statistics,
        problems=[*statistics.skipped, *statistics.rejected, *duplicates],
        copy_count=len(duplicates),
        review=dataset.review_directory if dataset.review_directory.exists() else None,
    )


def _list_paths(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [str(paths)] if isinstance(paths, str | Path | StoragePath) else list(map(str, paths))


def _count_rows(dataset: Dataset) -> dict[Split, int]:
    return {split: dataset.count_rows(split) for split in dataset.manifest.splits}


def _create_validator(
    recipe: Recipe, max_side: int, language: str | None, only: LanguageCodes
) -> RecordValidator:
    codes = tuple(parse_language_codes(only))
    return RecordValidator(recipe.inputs.glyph_font, max_side, parse_language(language), codes)
