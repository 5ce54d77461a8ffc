"""Comparison of two images of a text line that is invariant to letter spacing."""

import numpy as np

from stedit.imaging.arrays import Pixels

_SKIP_PENALTY = 0.05


def compute_dtw_distance(first: Pixels, second: Pixels) -> float:
    """Return the dynamic time warping distance between the columns of `first` and `second`.

    Their heights must be equal. Skipping or repeating a column costs `_SKIP_PENALTY`; otherwise
    stroke width would have no effect.
    """
    costs = np.square(first[:, :, None] - second[:, None]).mean(0)
    cumulative_costs = np.full(costs.shape[1] + 2, np.inf)
    cumulative_costs[2] = 0
    for row_costs in costs:
        skip_costs = np.minimum(cumulative_costs[2:], cumulative_costs[:-2]) + _SKIP_PENALTY
        cumulative_costs[2:] = row_costs + np.minimum(cumulative_costs[1:-1], skip_costs)
    return float(cumulative_costs[-1])
