from datetime import UTC, datetime

import pytest

import stedit
from stedit.cli import main
from stedit.config.loader import load_recipe
from stedit.runs.history import Progress
from stedit.runs.registry import BranchPoint, RunStep
from stedit.runs.results import Evaluation
from stedit.storage.lease import acquire_lease
from tests.stores import add_checkpoint, add_model, add_run, get_parent_fields, read_tree
from tests.support import create_evaluation_result, run_command


def list_edges(edges):
    return [tuple(vars(edge).values()) for edge in edges]


def test_lineage_has_ancestors_and_children(store):
    root = add_run(store, "root", parent="/elsewhere/imported/model")
    add_run(store, "decay", day=1, branched_from=BranchPoint(run="root", step=5))
    add_run(store, "cooled", day=2, **get_parent_fields(root))
    add_run(store, "sampled", day=3, sampled_from="runs/cooled/model", **get_parent_fields(root))
    assert list_edges(stedit.describe_run("root", store=store).children) == [
        ("decay", "branched", "root@5", True),
        ("cooled", "started", "root", True),
    ]
    assert list_edges(stedit.describe_run("sampled", store=store).ancestors) == [
        ("sampled", "sampled", "cooled", True),
        ("cooled", "started", "root", True),
        ("root", "started", "imported", False),
    ]


def test_new_run_with_a_deleted_parents_name_is_not_the_parent(store):
    root = add_run(store, "root")
    add_run(store, "cooled", day=1, **get_parent_fields(root))
    add_run(store, "decay", day=1, branched_from=BranchPoint(run="root", step=5))
    stedit.delete_items("root", store=store)
    add_model(add_run(store, "root", day=2).model_directory, "other weights")
    assert stedit.describe_run("root", store=store).children == []
    assert not stedit.describe_run("cooled", store=store).ancestors[0].is_source_stored


def test_status_and_step_follow_the_lease_and_the_stored_files(store):
    def get_state():
        description = stedit.describe_run("run", store=store)
        return description.status, description.step

    run = add_run(store, "run", finished=False)
    add_checkpoint(run, 10)
    assert get_state() == ("stopped", 10)
    run.save_progress(Progress(step=14, seconds_left=None, updated=datetime.now(UTC)))
    with acquire_lease(run.directory, "run"):
        assert get_state() == ("running", 14)
    add_run(store, "run")
    assert get_state() == ("finished", 600)
    run.model_directory.delete()
    assert get_state() == ("model deleted", 600)


def test_command_shows_steps_scores_size_and_a_loadable_recipe(store, capfd, tmp_path):
    recipe = load_recipe("nano", ["train.learning_rate=0.5", "extra.note=hello"])
    run = add_run(store, "run", create_evaluation_result(0.9), recipe=recipe)
    add_checkpoint(run, 20, score=0.9)
    add_checkpoint(run, 100, score=0.1)
    (run.checkpoint_directory / "step-00000200-partial/state.pt").write_bytes(b"")
    run_step = RunStep.from_run(run, 5)
    add_model(run_step.model_directory)
    run_step.save_evaluation(Evaluation(scores=create_evaluation_result(0.3), examples=[]))
    files = read_tree(store)

    result = run_command(capfd, "show", "best", f"--store={store}")
    assert result == run_command(capfd, "show", "run@20", f"--store={store}")
    assert result["is_best"] and result["size_bytes"]["total"] == sum(map(len, files.values()))
    keys = "step", "has_checkpoint", "has_model", "is_best"
    assert [tuple(entry[key] for key in keys) for entry in result["checkpoints"]] == [
        (5, False, True, False),
        (20, True, False, True),
        (100, True, False, False),
    ]
    scores = {entry["model"]: entry["accuracy"] for entry in result["evaluations"]}
    assert scores == {"run": 0.9, "run@5": 0.3}

    with pytest.raises(SystemExit):
        main(["show", "run", f"--store={store}"])
    summary, _, recipe_text = capfd.readouterr().out.partition("\nRecipe\n")
    assert "run@20" in summary and "best validation" in summary
    (tmp_path / "nano.yaml").write_text(recipe_text)
    assert load_recipe(str(tmp_path / "nano.yaml")) == recipe
    assert read_tree(store) == files
