import os

import pytest

import stedit
from stedit.runs.checkpoints import list_checkpoints
from stedit.runs.registry import BranchPoint, Run
from stedit.serving.model_selection import pin_model
from stedit.storage.lease import acquire_lease
from stedit.storage.path import open_store
from tests.stores import add_checkpoint, add_model, add_run, read_tree
from tests.support import run_command


def add_run_with_steps(store, name, finished=True):
    """Record a run with a checkpoint and an exported model at steps 10, 20, 30 and 40."""
    run = add_run(store, name, finished=finished)
    for step in (10, 20, 30, 40):
        add_checkpoint(run, step)
        add_model(run.get_step_directory(step) / "model")
    return run


def list_checkpoint_steps(run):
    return sorted(checkpoint.step for checkpoint in list_checkpoints(run.checkpoint_directory))


def list_model_steps(store, run):
    steps = stedit.describe_run(run.name, store=store).checkpoints
    return [entry.step for entry in steps if entry.has_model]


@pytest.mark.parametrize("location", ["directory", "s3"])
def test_command_reports_the_bytes_that_it_deletes(location, request, tmp_path, capfd):
    store = open_store(request.getfixturevalue("s3_bucket") if location == "s3" else tmp_path)
    run, other_run = add_run_with_steps(store, "run"), add_run(store, "other")
    add_model(other_run.get_step_directory(10) / "model")
    scores_file = run.get_step_directory(10) / "scores/kept"
    scores_file.write_bytes(b"{}")
    files = read_tree(store)
    arguments = "prune", "run", "--keep=2", f"--store={store}"

    preview = run_command(capfd, *arguments, "--dry-run")
    assert read_tree(store) == files
    result = run_command(capfd, *arguments)
    assert result == preview | {"dry_run": False}
    deleted_names = files.keys() - read_tree(store)
    assert result["freed_bytes"] == sum(len(files[name]) for name in deleted_names)
    [entry] = result["runs"]
    assert entry["checkpoints"] == [10, 20] and entry["models"] == [10, 20, 30, 40]
    assert entry["kept"] == list_checkpoint_steps(run) == [30, 40]
    assert run.is_finished() and scores_file.exists()
    assert list_model_steps(store, other_run) == [10]
    assert run_command(capfd, *arguments)["runs"] == []


def test_keep_0_leaves_the_best_validated_step_and_an_unfinished_runs_latest(store):
    finished_run = add_run_with_steps(store, "finished")
    add_checkpoint(finished_run, 20, score=0.9)
    add_checkpoint(finished_run, 30, score=0.5)
    stopped_run = add_run_with_steps(store, "stopped", finished=False)
    add_model(stopped_run.get_step_directory(45) / "model")  # Its checkpoint could not be stored.
    stedit.prune_runs(keep=0, store=store)
    assert list_checkpoint_steps(finished_run) == [20]
    assert list_checkpoint_steps(stopped_run) == [40]
    assert list_model_steps(store, stopped_run) == [45]


def test_running_run_keeps_two_checkpoints_its_upload_and_its_exports(store):
    run = add_run_with_steps(store, "running", finished=False)
    (run.checkpoint_directory / "step-00000050-attempt/state.pt").write_bytes(b"")
    with acquire_lease(run.directory, "run"):
        stedit.prune_runs(keep=0, store=store)
    assert list_checkpoint_steps(run) == [30, 40, 50]
    assert list_model_steps(store, run) == [10, 20, 30, 40]


def test_steps_stay_while_a_branch_a_cooldown_or_a_server_needs_them(store):
    run = add_run_with_steps(store, "run")
    children = {
        "branch": {"branched_from": BranchPoint(run="run", step=10)},
        "cooldown": {"parent": "runs/run/steps/20/model"},
    }
    digest = Run(run.get_step_directory(20)).read_model_digest()
    for name, fields in children.items():
        add_run(store, name, finished=False, parent_digest=digest, **fields)
    pin_model(store, "run@30")
    stedit.prune_runs("run", keep=0, store=store)
    assert list_checkpoint_steps(run) == list_model_steps(store, run) == [10, 20, 30]

    for name, fields in children.items():
        add_run(store, name, parent_digest=digest, **fields)
    pin_model(store, "best")
    stedit.prune_runs("run", keep=0, store=store)
    assert list_checkpoint_steps(run) == list_model_steps(store, run) == []


def test_remains_of_an_interrupted_prune_are_deleted_but_not_an_export_in_progress(store):
    run = add_run(store, "run")
    (run.checkpoint_directory / "step-00000050-attempt/state.pt").write_bytes(b"123")
    old_file, new_file = (run.get_step_directory(step) / "model/weights" for step in (10, 20))
    old_file.write_bytes(b"45")
    os.utime(old_file.path, (0, 0))
    new_file.write_bytes(b"6")
    assert stedit.prune_runs(store=store).freed_bytes == 5
    assert new_file.exists() and not old_file.exists()


@pytest.mark.parametrize(
    ("name", "keep", "reason"), [("typo", 0, "'typo'"), ("run@10", 0, "whole"), ("run", -1, "keep")]
)
def test_invalid_argument_deletes_nothing(store, name, keep, reason):
    run = add_run_with_steps(store, "run")
    with pytest.raises(stedit.InputError, match=reason):
        stedit.prune_runs("run", name, keep=keep, store=store)
    assert len(list_checkpoint_steps(run)) == 4
