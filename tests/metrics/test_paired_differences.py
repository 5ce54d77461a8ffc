import numpy as np
import pytest
from scipy import stats

from stedit.metrics.paired_differences import compare_predictions, read_predictions
from stedit.reporting.study_report import Difference
from stedit.runs.results import ResultStore
from tests.predictions import create_predictions_table, store_predictions, summarize_table


@pytest.fixture
def compare_tables(store):
    def compare(*tables, **score_changes):
        pair = []
        for name, table in zip("ab", tables, strict=True):
            results = ResultStore.from_predictor_name(store, name)
            scores = summarize_table(table).model_copy(update=score_changes)
            pair.append(read_predictions(results, store_predictions(results, table, scores).scores))
        return compare_predictions([pair])

    return compare


def test_interval_for_independent_regions_matches_the_paired_t_test(compare_tables):
    rng = np.random.default_rng(0)
    before = rng.uniform(10, 60, 50)
    after = before - 1 + rng.uniform(-2, 2, 50)
    tables = [create_predictions_table(range(50), ink_error=values) for values in (before, after)]
    differences = compare_tables(*tables)
    assert list(differences) == ["ink_error"]  # Without accuracy there is no score.
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert differences["ink_error"].interval == pytest.approx(expected)
    assert differences["ink_error"].verdict == "better"
    assert compare_tables(*reversed(tables))["ink_error"].verdict == "worse"


def test_repeating_each_region_does_not_narrow_the_interval(compare_tables):
    correct = np.random.default_rng(0).random((2, 40)) < 0.6
    single = compare_tables(*(create_predictions_table(range(40), accuracy=row) for row in correct))
    images = np.repeat(np.arange(40), 10)
    repeated = compare_tables(
        *(create_predictions_table(images, accuracy=row[images]) for row in correct)
    )
    for metric in ("accuracy", "score"):
        assert repeated[metric].interval == pytest.approx(single[metric].interval)


def test_score_interval_matches_a_bootstrap_of_images(compare_tables):
    rng = np.random.default_rng(0)
    images = np.repeat(np.arange(300), 3)
    columns = [
        {
            "accuracy": rng.random(900) < probability,
            "ink_error": rng.uniform(0, 200, 300)[images],
            "style_match": (rng.random(300) < probability)[images],
        }
        for probability in (0.7, 0.8)
    ]
    tables = [create_predictions_table(images, **values) for values in columns]
    score = compare_tables(*tables)["score"]
    before, after = (summarize_table(table).score for table in tables)
    assert score.difference == pytest.approx(after - before)

    resampled = rng.integers(300, size=(4000, 300))
    replicates = []
    for values in columns:
        accuracy, ink_error, style_match = (
            column.reshape(300, 3).mean(1)[resampled].mean(1) for column in values.values()
        )
        replicates.append(accuracy * (1 - ink_error / 255 + style_match) / 2)
    expected = np.quantile(replicates[1] - replicates[0], [0.025, 0.975])
    assert score.interval == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    ("image_count", "gained_count", "expected"),
    [
        *((200, count, "inconclusive") for count in range(5)),
        (200, 6, "better"),
        (2, 2, "inconclusive"),
        (5, 5, "inconclusive"),
        (6, 6, "better"),
    ],
)
def test_few_discordant_images_agree_with_the_sign_test(
    compare_tables, image_count, gained_count, expected
):
    images = np.arange(image_count)
    accuracy = compare_tables(
        create_predictions_table(images, accuracy=images >= gained_count),
        create_predictions_table(images, accuracy=1),
    )["accuracy"]
    low, high = accuracy.interval
    assert accuracy.verdict == expected and -1 <= low < accuracy.difference <= high <= 1 + 1e-12


@pytest.mark.parametrize("correct_count", [0, 60, 100])
def test_identical_systems_are_inconclusive(compare_tables, correct_count):
    images = np.arange(100)
    table = create_predictions_table(images, accuracy=images < correct_count, ink_error=images)
    differences = compare_tables(table, table)
    assert {(entry.difference, entry.verdict) for entry in differences.values()} == {
        (0, "inconclusive")
    }
    bound = stats.binomtest(0, 100).proportion_ci().high
    assert differences["accuracy"].interval == pytest.approx((-bound, bound))


def test_one_image_and_fid_have_no_interval(compare_tables):
    tables = [create_predictions_table([7, 7], accuracy=values) for values in ([0, 0], [0, 1])]
    differences = compare_tables(*tables, fid=12.0)
    assert differences["accuracy"].difference == 0.5 and differences["fid"].difference == 0
    assert {(entry.interval, entry.verdict) for entry in differences.values()} == {(None, None)}


def test_null_values_are_excluded_and_lpips_counts_each_image_once(compare_tables):
    images = [0, 0, 0, 4, 9]
    differences = compare_tables(
        create_predictions_table(images, accuracy=[0, 0, 0, np.nan, 0], lpips=0),
        create_predictions_table(images, accuracy=[1, 0, 0, np.nan, 1], lpips=[3, 3, 3, 0, 0]),
    )
    assert (differences["accuracy"].difference, differences["lpips"].difference) == (0.5, 1)


def test_corrupt_or_outdated_predictions_are_ignored(store):
    results = ResultStore.from_predictor_name(store, "a")
    scores = store_predictions(results, create_predictions_table([0, 1], accuracy=1)).scores
    assert read_predictions(results, scores)
    assert read_predictions(results, scores.model_copy(update={"accuracy": 0.5})) is None
    results.get_predictions_file(scores).write_bytes(b"PAR1")
    assert read_predictions(results, scores) is None


@pytest.mark.parametrize(
    ("difference", "expected"),
    [
        (Difference("accuracy", 0.05, (-0.01, 0.11)), "+0.050 [-0.010, +0.110]"),
        (Difference("accuracy", 0.0004, (0.0001, 0.0007)), "+0.0004 [+0.0001, +0.0007]"),
        (Difference("ink_error", -0.5, (-0.97, -0.03)), "-0.50 [-0.97, -0.03]"),
        (Difference("fid", 0, None), "+0.0"),
    ],
)
def test_formatted_bound_never_rounds_to_zero(difference, expected):
    assert str(difference) == expected
