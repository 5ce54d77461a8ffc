import pytest

from stedit.errors import InputError
from stedit.models.model_lookup import find_model
from stedit.runs.best import rank_runs
from stedit.runs.registry import Run
from tests.support import create_evaluation_result, record_run


def test_slightly_higher_accuracy_does_not_outrank_large_ink_error(store):
    styled = record_run(store, "styled", create_evaluation_result(0.95, 20))
    record_run(store, "plain", create_evaluation_result(0.97, 120), day=1)
    assert find_model(store, "best") == styled.model_directory


def test_ranking_uses_only_replace_protocol_on_validation_split(store):
    expected_best = record_run(store, "honest", create_evaluation_result(0.8))
    ignored_scores = [
        create_evaluation_result(1, 0, split="test"),
        create_evaluation_result(1, 0, protocol="reconstruct"),
    ]
    record_run(store, "copier", create_evaluation_result(0.1), *ignored_scores, day=1)
    assert find_model(store, "best") == expected_best.model_directory


def test_study_runs_are_eligible_for_best_only_when_marked(store):
    cell = record_run(store, "cell", create_evaluation_result(1), study="grid")
    with pytest.raises(InputError, match="--model cell"):
        find_model(store, "best")
    plain = record_run(store, "plain", create_evaluation_result(0.5), day=1)
    record_run(
        store,
        "other",
        create_evaluation_result(1, fingerprint="b"),
        day=2,
        validation_set="b",
        study="b",
    )
    assert find_model(store, "best") == plain.model_directory
    assert rank_runs([cell, plain]) == [cell, plain]
    cell.mark_eligible_for_best()
    assert find_model(store, "best") == cell.model_directory


def test_a_model_is_found_by_name_or_path(store):
    run = record_run(store, "one")
    assert {
        find_model(store, str(identifier))
        for identifier in ("one", run.directory, run.model_directory)
    } == {run.model_directory}


@pytest.mark.parametrize(
    ("model", "message"),
    [("best", "stedit quickstart"), ("running", "has not finished"), ("typo", "runs: running")],
)
def test_missing_model_error_suggests_fix(store, model, message):
    record_run(store, "running", finished=False)
    with pytest.raises(InputError, match=message):
        find_model(store, model)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".hidden", "best", "x" * 101])
def test_invalid_run_name_is_rejected(store, name):
    with pytest.raises(InputError, match="run name"):
        Run.from_name(store, name)


def test_style_match_contributes_to_score():
    low_style_match, high_style_match = (
        create_evaluation_result(accuracy).model_copy(update={"style_match": style_match})
        for accuracy, style_match in ((1, 0.4), (0.97, 0.8))
    )
    assert high_style_match.score > low_style_match.score
