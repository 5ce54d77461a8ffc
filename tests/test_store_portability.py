"""Tests that a store works in another location, and that reading it imports no plug-in."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import stedit
from stedit import Editor
from stedit.config.loader import load_recipe
from stedit.config.plugins import load_plugin
from stedit.data.shards import Dataset
from stedit.imaging.loading import encode_png
from stedit.models.model_card import copy_model, read_card
from stedit.runs.registry import RunStep
from stedit.serving.model_selection import ModelSelector, list_pinned_models
from stedit.storage.path import open_store
from stedit.training.resolution import resolve_cooldown_spec
from stedit.workflows.arguments import collect_overrides
from tests.stores import add_checkpoint, add_run, read_tree
from tests.support import (
    create_evaluation_result,
    create_test_api,
    render_sign,
    run_command,
    write_dataset,
)
from tests.untrained import write_untrained_model

IMAGE, BOX = render_sign()


def add_trained_run(store, *overrides):
    recipe = load_recipe("nano", ["sampler.steps=1", *overrides])
    run = add_run(store, "source", create_evaluation_result(), recipe=recipe)
    run.model_directory.delete()
    write_untrained_model(run.model_directory)
    write_untrained_model(RunStep.from_run(run, 5).model_directory, seed=1)
    return run


def get_edit_bytes(model, store):
    return Editor.load(model, store).edit(IMAGE, "Quiet", box=BOX).tobytes()


def get_served_name(api):
    client = TestClient(api, base_url="http://127.0.0.1")
    fields = {"text": "Quiet", "box": ",".join(map(str, BOX))}
    response = client.post("/v1/edit", data=fields, files={"image": encode_png(IMAGE)})
    return response.headers["x-stedit-model"]


@pytest.mark.parametrize("route", [("old", "new"), ("old", "s3"), ("s3", "new")], ids="-to-".join)
def test_moved_store_lists_shows_edits_and_resumes_a_cooldown(route, request, tmp_path, capfd):
    old_store, new_store = (
        open_store(f"{request.getfixturevalue('s3_bucket')}/a" if name == "s3" else tmp_path / name)
        for name in route
    )
    source = add_trained_run(old_store)
    dataset = write_dataset(old_store, singles=1, pairs=2, validation=1, test=1)
    overrides = collect_overrides(old_store, None, str(dataset.directory))
    spec = resolve_cooldown_spec(old_store, None, overrides, None, "source")
    record = spec.build_record(dataset, dataset)
    spec.run.save_record(record)
    add_checkpoint(spec.run, 10)
    variant = source.get_variant_directory({"steps": 9})
    copy_model(source.model_directory, read_card(source.model_directory), variant)
    stedit.deploy_model("source@5", store=old_store)
    stedit.deploy_model(variant, store=old_store)
    expected_edits = [get_edit_bytes(model, old_store) for model in ("best", "source@5")]

    for name, data in read_tree(old_store).items():
        assert old_store.path.encode() not in data, name
        (new_store / name).write_bytes(data)
    old_store.delete()

    listing = run_command(capfd, "runs", f"--store={new_store}")
    assert listing["best"] == "source" and len(listing["runs"]) == 2
    [edge] = stedit.describe_run(spec.run.name, store=new_store).ancestors
    assert edge.source == "source" and edge.is_source_stored
    assert spec.run.name in stedit.describe_dataset("small", store=new_store).runs
    assert [get_edit_bytes(model, new_store) for model in ("best", "source@5")] == expected_edits

    resumed = resolve_cooldown_spec(new_store, record.recipe, (), spec.run.name, None)
    assert resumed.parent == new_store / "runs/source/model"
    assert resumed.run.get_checkpoint_step() == 10
    assert Dataset.find(new_store, resumed.recipe.data.dataset).count_rows("pairs") == 2
    assert resolve_cooldown_spec(new_store, None, overrides, None, "source").run == resumed.run

    served = ModelSelector.from_model_name(new_store, "best", None).resolve_preferred_model()
    assert served.directory == new_store / source.format_location(variant)
    assert list_pinned_models(new_store)[1:] == ["source@5", "source"]


def test_absolute_paths_in_an_earlier_deployment_follow_the_store(store, tmp_path):
    run = add_trained_run(store)
    entry = run.get_step_directory(5) / "model"
    record = f'{{"models": ["{entry}"], "time": "2027-01-01T00:00:00Z"}}'
    (store / "deployed.json").write_bytes(record.encode())
    new_store = open_store(shutil.move(store.path, tmp_path / "new"))
    assert list_pinned_models(new_store) == ["source@5"]


def test_server_follows_a_deployed_step_by_name(store):
    run = add_trained_run(store)
    api, watcher = create_test_api(store)
    change = stedit.deploy_model(run.get_step_directory(5) / "model", store=store)
    assert (change.model, change.before) == ("source@5", "best")
    asyncio.run(watcher.refresh_model())
    assert get_served_name(api) == "source@5"
    assert watcher.current.card == read_card(RunStep.from_run(run, 5).model_directory)
    assert stedit.deploy_model("best", store=store).before == "source@5"
    asyncio.run(watcher.refresh_model())
    assert get_served_name(api) == "source"
    assert ModelSelector.from_model_name(store, "source@5", None).list_model_names() == ["source@5"]


def test_reading_a_run_never_imports_its_plugins(store, tmp_path, monkeypatch, capfd):
    marker_file = tmp_path / "imported"
    Path(tmp_path, "stored_plugin.py").write_text(
        f"open({str(marker_file)!r}, 'w').close()\nf = id"
    )
    monkeypatch.syspath_prepend(tmp_path)
    kinds = "losses", "augmentations", "callbacks"
    add_trained_run(store, *(f"plugins.{kind}=stored_plugin:f" for kind in kinds))
    (tmp_path / "photo.png").write_bytes(encode_png(IMAGE))
    edit_options = "--text=Quiet", f"--box={','.join(map(str, BOX))}", "--overwrite"
    for model in ("source", "source@5"):
        for command in (
            ["runs"],
            ["runs", "source"],
            ["show", model],
            ["datasets"],
            [
                "edit",
                tmp_path / "photo.png",
                *edit_options,
                f"--model={model}",
                "--out",
                tmp_path / "out.png",
            ],
            ["export", model, tmp_path / f"export-{model}"],
            ["deploy", model],
            ["prune", "--dry-run"],
        ):
            run_command(capfd, *command, f"--store={store}")
        assert get_served_name(create_test_api(store)[0]) == model
    assert not marker_file.exists()

    load_plugin("stored_plugin:f")
    del sys.modules["stored_plugin"]
    assert marker_file.exists()


def test_store_commands_import_neither_ray_nor_torch():
    names = "describe_run, list_datasets, delete_items, prune_runs, export_model"
    code = f"import sys; from stedit import {names}; print({{'torch', 'ray'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
