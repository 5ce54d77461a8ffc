"""Test helpers that build and store per-region predictions with given metric values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stedit.runs.results import METRICS, METRICS_VERSION, Evaluation
from tests.support import create_evaluation_result

METRIC_COLUMNS = [name for name in METRICS if name != "fid"]


def create_predictions_table(image_indices, language="en", **metrics):
    """Return one row per entry of `image_indices`. Absent metrics and NaN become null."""
    row_count = len(image_indices)
    columns = {"image_index": pa.array(image_indices, pa.int64())}
    columns["language"] = pa.repeat(language, row_count) if isinstance(language, str) else language
    columns |= dict.fromkeys(METRIC_COLUMNS, pa.nulls(row_count, pa.float64()))
    for name, values in ({"ink_error": 20} | metrics).items():
        values = np.full(row_count, values, float)
        columns[name] = pa.array(values, mask=np.isnan(values))
    return pa.table(columns)


def summarize_table(table, **options):
    """Return the `EvaluationResult` with the means of `table`."""

    def compute_means(rows):
        means = {name: pc.mean(rows[name]).as_py() for name in METRIC_COLUMNS}
        counts = {"samples": len(rows), "images": len(rows["image_index"].unique())}
        fields = means | counts | {"metrics_version": METRICS_VERSION}
        return create_evaluation_result(**options).model_copy(update=fields)

    by_language = {
        code: compute_means(table.filter(pc.field("language") == code))
        for code in table["language"].unique().to_pylist()
    }
    return compute_means(table).model_copy(update={"by_language": by_language})


def store_predictions(result_store, table, scores=None):
    """Store `table` and its scores in `result_store`, and return the evaluation."""
    evaluation = Evaluation(scores=scores or summarize_table(table), examples=[])
    result_store.save_evaluation(evaluation)
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer)
    result_store.get_predictions_file(evaluation.scores).write_bytes(buffer.getvalue().to_pybytes())
    return evaluation


def store_accuracy(result_store, correct_count, image_count=100, **options):
    """Store an evaluation in which the first `correct_count` one-region images are correct."""
    images = np.arange(image_count)
    table = create_predictions_table(images, accuracy=images < correct_count, copy_rate=0)
    return store_predictions(result_store, table, summarize_table(table, **options))
