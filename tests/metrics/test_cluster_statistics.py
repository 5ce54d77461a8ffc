from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from stedit.metrics.cluster_statistics import ClusterStatistics


def accumulate_clusters(clusters):
    statistics = ClusterStatistics()
    for values in clusters:
        statistics.add_cluster(list(values))
    return statistics


@pytest.mark.parametrize("offset", [0, 1e9])
def test_mean_interval_equals_the_two_pass_cluster_robust_interval(offset):
    rng = np.random.default_rng(0)
    clusters = [offset + rng.normal(rng.normal(), 1, rng.integers(1, 6)) for _ in range(50)]
    values = np.concatenate(clusters)
    residuals = np.array([(cluster - values.mean()).sum() for cluster in clusters])
    standard_error = np.sqrt((residuals**2).sum() * 50 / 49) / len(values)
    statistics = accumulate_clusters([*clusters, []])
    lower_bound, upper_bound = statistics.compute_mean_interval()
    assert statistics.mean == fmean(values)
    assert upper_bound - lower_bound == pytest.approx(2 * stats.t.ppf(0.975, 49) * standard_error)


@pytest.mark.parametrize(
    "clusters", [[[1] * 5] * 30 + [[0] * 5] * 70, [[1] * 3 + [0] * 7] * 100], ids=["equal", "mixed"]
)
def test_proportion_interval_counts_images_when_their_regions_add_no_information(clusters):
    expected = stats.binomtest(30, 100).proportion_ci(method="wilson")
    interval = accumulate_clusters(clusters).compute_proportion_interval()
    assert interval == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("clusters", [[[1, 2]], [[0.1], [0.1, 0.1]]])
def test_one_cluster_or_equal_values_have_no_mean_interval(clusters):
    assert accumulate_clusters(clusters).compute_mean_interval() is None
