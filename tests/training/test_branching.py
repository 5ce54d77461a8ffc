"""Branches and the models of single steps, on whole runs without Ray."""

import numpy as np
import pytest
import torch

from stedit import Editor
from stedit.data.sampler import ROUND_STEPS
from stedit.errors import InputError, RunError
from stedit.models.factory import read_model_weights
from stedit.models.model_card import read_card
from stedit.models.model_lookup import find_model
from stedit.runs.checkpoints import (
    delete_unpinned_checkpoints,
    list_complete_checkpoints,
    prune_checkpoints,
)
from stedit.runs.history import StepLog
from stedit.runs.registry import Run
from stedit.storage.path import open_store
from stedit.training.attempt import TrainingStarted
from stedit.training.run_spec import create_sampler
from tests.support import join_process_group, render_sign, run_on_two_workers
from tests.training.attempts import (
    load_short_recipe,
    read_digest,
    resolve_branch,
    select_events,
    train_run,
    train_spec,
)

pytestmark = pytest.mark.usefixtures("process_group")
CONSTANT_RATE = "train.warmup=0 train.decay=0"


@pytest.fixture
def source(store, dataset):
    train_run(store, "source", load_short_recipe(f"nano {CONSTANT_RATE}", dataset))
    return Run.from_name(store, "source")


def list_steps(run):
    return [checkpoint.step for checkpoint in list_complete_checkpoints(run.checkpoint_directory)]


@pytest.mark.parametrize(
    "settings",
    [
        "nano",
        "nano train.zero_stage=1 train.ema_decay=0.9",
        pytest.param("paper", marks=pytest.mark.slow),
        pytest.param("lora train.zero_stage=3 train.ema_decay=0.9", marks=pytest.mark.slow),
    ],
)
def test_unchanged_branch_is_bit_identical(store, dataset, base, settings):
    recipe = load_short_recipe(settings, dataset, base)
    train_run(store, "source", recipe)
    events = train_spec(resolve_branch(store, "branch", "source@3"))
    assert select_events(events, TrainingStarted) == [TrainingStarted(3)]
    assert read_digest(store, "branch") == read_digest(store, "source")

    train_run(store, "stopped", recipe, end_step=3)
    step_card = read_card(find_model(store, "source@3"))
    assert step_card == read_card(store / "stopped-3")
    assert step_card.digest != read_digest(store, "source")


def test_branch_takes_a_length_that_equals_its_recipe_value(store, source):
    assert resolve_branch(store, "long", "source@3", "pretrain.steps=600").recipe.train.steps == 600


def test_branch_from_the_best_step_resumes_after_that_step_moves(store, source):
    train_spec(resolve_branch(store, "branch", "source@3"), end_step=4)
    assert resolve_branch(store, "branch", "source@best").branch.source.step == 3


def test_reserved_checkpoint_survives_pruning_and_a_study(store, source):
    with resolve_branch(store, "branch", "source@3").branch.find_checkpoint().reserve_files():
        prune_checkpoints(source.checkpoint_directory, 1)
        delete_unpinned_checkpoints(source.checkpoint_directory)
        assert list_steps(source) == [3]
    delete_unpinned_checkpoints(source.checkpoint_directory)
    assert not source.checkpoint_directory.exists()


def test_finished_run_extends_to_the_longer_run(store, dataset, source):
    train_spec(resolve_branch(store, "extended", "source@6", "pretrain.steps=9"))
    train_run(store, "long", load_short_recipe(f"nano {CONSTANT_RATE} train.steps=9", dataset))
    assert read_digest(store, "extended") == read_digest(store, "long")


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_each_changed_setting_reaches_the_branch(store, dataset, zero_stage):
    changes = ["train.weight_decay=0.5", "train.betas=[0.5,0.6]", "train.gradient_clip=0.001"]
    changes += ["train.decay=0.5", "train.batch_size=2", "seed=1"]
    settings = f"nano {CONSTANT_RATE} train.zero_stage={zero_stage}"
    train_run(store, "source", load_short_recipe(settings, dataset))
    digests = {read_digest(store, "source")}
    for index, change in enumerate(changes):
        train_spec(resolve_branch(store, f"branch-{index}", "source@3", change))
        digests.add(read_digest(store, f"branch-{index}"))
    assert len(digests) == len(changes) + 1


def test_another_optimizer_needs_a_fresh_state(store, source):
    settings = "train.optimizer=muon train.gradient_clip=0"
    with pytest.raises(InputError, match=r"adamw → muon.*--fresh-optimizer"):
        resolve_branch(store, "muon", "source@3", settings)
    events = train_spec(resolve_branch(store, "muon", "source@3", settings, fresh_optimizer=True))
    unchanged = train_spec(resolve_branch(store, "adamw", "source@3"))
    first_logs = [select_events(entry, StepLog)[0] for entry in (events, unchanged)]
    assert first_logs[0].step == 4 and first_logs[0].loss == first_logs[1].loss


def test_plain_model_gives_only_its_weights(store, source):
    spec = resolve_branch(store, "tuned", "source", "train.steps=2")
    assert spec.branch is None and spec.generation == 1
    assert select_events(train_spec(spec), TrainingStarted) == [TrainingStarted(0)]
    cooldown = resolve_branch(store, "cool", "source@3", "train.steps=4", phase="cooldown")
    train_spec(cooldown)
    assert cooldown.run.read_record().parent == "runs/source/steps/3/model"
    assert cooldown.run.read_record().parent_name == "source@3"
    train_spec(resolve_branch(store, "cool-again", "cool@3", phase="cooldown"))
    assert read_digest(store, "cool-again") == read_digest(store, "cool")


def test_source_keeps_the_checkpoint_until_the_branch_finishes(store, source):
    spec = resolve_branch(store, "branch", "source@3")
    train_spec(spec, end_step=4)
    prune_checkpoints(source.checkpoint_directory, 1)
    assert list_steps(source) == [6, 3]
    train_spec(resolve_branch(store, "branch", "source@3"))
    prune_checkpoints(source.checkpoint_directory, 1)
    assert list_steps(source) == [6]
    assert resolve_branch(store, "branch", "source@3").run.has_model()
    assert read_digest(store, "branch") == read_digest(store, "source")


def test_corrupt_source_never_restarts_from_step_0(store, source):
    spec = resolve_branch(store, "branch", "source@3")
    for file in spec.branch.find_checkpoint().directory.list_files():
        if file.name.endswith(".pt"):
            file.write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"checkpoint of source@3.*checksum"):
        find_model(store, "source@3")
    with pytest.raises(RunError, match="source@3 is corrupt"):
        train_spec(spec)


def test_invalid_branches_name_the_cause(store, source):
    for name, model, settings, message in [
        ("new", "source@4", "", r"no checkpoint of step 4 \(steps: 3, 6\)"),
        ("new", "source@three", "", "whole number"),
        ("new", "source@best", "", "has been validated"),
        ("new", "source@6", "train.steps=5", "train.steps=5 is before source@6"),
        ("new", "source@3", "model.heads=2", "model.heads: 4 → 2"),
        ("source", "source@3", "", "choose another --name"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve_branch(store, name, model, settings)


@pytest.mark.parametrize("batch_size", [2, 16])
def test_new_batch_size_repeats_no_sample(store, dataset, source, batch_size):
    groups = dataset.list_row_groups("pairs")
    spec = resolve_branch(store, "branch", "source@3", f"train.batch_size={batch_size}")
    before = create_sampler(groups, source.read_record()).locate_rows(range(3), range(4))
    sampler = create_sampler(groups, spec.build_record(dataset, dataset))
    after = sampler.locate_rows(range(3, 3 * ROUND_STEPS), range(batch_size))
    rows = [row for batch in (*before, *after) for row in batch]
    assert len(set(rows)) == len(rows)


SHARDED = "nano train.zero_stage=3 train.ema_decay=0.9 train.validate_every=3"


def _train_on_two_workers(rank, dataset, base, directory):
    torch.set_num_threads(1)
    join_process_group(directory / "rendezvous", rank, 2)
    store = open_store(directory / "store")
    recipe = load_short_recipe(f"{SHARDED} train.workers=2 train.validation_samples=3", dataset)
    train_run(store, "two", recipe)
    train_run(store, "stopped", recipe, end_step=3)
    plain = "nano train.zero_stage=3 train.workers=2"
    train_run(store, "plain", load_short_recipe(plain, dataset))
    train_run(store, "plain-stopped", load_short_recipe(plain, dataset), end_step=3)
    unvalidated = f"{SHARDED} train.workers=2 train.validate_every=0"
    train_run(store, "unvalidated", load_short_recipe(unvalidated, dataset))
    # Unlike nano, this network has enough layers for ZeRO-3 to prefetch weights.
    flux = "paper train.workers=2 train.ema_decay=0.9 train.validation_samples=2 sampler.steps=2"
    for interval in (0, 2):
        settings = f"{flux} train.steps=3 train.validate_every={interval}"
        train_run(store, f"flux-{interval}", load_short_recipe(settings, dataset, base))


@pytest.mark.slow
def test_zero_3_checkpoint_of_two_workers_loads_and_resumes_on_one(store, dataset, base, tmp_path):
    run_on_two_workers(_train_on_two_workers, dataset, base, tmp_path)
    assert read_digest(store, "flux-0") == read_digest(store, "flux-2")
    assert read_digest(store, "unvalidated") == read_digest(store, "two")
    assert read_card(find_model(store, "two@3")) == read_card(store / "stopped-3")
    assert read_card(find_model(store, "plain@3")) == read_card(store / "plain-stopped-3")
    image, box = render_sign()
    assert Editor.load("two@3", store).edit(image, "Quiet", box=box).size == image.shape[1::-1]

    train_run(store, "stopped", load_short_recipe(f"{SHARDED} train.zero_stage=2", dataset))
    resumed, averaged, plain = (
        torch.cat([weight.flatten() for _, weight in sorted(read_model_weights(directory))])
        for directory in (find_model(store, name) for name in ("stopped", "two", "plain"))
    )
    # Another worker count changes only the order of summation.
    assert np.linalg.norm(resumed - averaged) < 0.01 * np.linalg.norm(plain - averaged)
