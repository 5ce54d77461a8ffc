"""Batch editing of the images listed in a table, on Ray Data."""

from dataclasses import dataclass
from pathlib import Path

from stedit.console import track_progress
from stedit.errors import InputError
from stedit.evaluation.predictors import ModelPredictor
from stedit.inference.batch import BatchOutcome, iterate_input_files, read_jobs
from stedit.inference.edit_spec import Options, validate_fields
from stedit.inference.results_file import ResultsFile
from stedit.inference.sampling_overrides import override_sampling
from stedit.models.model_card import read_card
from stedit.models.model_lookup import find_model
from stedit.runs.registry import BEST
from stedit.storage.path import StoragePath, open_store
from stedit.workflows.arguments import ModelLike, PathLike, StoreLike, format_model
from stedit.workflows.session import open_ray_session


@dataclass(frozen=True)
class BatchResult:
    outcomes: list[BatchOutcome]
    """One per output image, in table order, with the status `edited`, `kept` or `failed`."""
    results: StoragePath
    """The output directory's results.jsonl."""
    model: StoragePath


def edit_batch(
    table: PathLike,
    out: PathLike,
    *,
    model: ModelLike = BEST,
    base: str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int = 0,
    candidates: int = 1,
    read: bool = False,
    overwrite: bool = False,
    store: StoreLike = None,
    address: str | None = None,
) -> BatchResult:
    """Apply the edits in `table`, and save the images under `out`. Repeat the call to resume.

    `base`, `steps` and `guidance` are as for `Editor.load`; `seed`, `candidates` and `read` are as
    for `Editor.edit`.

    Args:
        table: A CSV, JSON Lines or Parquet file with one edit per row.
        out: The output directory or s3:// URI.
        overwrite: Whether an output may replace any existing file, including an input.
        address: The HOST:PORT of a Ray cluster. Defaults to RAY_ADDRESS, else an embedded cluster.

    Returns:
        Each image's outcome, and the paths of results.jsonl and the model. An image that fails is
        reported in its outcome and raises no error.

    Raises:
        InputError: A row or option is invalid, an output would replace an input, or the model
            cannot be loaded.
    """
    options = validate_fields(Options, {"seed": seed, "candidates": candidates, "read": read})
    store = open_store(store)
    output_directory = open_store(out)
    table_file = StoragePath.parse(str(table))
    jobs = read_jobs(table_file, output_directory)
    results_path = output_directory / "results.jsonl"
    if _resolve_path(results_path) == _resolve_path(table_file):
        raise InputError(f"{results_path} is the results file: rename the input table")
    input_paths = set(map(_resolve_path, iterate_input_files(jobs)))
    for job in jobs:
        if not overwrite and _resolve_path(job.output_file) in input_paths:
            raise InputError(
                f"{job.output_file} is an input file: choose another --out, or pass --overwrite"
            )
    results_file = ResultsFile(output_directory, overwrite)
    model_directory = find_model(store, format_model(model))
    card = override_sampling(read_card(model_directory).with_base(base), steps, guidance)
    card.verify_base()
    predictor = ModelPredictor(model_directory, card)

    outcomes = []
    with (
        results_file,
        open_ray_session(store, address, "batch"),
        track_progress("edit", len(jobs)) as update_progress,
    ):
        from stedit.distributed.batch_editor import edit_jobs
        from stedit.distributed.nodes import check_shared_paths

        check_shared_paths("table", table_file)
        check_shared_paths("output", results_path)
        for outcome in edit_jobs(jobs, predictor, options, overwrite, output_directory):
            results_file.add_outcome(outcome)
            outcomes.append(outcome)
            update_progress(len(outcomes), "images")
    return BatchResult(outcomes, results_path, predictor.directory)


def _resolve_path(file: StoragePath) -> str:
    return str(Path(file.path).resolve()) if file.is_local else file.uri
