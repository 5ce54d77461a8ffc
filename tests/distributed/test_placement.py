import os

import pytest

from stedit.config.loader import load_recipe
from stedit.distributed.disks import estimate_disk_requirements, find_disk_shortage
from stedit.distributed.nodes import Node, NodeResources
from stedit.distributed.placement import describe_missing_resources
from stedit.estimation.memory import GIB, estimate_training_memory
from stedit.models.registry import get_model_spec
from stedit.storage.path import StoragePath

A100 = NodeResources(memory=400 * GIB, gpu_memory=80 * GIB, disk_shortage=None, missing_paths=[])


@pytest.mark.parametrize(
    ("machine", "overrides", "cause"),
    [
        ({}, [], None),
        ({"gpu_memory": 24 * GIB}, [], "has GPUs of 24.0 GiB, but a worker needs 40"),
        ({}, ["train.zero_stage=1", "train.optimizer=adamw"], "train.zero_stage=3"),
        ({}, ["train.encoder_gpus=1"], "Raise train.encoder_gpus"),
        ({"memory": 64 * GIB}, [], "64.0 GiB of memory"),
        ({"disk_shortage": "is full"}, [], "is full"),
        ({"missing_paths": ["/models/flux"]}, [], "has no directory /models/flux"),
    ],
)
def test_missing_resources_for_paper_recipe_on_one_node(machine, overrides, cause):
    recipe = load_recipe("paper", overrides)
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    node = Node("id", "address", cpu_count=96, gpu_count=8, resources=A100._replace(**machine))
    reason = describe_missing_resources(
        node, 8, estimate_training_memory(model_spec, recipe.train), model_spec
    )
    assert reason is None if cause is None else cause in reason


def test_disk_requirements_sum_per_device_and_subtract_existing_files(store):
    recipe = load_recipe("paper").with_phase_length("pretrain", 3_000_000)
    model_spec = get_model_spec(recipe.inputs, recipe.model)

    def get_requirements(free_gib):
        return [
            d._replace(device=0, free_bytes=free_gib * GIB)
            for d in estimate_disk_requirements(recipe, model_spec, store)
        ]

    # The store needs 378 GiB and the Hugging Face cache 31 GiB: 409 GiB on one device.
    assert find_disk_shortage(get_requirements(415)) is None
    assert "378.3 GiB under --store, " in find_disk_shortage(get_requirements(395))
    assert (
        find_disk_shortage(d._replace(device=n) for n, d in enumerate(get_requirements(395)))
        is None
    )
    (store / "checkpoint").write_bytes(b"")
    os.truncate((store / "checkpoint").path, 30 * GIB)
    assert find_disk_shortage(get_requirements(395)) is None
    [staging, _] = estimate_disk_requirements(recipe, model_spec, StoragePath("s3://bucket/run"))
    assert (staging.setting_name, round(staging.required_bytes / GIB)) == ("TMPDIR", 89)


def test_unsized_recipe_that_keeps_all_checkpoints_needs_finite_space(store):
    recipe = load_recipe("nano", ["train.keep_checkpoints=all"])
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    [requirement] = estimate_disk_requirements(recipe, model_spec, store)
    assert requirement.required_bytes < GIB
