"""Batch editing of images on Ray Data."""

from collections.abc import Iterator, Sequence

import ray

from stedit.distributed.cluster import get_cpu_count, map_distributed
from stedit.distributed.evaluator import get_pool_options
from stedit.errors import describe_error
from stedit.evaluation.predictors import ModelPredictor
from stedit.inference.batch import BatchJob, BatchOutcome, ModelLoadError, run_job
from stedit.inference.edit_spec import Options
from stedit.inference.request import Request
from stedit.inference.result import EditedImage
from stedit.inference.results_file import write_journal_entry
from stedit.storage.path import StoragePath

_MAX_JOBS_PER_TASK = 32


def edit_jobs(
    jobs: Sequence[BatchJob],
    model: ModelPredictor,
    options: Options,
    redo: bool,
    output_directory: StoragePath,
) -> Iterator[BatchOutcome]:
    """Run `jobs` on the cluster, and yield their outcomes in the same order."""
    target_task_count = 4 * max(get_cpu_count(), 1)
    chunk_size = max(1, min(_MAX_JOBS_PER_TASK, int(len(jobs) / target_task_count)))
    # Pass the chunks by object reference, so that no task receives the whole job list.
    chunk_refs = [
        ray.put(jobs[start : start + chunk_size]) for start in range(0, len(jobs), chunk_size)
    ]

    def edit_chunk(index: int) -> list[BatchOutcome]:
        return run_task(ray.get(chunk_refs[index]), model, options, redo, output_directory)

    pool_options = get_pool_options(model, len(chunk_refs), 0, 1)
    for outcomes in map_distributed(edit_chunk, range(len(chunk_refs)), **pool_options):
        yield from outcomes


def run_task(
    jobs: Sequence[BatchJob],
    model: ModelPredictor,
    options: Options,
    redo: bool,
    output_directory: StoragePath,
) -> list[BatchOutcome]:
    """Run `jobs` in this process, and journal each outcome. `model` loads on first use."""

    def edit_image(request: Request) -> EditedImage:
        try:
            editor = model.get_editor()
        except Exception as error:
            message = f"model {model.directory} failed to load: {describe_error(error)}"
            raise ModelLoadError(message) from error
        return editor.execute_request(request)

    outcomes = []
    for job in jobs:
        outcome = run_job(job, edit_image, model.card.identity, options, redo)
        write_journal_entry(output_directory, outcome)
        outcomes.append(outcome)
    return outcomes
