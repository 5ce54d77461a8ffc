"""Coverage of the paired interval on simulated scores. `pytest -s` prints the measured values."""

from typing import NamedTuple

import numpy as np
import pytest

from stedit.metrics.paired_differences import Predictions, compare_predictions
from tests.predictions import create_predictions_table, summarize_table

TRIAL_COUNT = 1000
POPULATION_IMAGES = 400_000
METRICS = ("accuracy", "ink_error", "score")


class Scenario(NamedTuple):
    image_count: int
    max_regions: int
    noise: float = 0.6
    """The scale of each system's own errors, relative to the difficulty that both systems share."""
    effect: float = 0.3
    seed_count: int = 1
    seed_noise: float = 0


SCENARIOS = {
    "20 images, 1 region": Scenario(20, 1),
    "20 images, 1-8 regions": Scenario(20, 8),
    "200 images, 1 region": Scenario(200, 1),
    "200 images, 1-8 regions": Scenario(200, 8),
    "2000 images, 1-8 regions": Scenario(2000, 8),
    "200 images, no true difference": Scenario(200, 8, effect=0),
    "200 images, few discordant": Scenario(200, 1, noise=0.04, effect=0.05),
    "200 images, 3 seeds": Scenario(200, 4, seed_count=3, seed_noise=0.3),
}


def simulate_tables(rng, scenario):
    """Return a (reference, system) pair of prediction tables per seed.

    Both systems share each image's and each region's difficulty. A system's own error has a term
    per image too, so the differences of one image's regions are correlated.
    """
    image_count = scenario.image_count
    images = np.repeat(
        np.arange(image_count), rng.integers(1, scenario.max_regions + 1, image_count)
    )

    def sample_clustered():
        return rng.normal(size=image_count)[images] + rng.normal(size=len(images))

    def simulate_system(effect):
        seed_effect = scenario.seed_noise * rng.normal()
        quality = 0.8 + effect + seed_effect + scenario.noise * sample_clustered() - difficulty
        return create_predictions_table(
            images,
            accuracy=quality > 0,
            ink_error=30 * np.exp(-0.3 * quality),
            style_match=quality + style_noise > 0,
        )

    difficulty = sample_clustered()
    style_noise = sample_clustered()
    return [
        (simulate_system(0), simulate_system(scenario.effect)) for _ in range(scenario.seed_count)
    ]


def compute_true_differences(scenario):
    """Return the differences on a population of images, averaged over training seeds."""
    if not scenario.effect:
        return dict.fromkeys(METRICS, 0)
    # Averaged over seeds, the seed effect is one more normal term in a system's own error.
    noise = np.sqrt(scenario.noise**2 + scenario.seed_noise**2 / 2)
    population = Scenario(POPULATION_IMAGES, scenario.max_regions, noise, scenario.effect)
    [tables] = simulate_tables(np.random.default_rng(1), population)
    reference, system = map(summarize_table, tables)
    return {name: getattr(system, name) - getattr(reference, name) for name in METRICS}


@pytest.mark.parametrize("name", SCENARIOS)
def test_interval_covers_the_true_difference_about_95_percent_of_the_time(name):
    scenario = SCENARIOS[name]
    expected = compute_true_differences(scenario)
    rng = np.random.default_rng(0)
    covered_counts = dict.fromkeys(METRICS, 0)
    scores = summarize_table(simulate_tables(rng, scenario)[0][0])
    for _ in range(TRIAL_COUNT):
        pairs = [
            [Predictions(scores, table, table["image_index"].to_numpy()) for table in tables]
            for tables in simulate_tables(rng, scenario)
        ]
        for metric, difference in compare_predictions(pairs, METRICS).items():
            low, high = difference.interval
            covered_counts[metric] += low <= expected[metric] <= high
    coverages = {metric: count / TRIAL_COUNT for metric, count in covered_counts.items()}
    print(f"\n{name}: {coverages}")
    # One standard error is 0.007. With very few discordant images, the interval is conservative.
    max_coverage = 0.998 if scenario.noise < 0.1 else 0.975
    assert all(0.925 <= coverage <= max_coverage for coverage in coverages.values()), coverages
