"""A short version of benchmarks/faults.py that injects several faults into one run."""

import json
import signal
import subprocess

import pytest

from benchmarks.faults import WORKER_TITLE
from benchmarks.training_run import SHUTDOWN_TIMEOUT_SECONDS, TrainingRun
from stedit.runs.checkpoints import list_complete_checkpoints

pytestmark = [pytest.mark.ray, pytest.mark.slow]
SMALL = ["data.singles=256", "data.pairs=1", "data.validation=8", "data.test=1"]
SMALL += ["train.steps=300", "train.batch_size=8", "train.checkpoint_every=20"]


def test_resume_after_faults_is_bit_identical(store, tmp_path):
    reference = TrainingRun(store / "unbroken", tmp_path / "unbroken.log", SMALL)
    faulted = TrainingRun(store / "harmed", tmp_path / "harmed.log", SMALL)
    faulted.wait_for_checkpoint(40)
    faulted.list_processes(WORKER_TITLE)[0].kill()
    concurrent_run = subprocess.run(faulted.command, capture_output=True, text=True)
    assert (
        concurrent_run.returncode == 2
        and f"by process {faulted.driver.pid}" in concurrent_run.stderr
    )
    faulted.wait_until(lambda: "Resuming" in faulted.log.read_text())
    faulted.wait_for_checkpoint(faulted.run.get_checkpoint_step() + 20)
    faulted.signal_driver(signal.SIGKILL)
    assert not faulted.list_leftover_processes(title=WORKER_TITLE)

    newest, older = list_complete_checkpoints(faulted.run.checkpoint_directory)[:2]
    newest.directory.list_files()[-1].write_bytes(b"cut")
    faulted.start()
    faulted.wait_for_checkpoint(newest.step + 20)
    assert f"checkpoint of step {newest.step}" in (log_text := faulted.log.read_text())
    assert f"from step {older.step}." in log_text
    assert faulted.signal_driver(signal.SIGINT) == 130 and not faulted.list_leftover_processes(
        SHUTDOWN_TIMEOUT_SECONDS
    )

    faulted.start()
    assert newest.step < faulted.wait_for_success() < 300 and reference.wait_for_success() == 0
    assert (
        faulted.get_weight_checksums() == reference.get_weight_checksums()
        and faulted.get_losses() == reference.get_losses()
    )
    assert "Traceback" not in faulted.log.read_text()
    assert json.loads(subprocess.check_output(faulted.command))["resumed_from"] == 300
