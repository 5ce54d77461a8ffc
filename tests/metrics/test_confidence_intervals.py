import numpy as np
import pytest
from scipy import stats

from stedit.metrics.confidence_intervals import compute_mean_interval, compute_proportion_interval


def test_intervals_for_independent_regions_match_scipy():
    values, image_ids = np.random.default_rng(0).random(200), range(200)
    expected = stats.binomtest(int((values < 0.3).sum()), 200).proportion_ci(method="wilson")
    assert compute_proportion_interval(values < 0.3, image_ids) == pytest.approx(expected, abs=1e-3)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert compute_mean_interval(values, image_ids) == pytest.approx(expected)


def test_interval_coverage_is_nominal_with_correlated_regions():
    rng, image_ids = np.random.default_rng(0), np.repeat(range(40), 10)
    trials = (rng.random(400) < rng.beta(0.7, 0.3, 40)[image_ids] for _ in range(400))
    covered = [
        low < 0.7 < high
        for low, high in (compute_proportion_interval(x, image_ids) for x in trials)
    ]
    assert 0.92 < np.mean(covered) < 0.98
