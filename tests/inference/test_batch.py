"""Tests of the `batch` command with a real model. Tasks run in this process instead of on Ray."""

import errno
import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from PIL import Image

from stedit.cli import main
from stedit.inference.editor import Editor
from stedit.storage.path import StoragePath
from tests.permissions import enforce_permissions
from tests.support import render_sign
from tests.untrained import write_untrained_model

IMAGE, BOX = render_sign()
RESULTS = Path("out/results.jsonl")


def replace_ray(monkeypatch):
    """Patch Ray out, so that tasks of two images each run sequentially in this process."""

    def map_locally(function, indices):
        return map(function, indices)

    monkeypatch.setattr("stedit.workflows.edit_batch.open_ray_session", lambda *_: nullcontext())
    monkeypatch.setattr("stedit.distributed.nodes.check_shared_paths", lambda *_: None)
    monkeypatch.setattr("stedit.distributed.batch_editor.map_distributed", map_locally)
    monkeypatch.setattr("stedit.distributed.batch_editor.get_pool_options", lambda *_: {})
    monkeypatch.setattr("stedit.distributed.batch_editor.get_cpu_count", lambda: 1)
    monkeypatch.setattr("ray.put", lambda value: value)
    monkeypatch.setattr("ray.get", lambda value: value)


def inject_fault(monkeypatch, call_number, fault):
    """Call `fault` before edit number `call_number`, counted from 1."""
    answer = Editor.execute_request
    calls = []

    def answer_with_fault(editor, request):
        calls.append(request)
        if len(calls) == call_number:
            fault()
        return answer(editor, request)

    monkeypatch.setattr(Editor, "execute_request", answer_with_fault)


def build_raiser(error):
    def raise_error(*_):
        raise error

    return raise_error


def write_table(indices):
    rows = [json.dumps({"image": f"{n}.png", "text": f"Gate {n}", "box": BOX}) for n in indices]
    Path("edits.jsonl").write_text("\n".join(rows))


def read_rows(file=RESULTS):
    """Return each row's image number, status and reported text."""
    rows = map(json.loads, file.read_bytes().splitlines())
    return [
        (int(Path(row["image"]).stem), row["status"], row["edits"] and row["edits"][0]["text"])
        for row in rows
    ]


def build_rows(status, indices):
    return [(index, status, f"Gate {index}") for index in indices]


@pytest.fixture
def run_batch(tmp_path, monkeypatch, capsys):
    """Return a function that runs `batch` on eight images and returns (exit status, stderr)."""
    monkeypatch.chdir(tmp_path)
    replace_ray(monkeypatch)
    write_untrained_model(StoragePath.parse("model"))
    for index in range(8):
        Image.fromarray(IMAGE).save(f"{index}.png")
    write_table(range(8))

    def run_command(*options, out="out"):
        with pytest.raises(SystemExit) as exit_info:
            main(["batch", "edits.jsonl", "--model=./model", f"--out={out}", *options])
        return exit_info.value.code, capsys.readouterr().err

    return run_command


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_interrupt_preserves_result_rows_of_finished_images(
    run_batch, monkeypatch, request, storage
):
    out = "out" if storage == "local" else f"{request.getfixturevalue('s3_bucket')}/out"
    results = StoragePath.parse(out) / "results.jsonl"
    inject_fault(monkeypatch, 4, build_raiser(KeyboardInterrupt()))
    assert run_batch(out=out)[0] != 0
    assert read_rows(results) == build_rows("edited", range(3))
    assert run_batch(out=out)[0] == 0
    assert read_rows(results) == build_rows("kept", range(3)) + build_rows("edited", range(3, 8))
    assert len(results.parent.list_children()) == 9


@pytest.mark.slow
def test_sigkill_preserves_result_rows(run_batch):
    program = """
import os, signal, pytest
from tests.inference import test_batch
monkeypatch = pytest.MonkeyPatch()
test_batch.replace_ray(monkeypatch)
test_batch.inject_fault(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGKILL))
test_batch.main(["batch", "edits.jsonl", "--model=./model", "--out=out"])
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    process = subprocess.run([sys.executable, "-c", program], env=environment, timeout=300)
    assert process.returncode == -signal.SIGKILL
    assert read_rows() == build_rows("edited", range(2))
    assert run_batch()[0] == 0
    assert read_rows() == build_rows("kept", range(3)) + build_rows("edited", range(3, 8))


def test_results_file_is_rewritten_twice_for_any_row_count(run_batch, monkeypatch):
    written_names = []
    write_bytes = StoragePath.write_bytes

    def record_write(file, data):
        written_names.append(file.name)
        write_bytes(file, data)

    monkeypatch.setattr(StoragePath, "write_bytes", record_write)
    run_batch()
    assert written_names.count("results.jsonl") == 2


def test_rows_of_another_table_are_preserved(run_batch):
    for indices in ([0, 1], [2], [1]):
        write_table(indices)
        assert run_batch()[0] == 0
    assert read_rows() == build_rows("edited", [0, 2]) + build_rows("kept", [1])


def test_truncated_last_row_is_dropped(run_batch):
    run_batch()
    RESULTS.write_bytes(RESULTS.read_bytes()[:-20])
    assert run_batch()[0] == 0
    assert read_rows() == [*build_rows("kept", range(7)), (7, "kept", None)]


@pytest.mark.parametrize("content", ['{"accuracy": 1}\n', '{"image": "a", "out": "b"}', "notes"])
def test_foreign_results_file_needs_overwrite(run_batch, content):
    RESULTS.parent.mkdir()
    RESULTS.write_text(content)
    status, error = run_batch()
    assert (status, "--overwrite" in error) == (2, True)
    assert RESULTS.read_text() == content
    assert run_batch("--overwrite")[0] == 0
    assert read_rows() == build_rows("edited", range(8))


def test_empty_results_file_is_replaced(run_batch):
    RESULTS.parent.mkdir()
    RESULTS.touch()
    assert run_batch()[0] == 0


def test_unreadable_image_does_not_fail_other_images(run_batch):
    Path("2.png").chmod(0)
    with enforce_permissions():
        status, error = run_batch()
    assert (status, "1 of 8" in error) == (2, True)
    assert [row[0] for row in read_rows() if row[1] == "edited"] == [0, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "I/O error"), ZeroDivisionError("in a library")]
)
def test_exception_fails_one_image(run_batch, monkeypatch, error):
    inject_fault(monkeypatch, 3, build_raiser(error))
    status, message = run_batch()
    assert (status, "1 of 8" in message, str(error) in message) == (2, True, True)
    assert [row[0] for row in read_rows() if row[1] == "edited"] == [0, 1, 3, 4, 5, 6, 7]


def test_model_that_does_not_load_stops_the_command(run_batch):
    next(Path("model").rglob("*.safetensors")).write_bytes(b"truncated")
    status, error = run_batch()
    assert (status, "failed to load" in error) == (2, True)
    assert read_rows() == []


def test_full_disk_stops_the_command_and_preserves_result_rows(run_batch, monkeypatch):
    fsync = os.fsync
    fail_fsync = build_raiser(OSError(errno.ENOSPC, "No space left on device"))
    inject_fault(monkeypatch, 4, lambda: monkeypatch.setattr(os, "fsync", fail_fsync))
    status, error = run_batch()
    assert (status, "3.png" in error.splitlines()[-1]) == (1, True)
    monkeypatch.setattr(os, "fsync", fsync)
    assert run_batch()[0] == 0
    assert read_rows() == build_rows("kept", range(3)) + build_rows("edited", range(3, 8))
