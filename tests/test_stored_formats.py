"""Compatibility tests for store format 1. Never regenerate the archive: release 0.1.0 wrote it.

Its expected.json has each command, the names that it printed, and the losses with which that
release finished the interrupted run.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from stedit import Editor
from stedit.distributed.cluster import connect_cluster
from stedit.runs.registry import Run, list_runs
from stedit.storage.path import open_store
from tests.support import render_sign, run_command

ARCHIVE = Path(__file__).parent / "fixtures/store-format-1.tar.xz"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEDIT_STORE", str(tmp_path / "store"))
    return json.loads((tmp_path / "expected.json").read_text())


def test_runs_are_listed_and_compared(expected, capfd):
    listing = run_command(capfd, "runs")
    assert listing["best"] == expected["runs"]["best"] and not listing["unreadable"]
    unfinished = [run["name"] for run in listing["runs"] if not run["finished"]]
    assert len(listing["runs"]) == 5 and unfinished == [expected["interrupted"]["run"]]
    assert sum(run["validation"] is not None for run in listing["runs"]) == 4

    names = expected["pretrain"]["run"], expected["cooldown"]["run"]
    tables = run_command(capfd, "runs", *names)["tables"]
    assert [len(table["rows"]) for table in tables.values()][:2] == [2, 1]


@pytest.mark.parametrize("command", ["cooldown", "diffste"])
def test_stored_models_load_and_edit(expected, command):
    image, box = render_sign()
    edited = Editor.load(expected[command]["run"]).edit(image, "PORT", box=box)
    assert edited.tobytes() != image.tobytes()


@pytest.mark.parametrize("command", ["pretrain", "cooldown", "diffste"])
def test_commands_find_their_finished_runs(expected, capfd, command):
    result = run_command(capfd, *expected[command]["arguments"])
    assert result["run"] == expected[command]["run"] and result["resumed_from"] == result["steps"]


@pytest.mark.ray
def test_store_resumes_evaluates_and_finds_its_dataset_and_sweep(expected, capfd):
    store = open_store()
    runs, datasets = list_runs(store), (store / "datasets").list_children()
    with connect_cluster():
        results = {
            command: run_command(capfd, *expected[command]["arguments"])
            for command in ("prepare", "sweep", "evaluate", "interrupted")
        }
    assert list_runs(store) == runs and (store / "datasets").list_children() == datasets
    assert results["prepare"]["name"] == expected["prepare"]["name"]
    assert results["sweep"]["study"] == expected["sweep"]["study"]
    assert [trial["status"] for trial in results["sweep"]["trials"]] == ["finished"] * 2
    assert results["evaluate"]["samples"] == results["evaluate"]["references"]["copy"]["samples"]

    resumed = expected["interrupted"]
    assert results["interrupted"]["run"] == resumed["run"]
    assert results["interrupted"]["resumed_from"] == resumed["resumed_from"]
    losses = [log.loss for log in Run.from_name(store, resumed["run"]).read_step_logs()]
    # Another CPU rounds differently. Another batch changes a loss by about 0.02.
    np.testing.assert_allclose(losses[resumed["resumed_from"] :], resumed["losses"], atol=1e-4)
