"""Differences between systems' metrics on the same images, from their stored predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stedit.console import warn_once
from stedit.errors import is_retryable
from stedit.metrics.confidence_intervals import JackknifeStatistic, compute_difference_interval
from stedit.metrics.directions import DIRECTIONS
from stedit.runs.results import METRICS, EvaluationResult, MetricValues, ResultStore

COMPARED_METRICS = ("score", *(name for name in METRICS if name in DIRECTIONS))
_REGION_METRICS = tuple(name for name in COMPARED_METRICS if name not in ("score", "fid"))
_UNBOUNDED_METRICS = ("ink_error", "psnr", "ssim", "lpips", "fid")
_FINITE_DIFFERENCE_STEP = 1e-4

type Verdict = Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True)
class PairedDifference:
    """One metric of a system minus that of a reference system, on the same images."""

    metric: str
    reference_value: float
    value: float
    difference: float
    interval: tuple[float, float] | None
    """The 95% confidence interval of `difference`. None for FID, and for a single image."""

    @property
    def verdict(self) -> Verdict | None:
        """Return how the system compares with the reference, or None without an interval.

        `inconclusive` means that the interval includes zero.
        """
        if self.interval is None:
            return None
        low, high = self.interval
        if low <= 0 <= high:
            return "inconclusive"
        direction = "higher" if low > 0 else "lower"
        return "better" if direction == DIRECTIONS[self.metric] else "worse"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the verdict, for `--json`."""
        return vars(self) | {"verdict": self.verdict}


@dataclass(frozen=True, eq=False)
class Predictions:
    """The per-region metrics of one evaluation."""

    scores: EvaluationResult
    table: pa.Table
    image_indices: NDArray[np.intp]
    """For each region, the index of its image among the evaluated images."""

    def compute_statistic(
        self, metric: str, language: str | None = None
    ) -> JackknifeStatistic | None:
        """Return `metric` over the regions in `language`, or over all; None if it is unmeasured."""
        if metric == "copy_rate" and self.scores.setup.protocol == "reconstruct":
            return None  # A correct edit reads as the source text, so neither direction is better.
        if metric == "score":
            return self._compute_score_statistic(language)
        values = self.table[metric].to_numpy()
        is_included = ~np.isnan(values)
        if language is not None:
            is_included &= pc.equal(self.table["language"], language).to_numpy()
        if not is_included.any():
            return None
        sums = np.bincount(self.image_indices, np.where(is_included, values, 0)).astype(float)
        counts = np.bincount(self.image_indices, is_included).astype(float)
        if metric == "lpips":  # A whole-image metric: each image counts once.
            sums /= np.maximum(counts, 1)
            counts = np.minimum(counts, 1)
        return JackknifeStatistic.from_image_sums(sums, counts)

    def _compute_score_statistic(self, language: str | None) -> JackknifeStatistic | None:
        """Return `MetricValues.score`, a function of means, linearized by the delta method."""
        statistics = {
            name: statistic
            for name in _REGION_METRICS
            if (statistic := self.compute_statistic(name, language))
        }
        means = dict.fromkeys(METRICS) | {name: entry.value for name, entry in statistics.items()}

        def compute_score(changes: Mapping[str, float]) -> float | None:
            return MetricValues.model_construct(None, **{**means, **changes}).score

        score = compute_score({})
        if score is None:
            return None
        terms = []
        for name, statistic in statistics.items():
            shifted_score = compute_score({name: statistic.value + _FINITE_DIFFERENCE_STEP})
            if shifted_score is not None and shifted_score != score:
                terms.append(((shifted_score - score) / _FINITE_DIFFERENCE_STEP, statistic))
        # With no terms, the score is 0 for any small change of the means.
        linearized = JackknifeStatistic.from_weighted_sum(terms or [(0, statistics["accuracy"])])
        return replace(linearized, value=score)


def has_predictions(result_store: ResultStore, scores: EvaluationResult) -> bool:
    """Return whether the predictions behind `scores` are stored. It reads only their footer."""
    file = result_store.get_predictions_file(scores)
    try:
        metadata = pq.read_metadata(file.path, filesystem=file.filesystem)
    except FileNotFoundError, pa.ArrowInvalid:
        return False
    return bool(metadata.num_rows == scores.samples)


def read_predictions(result_store: ResultStore, scores: EvaluationResult) -> Predictions | None:
    """Return the predictions behind `scores`, or None if they are missing, corrupt or outdated."""
    file = result_store.get_predictions_file(scores)
    if not file.exists():
        return None
    columns = ["image_index", "language", *_REGION_METRICS]
    try:
        with pq.ParquetFile(
            file.path, filesystem=file.filesystem, page_checksum_verification=True
        ) as parquet:
            table = parquet.read(columns, use_threads=False).select(columns)
    except (OSError, KeyError, pa.ArrowInvalid) as error:
        if is_retryable(error):
            raise
        warn_once(f"Ignoring the unreadable predictions {file}: {error}")
        return None
    _, image_indices = np.unique(table["image_index"].to_numpy(), return_inverse=True)
    predictions = Predictions(scores, table, image_indices)
    if not _matches_scores(predictions):
        warn_once(f"Ignoring the predictions {file}: they do not match the stored scores")
        return None
    return predictions


def _matches_scores(predictions: Predictions) -> bool:
    """Return whether the rows give the stored scores: the two files are written separately."""
    scores = predictions.scores
    if len(predictions.table) != scores.samples:
        return False
    means = [pc.mean(predictions.table[name]).as_py() for name in ("accuracy", "ink_error")]
    expected = np.array([scores.accuracy, scores.ink_error], float)
    return np.allclose(np.array(means, float), expected, equal_nan=True)


def compute_paired_difference(
    metric: str, pairs: Sequence[tuple[JackknifeStatistic, JackknifeStatistic]]
) -> PairedDifference:
    """Return the difference in `metric`, given a (reference, system) pair per training seed."""
    differences = [statistic - reference for reference, statistic in pairs]
    return PairedDifference(
        metric=metric,
        reference_value=fmean(reference.value for reference, _ in pairs),
        value=fmean(statistic.value for _, statistic in pairs),
        difference=fmean(difference.value for difference in differences),
        interval=compute_difference_interval(differences, metric not in _UNBOUNDED_METRICS),
    )


def compare_predictions(
    pairs: Sequence[tuple[Predictions | None, Predictions | None]],
    metrics: Sequence[str] = COMPARED_METRICS,
) -> dict[str, PairedDifference]:
    """Return the difference in each of `metrics` that both sides measured, by name.

    `pairs` has a (reference, system) pair per training seed. Pairs with a missing side, or with
    sides that were measured differently, are skipped.
    """
    comparable_pairs = [
        (reference, system)
        for reference, system in pairs
        if reference and system and _is_comparable(reference, system)
    ]
    differences = {}
    for metric in metrics:
        if metric == "fid":
            difference = _compare_fid(comparable_pairs)
        else:
            difference = _compare_metric(metric, comparable_pairs)
        if difference:
            differences[metric] = difference
    return differences


def _is_comparable(reference: Predictions, system: Predictions) -> bool:
    if reference.scores.comparison_key != system.scores.comparison_key:
        return False
    return np.array_equal(reference.image_indices, system.image_indices)


def _compare_metric(
    metric: str, pairs: Sequence[tuple[Predictions, Predictions]]
) -> PairedDifference | None:
    statistic_pairs = []
    for reference, system in pairs:
        reference_statistic = reference.compute_statistic(metric)
        statistic = system.compute_statistic(metric)
        if reference_statistic and statistic:
            statistic_pairs.append((reference_statistic, statistic))
    return compute_paired_difference(metric, statistic_pairs) if statistic_pairs else None


def _compare_fid(pairs: Sequence[tuple[Predictions, Predictions]]) -> PairedDifference | None:
    """Return the difference in FID. It has no interval, because no per-image value is stored."""
    values = np.array([[side.scores.fid for side in pair] for pair in pairs], float)
    if not pairs or np.isnan(values).any():
        return None
    reference_value, value = values.mean(axis=0).tolist()
    return PairedDifference("fid", reference_value, value, value - reference_value, None)
