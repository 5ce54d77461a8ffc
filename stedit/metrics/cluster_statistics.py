"""A streaming mean and its 95% confidence intervals, clustered by image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import ndtri, stdtrit

_QUANTILE = 0.975
_SCALE = 1 << 80
"""Values are summed as fixed-point integers, so that the variance has no cancellation error."""


@dataclass
class ClusterStatistics:
    """The sufficient statistics of a mean whose values are correlated within each cluster.

    Below, s is the sum of one cluster's values in units of 1 / `_SCALE`, and n is their count.
    """

    cluster_count: int = 0
    value_count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    _sum_s: int = 0
    _sum_ss: int = 0
    _sum_sn: int = 0
    _sum_nn: int = 0

    def add_cluster(self, values: Sequence[float]) -> None:
        """Add all `values` of one cluster. An empty cluster is ignored."""
        if not values:
            return
        cluster_sum = sum(round(float(value) * _SCALE) for value in values)
        self.cluster_count += 1
        self.value_count += len(values)
        self.minimum = min(self.minimum, *values)
        self.maximum = max(self.maximum, *values)
        self._sum_s += cluster_sum
        self._sum_ss += cluster_sum**2
        self._sum_sn += cluster_sum * len(values)
        self._sum_nn += len(values) ** 2

    @property
    def mean(self) -> float:
        return self._sum_s / _SCALE / self.value_count

    def compute_proportion_interval(self) -> tuple[float, float]:
        """Return the Wilson interval for a mean of zeros and ones, at the effective sample size."""
        proportion = self.mean
        variance = self._estimate_variance_of_mean()
        if variance:
            effective_count = min(self.value_count, proportion * (1 - proportion) / variance)
        else:
            # Zero variance is no evidence that a cluster's values are independent.
            effective_count = self.cluster_count
        z2 = float(ndtri(_QUANTILE)) ** 2 / effective_count
        center = proportion + z2 / 2
        half_width = math.sqrt(z2 * proportion * (1 - proportion) + z2**2 / 4)
        lower_bound = (center - half_width) / (1 + z2)
        upper_bound = (center + half_width) / (1 + z2)
        return max(lower_bound, 0.0), min(upper_bound, 1.0)

    def compute_mean_interval(self) -> tuple[float, float] | None:
        """Return the Student's t interval, or None for a single cluster or equal values."""
        if self.cluster_count < 2 or self.minimum == self.maximum:
            return None
        standard_error = math.sqrt(self._estimate_variance_of_mean())
        half_width = float(stdtrit(self.cluster_count - 1, _QUANTILE)) * standard_error
        return self.mean - half_width, self.mean + half_width

    def _estimate_variance_of_mean(self) -> float:
        """Return the cluster-robust variance of the mean; 0 for a single cluster."""
        if self.cluster_count < 2:
            return 0.0
        count = self.value_count
        # The expansion of Σ (s - n · mean)², multiplied by count² to remain an integer.
        squared_residuals = (
            self._sum_ss * count**2
            - 2 * self._sum_sn * self._sum_s * count
            + self._sum_nn * self._sum_s**2
        )
        correction = self.cluster_count / (self.cluster_count - 1)
        return squared_residuals / (_SCALE * count**2) ** 2 * correction
