import socket

import pytest
import ray
import torch

import stedit
from stedit.console import warn_once
from stedit.distributed import provenance
from stedit.distributed.provenance import record_provenance
from stedit.runs.code_version import get_code_version
from stedit.runs.provenance import read_attempts, warn_if_code_differs
from stedit.runs.registry import BranchPoint
from tests.stores import add_checkpoint, add_run
from tests.support import run_command
from tests.untrained import write_untrained_model

GPU_NODE = {"CPU": 96.0, "GPU": 8.0, "accelerator_type:H100": 1.0, "node:10.0.0.2": 1.0}


@pytest.fixture(autouse=True)
def _cluster(monkeypatch):
    nodes = [
        {"Alive": is_alive, "Resources": resources}
        for is_alive, resources in [(True, {}), (True, GPU_NODE), (True, GPU_NODE), (False, {})]
    ]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    warn_once.cache_clear()


def record_other_code(run):
    other_version = get_code_version().model_copy(update={"source_digest": "other"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provenance, "get_code_version", lambda: other_version)
        record_provenance(run)


def test_attempts_are_appended_shown_and_exported(store, capfd, tmp_path):
    run = add_run(store, "run", finished=False)
    record_other_code(run)
    add_checkpoint(run, 10)
    record_provenance(run)
    first, second = read_attempts(run)
    assert (first.start_step, second.start_step) == (0, 10)
    assert second.environment.code.version == stedit.__version__
    assert torch.__version__.startswith(second.environment.libraries["torch"])
    cluster = "1 node with 0 × CPU; 2 nodes, each with 96 × CPU and 8 × H100 GPU"
    assert second.environment.describe()["cluster"] == cluster
    text = (run.directory / "provenance.json").read_bytes().decode()
    assert '"/' not in text and "10.0.0.2" not in text and f'"{socket.gethostname()}"' not in text

    shown = run_command(capfd, "show", "run", f"--store={store}")["provenance"]
    assert shown == [first.model_dump(mode="json"), second.model_dump(mode="json")]
    write_untrained_model(run.model_directory)
    readme = stedit.export_model("run", tmp_path / "export", store=store).card.read_bytes().decode()
    assert "source other" in readme and "Provenance from step 10" in readme and cluster in readme


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("record_attempt", "expected"),
    [(record_provenance, None), (record_other_code, "source other"), (id, "recorded no version")],
)
def test_warning_names_the_other_code(store, caplog, finished, record_attempt, expected):
    run = add_run(store, "run", finished=False)
    record_attempt(run)
    warn_if_code_differs(run)
    assert not caplog.messages  # No step is stored yet.
    add_checkpoint(run, 10)
    record_provenance(run)
    add_run(store, "run", finished=finished)
    warn_if_code_differs(run)
    assert [expected in message for message in caplog.messages] == ([True] if expected else [])


def test_attempt_that_stored_no_step_gives_no_warning(store, caplog):
    run = add_run(store, "run", branched_from=BranchPoint(run="source", step=10))
    record_other_code(run)
    record_provenance(run)
    warn_if_code_differs(run)
    assert not caplog.messages


def test_corrupt_file_does_not_stop_training(store, caplog):
    run = add_run(store, "run", finished=False)
    (run.directory / "provenance.json").write_bytes(b"{")
    record_provenance(run)
    assert len(read_attempts(run)) == 1 and "provenance" in caplog.text
