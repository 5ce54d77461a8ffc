"""Tests of the paired differences in each study's results."""

import numpy as np
import pytest

from stedit.config.loader import load_recipe
from stedit.studies import ablation, sequential_languages, variants
from stedit.studies.graph import StudyOutcome, StudyRun
from stedit.studies.search_space import Sweep, SweepState, Trial
from stedit.studies.sweep_comparison import compare_with_baseline
from tests.predictions import create_predictions_table, store_accuracy, store_predictions
from tests.support import record_run

IMAGES = np.arange(100)


@pytest.fixture
def create_outcome(store):
    def create(images=IMAGES, **columns):
        run = record_run(store, f"run-{len((store / 'runs').list_children())}")
        table = create_predictions_table(images, **columns)
        return StudyOutcome(run, store_predictions(run, table))

    return create


def test_ablation_tests_each_claim_in_its_direction(create_outcome):
    grid = ablation.design_study(load_recipe(), pair_count=100, seed_count=1)
    copy_counts = {"text+glyph+style, unpaired": 20, "text+glyph+style, paired": 18}
    outcomes = {
        study_run: create_outcome(
            accuracy=(60 if cell.glyph else 50) > IMAGES,
            copy_rate=copy_counts.get(cell.title, 0) > IMAGES,
            ink_error=IMAGES * (1.1 if cell.style else 1),
        )
        for cell, [study_run] in grid.items()
    }
    findings = ablation.evaluate_claims(grid, outcomes)
    expected = ["supported", "supported", "inconclusive", "contradicted"]
    assert [finding.to_dict()["result"] for finding in findings] == expected
    table = ablation.build_report("grid", grid, outcomes, {}, findings).tables[1]
    assert table.format_rows()[1][-2:] == ["+0.100 [+0.038, +0.162]", "supported"]


@pytest.mark.parametrize(
    ("correct_counts", "expected"), [((69, 70, 71), "better"), ((50, 70, 90), "inconclusive")]
)
def test_variant_interval_includes_the_variation_between_seeds(
    create_outcome, correct_counts, expected
):
    design = variants.design_study(load_recipe(), {"mine": ["train.steps=3"]}, seed_count=3)
    outcomes = dict.fromkeys(design.study_runs, create_outcome(accuracy=IMAGES < 50))
    for study_run, count in zip(design.final_runs["mine"], correct_counts, strict=True):
        outcomes[study_run] = create_outcome(accuracy=count > IMAGES)
    by_protocol = {"replace": outcomes, "restyle": outcomes}
    accuracy = variants.summarize_outcomes(design, by_protocol)[1]["differences"]["replace"][
        "accuracy"
    ]
    assert (accuracy["difference"], accuracy["verdict"]) == (pytest.approx(0.2), expected)
    table = variants.build_report("study", design, by_protocol, {}).tables[2]
    assert table.rows[0][0] == "mine" and "3 seeds" in table.note


def test_language_transfer_intervals_use_only_that_language(create_outcome):
    order = ["ar", "en", "zh"]
    *chain, joint = (StudyRun(title, load_recipe()) for title in [*order, "joint"])
    correct_counts = [(80, 10, 20), (90, 70, 50), (60, 71, 90), (60, 71, 99)]
    outcomes = {
        study_run: create_outcome(
            np.arange(300),
            language=np.repeat(order, 100),
            accuracy=np.concatenate([count > IMAGES for count in counts]),
        )
        for study_run, counts in zip([*chain, joint], correct_counts, strict=True)
    }
    study = sequential_languages.Sequences(order, {"ar": chain}, joint)
    summary = sequential_languages.summarize_outcomes(study, outcomes)
    forgetting = summary["intervals"]["forgetting"]
    assert forgetting["ar"] == pytest.approx((0.209, 0.391), abs=0.001)
    assert forgetting["en"][0] < 0 < forgetting["en"][1] and "zh" not in forgetting
    assert np.mean(forgetting["mean"]) == pytest.approx(summary["means"]["forgetting"])
    assert summary["intervals"]["final_minus_joint"]["zh"][1] < 0
    table = sequential_languages.build_report("study", study, outcomes, summary).tables[1]
    header, arabic, *_ = table.format_rows()
    assert arabic[header.index("forgetting ↓")] == "+0.300 [+0.209, +0.391]"


@pytest.mark.parametrize("is_sampling", [False, True])
def test_best_trial_is_compared_with_the_baseline_trial(store, is_sampling):
    recipe = load_recipe()
    sweep = Sweep(phase="pretrain", trials=2, space={"seed": {"integer": (0, 9)}})
    runs = [record_run(store, "baseline"), record_run(store, "winner")]
    trials = [
        Trial(
            values={"seed": seed},
            status="finished",
            run=None if is_sampling else run.name,
            scores=[store_accuracy(run, 50 + 2 * seed).scores],
        )
        for seed, run in enumerate(runs)
    ]

    def compare(trials):
        state = SweepState(settings={}, trials=trials)
        start_run = runs[0] if is_sampling else None
        return compare_with_baseline(
            store, sweep, state, recipe, best_run=runs[1], start_run=start_run, fingerprint="a"
        )

    accuracy = compare(trials).differences["accuracy"]
    assert (accuracy.difference, accuracy.verdict) == (pytest.approx(0.02), "inconclusive")
    assert "optimistic" in compare(trials).note
    stopped = trials[0].model_copy(update={"status": "stopped"})
    for other_trials, reason in [
        (trials[:1], "is the best"),
        (trials[1:], "outside the search space"),
        ([stopped, trials[1]], "did not finish"),
    ]:
        comparison = compare(other_trials)
        assert not comparison.differences and reason in comparison.note
