"""95% confidence intervals, clustered by image because the regions of an image are correlated."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from stedit.metrics.cluster_statistics import ClusterStatistics

_QUANTILE = 0.975
_ZERO_VARIANCE = 1e-24
"""A variance below this is rounding error."""


def compute_proportion_interval(
    successes: Sequence[float], image_indices: Sequence[int]
) -> tuple[float, float]:
    """Return the Wilson interval for the mean of `successes`, using the effective sample size.

    `image_indices` gives the cluster of each value.
    """
    return _group_by_image(successes, image_indices).compute_proportion_interval()


def compute_mean_interval(
    values: Sequence[float], image_indices: Sequence[int]
) -> tuple[float, float] | None:
    """Return the Student's t interval for the mean of `values`, clustered by `image_indices`.

    Return None if there is only one image or all values are equal.
    """
    return _group_by_image(values, image_indices).compute_mean_interval()


def _group_by_image(values: Sequence[float], image_indices: Sequence[int]) -> ClusterStatistics:
    clusters = defaultdict[int, list[float]](list)
    for index, value in zip(image_indices, values, strict=True):
        clusters[index].append(value)
    statistics = ClusterStatistics()
    for cluster in clusters.values():
        statistics.add_cluster(cluster)
    return statistics


@dataclass(frozen=True, eq=False)
class JackknifeStatistic:
    """A statistic of an evaluation set, resampled by leaving out one image at a time."""

    value: float
    deviations: NDArray[np.float64]
    """For each image, the statistic without that image minus `value`; NaN if that is undefined."""
    is_measured: NDArray[np.bool_]
    """For each image, whether the statistic depends on it."""

    @classmethod
    def from_image_sums(
        cls, sums: NDArray[np.float64], counts: NDArray[np.float64]
    ) -> JackknifeStatistic:
        """Return the mean of all values, given each image's sum and count of values."""
        mean = float(sums.sum() / counts.sum())
        remaining_counts = counts.sum() - counts
        deviations = np.divide(
            mean * counts - sums,
            remaining_counts,
            out=np.full(len(sums), np.nan),
            where=remaining_counts > 0,
        )
        return cls(mean, deviations, counts > 0)

    @classmethod
    def from_weighted_sum(
        cls, terms: Sequence[tuple[float, JackknifeStatistic]]
    ) -> JackknifeStatistic:
        """Return the sum of weight * statistic over `terms`, which must cover the same images."""
        return cls(
            sum(weight * statistic.value for weight, statistic in terms),
            np.sum([weight * statistic.deviations for weight, statistic in terms], axis=0),
            np.any([statistic.is_measured for _, statistic in terms], axis=0),
        )

    @classmethod
    def from_mean(cls, statistics: Sequence[JackknifeStatistic]) -> JackknifeStatistic:
        return cls.from_weighted_sum([(1 / len(statistics), entry) for entry in statistics])

    def __sub__(self, other: JackknifeStatistic) -> JackknifeStatistic:
        return self.from_weighted_sum([(1, self), (-1, other)])


def compute_difference_interval(
    seed_differences: Sequence[JackknifeStatistic], is_fraction: bool
) -> tuple[float, float] | None:
    """Return the jackknife t interval for the mean of paired differences; None for one image.

    Args:
        seed_differences: One difference between two systems per training seed. With several, the
            variance between them is added to that between images.
        is_fraction: Whether the metric lies in [0, 1], so that a difference lies in [-1, 1].
    """
    difference = JackknifeStatistic.from_mean(seed_differences)
    deviations = difference.deviations[difference.is_measured]
    if len(deviations) < 2 or not np.isfinite(deviations).all():
        return None
    components = [_estimate_jackknife_variance(deviations)]
    seed_count = len(seed_differences)
    if seed_count > 1:
        seed_variance = float(np.var([entry.value for entry in seed_differences], ddof=1))
        components.append((seed_variance / seed_count, seed_count - 1))
    if sum(variance for variance, _ in components) < _ZERO_VARIANCE:
        return _get_zero_variance_interval(difference.value, len(deviations), is_fraction)
    # Each component has its own t quantile: pooled degrees of freedom undercover with few seeds.
    half_width = math.hypot(
        *(stdtrit(degrees, _QUANTILE) * math.sqrt(variance) for variance, degrees in components)
    )
    bound = 1.0 if is_fraction else math.inf
    return max(difference.value - half_width, -bound), min(difference.value + half_width, bound)


def _estimate_jackknife_variance(deviations: NDArray[np.float64]) -> tuple[float, float]:
    """Return the variance of a statistic with these `deviations`, and its degrees of freedom.

    The degrees of freedom are Satterthwaite's, from the kurtosis: about the image count for normal
    data, but twice the number of discordant images if two systems agree on nearly all images.
    """
    image_count = len(deviations)
    squares = np.square(deviations - deviations.mean())
    variance = float(squares.sum()) * (image_count - 1) / image_count
    max_degrees = image_count - 1
    if not squares.var():
        return variance, max_degrees
    degrees = 2 * image_count * float(squares.mean() ** 2 / squares.var())
    return variance, min(degrees, max_degrees)


def _get_zero_variance_interval(
    difference: float, image_count: int, is_fraction: bool
) -> tuple[float, float]:
    """Return the interval for a `difference` that is the same on all `image_count` images.

    Up to a Clopper-Pearson fraction of images could still differ by any amount in [-1, 1].
    """
    if not is_fraction:
        return difference, difference
    unseen_fraction = 1 - math.pow(1 - _QUANTILE, 1 / image_count)
    center = difference * (1 - unseen_fraction)
    return center - unseen_fraction, center + unseen_fraction
