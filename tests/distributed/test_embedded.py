"""End-to-end tests that run the commands as subprocesses on the embedded cluster."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests

from benchmarks.serving import run_load_test
from stedit import Editor
from stedit.imaging.loading import decode_rgb, encode_png
from stedit.models.model_card import ModelCard
from stedit.training.engine import export_model
from tests.support import (
    create_engine,
    create_finished_run,
    get_curve,
    load_small_recipe,
    read_history_rows,
    read_wandb_records,
    render_sign,
    train_phase,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow]
SMALL = ["data.singles=256", "data.pairs=512", "data.validation=8", "data.test=16"]


class Command:
    """A `stedit` subprocess, with the child processes and IP addresses observed while it runs."""

    def __init__(self, directory, *arguments):
        self.blocked, self._directory = directory / "blocked", directory
        # The checkout is on the path, in case another copy of stedit is installed.
        search_path = Path(__file__).parent / "guard", Path(__file__).parents[2]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, search_path)),
            "BLOCKED_HOSTS_FILE": str(self.blocked),
            "STEDIT_STORE": str(directory / "store"),
        }
        with (directory / "out").open("w") as out, (directory / "error").open("w") as error:
            command = [sys.executable, "-m", "stedit", *arguments, "--json"]
            self.process = psutil.Popen(
                command, env=environment, stdout=out, stderr=error, cwd=directory
            )
        self.children, self.addresses = set(), set()

    def wait_for_exit(self, until=lambda: False):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and not until():
            if time.monotonic() > deadline:
                self.process.kill()
            with suppress(psutil.Error):
                self.children |= set(self.process.children(recursive=True))
            for process in (self.process, *self.children):
                with suppress(psutil.Error):
                    endpoints = [
                        endpoint
                        for c in process.net_connections()
                        for endpoint in (c.laddr, c.raddr)
                    ]
                    self.addresses |= {
                        endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints if endpoint
                    }
            time.sleep(1)
        self.out, self.error = ((self._directory / name).read_text() for name in ("out", "error"))
        return self.process.returncode

    def read_result(self):
        assert self.wait_for_exit() == 0, self.error
        return json.loads(self.out)

    def list_live_children(self):
        alive = psutil.wait_procs(self.children, timeout=15)[1]
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_quickstart_learns_logs_concisely_and_uses_only_loopback(tmp_path):
    command = Command(tmp_path, "quickstart", "train.steps=150", "train.validate_every=100", *SMALL)
    result = command.read_result()

    assert result["ned"] > 0.8 and result["copy_rate"] == 0
    assert result["ink_error"] < result["before_cooldown"]["ink_error"] / 2
    assert (Path(result["model"]) / "stedit.json").exists()
    # Both phases' galleries, the worst cases of both splits, and the last validation's edits.
    assert Path(result["report"]).read_text().count("<figure>") == 2 * (8 + 16) + (8 + 12) + 8
    assert len(list(tmp_path.glob("store/wandb/offline-run-*"))) == 4

    file = min(tmp_path.glob("store/wandb/offline-run-*/*.wandb"))
    rows = read_history_rows(read_wandb_records(file))
    for name in ("loss", "loss_by_timestep/0.5", "accuracy", "ink_error"):
        assert [step for step, _ in get_curve(rows, f"validation/{name}")] == [100, 150]
    assert all(norm > 0 for _, norm in get_curve(rows, "train/gradient_norm"))
    images = [
        decode_rgb((file.parent / "files" / name).read_bytes())
        for side in ("before", "after")
        for name in get_curve(rows, f"validation/{side}.filenames")[-1][1]
    ]
    assert len({image.tobytes() for image in images}) == 2 * 8

    first, *others = command.error.splitlines()
    assert "streaming_executor" in Path(first.split()[-1]).read_text()
    labels = {line.split()[0] for line in others}
    assert labels == {"prepare", "pretrain", "cooldown", "validate", "evaluate", "best"}

    assert command.addresses - {"::1"} == {"127.0.0.1"}
    assert not command.blocked.exists(), command.blocked.read_text()
    assert not list(Path.home().rglob("*onnxruntime*")), "ONNX Runtime's telemetry is on"
    assert not command.list_live_children()


def test_worker_error_is_reported_without_traceback(tmp_path, store):
    dataset = Command(tmp_path, "prepare", *SMALL).read_result()
    assert dataset["samples"] == 256 + 512 + 8 + 16
    Path(dataset["dataset"], "singles/00000.parquet").write_text("damaged")
    command = Command(tmp_path, "pretrain", *SMALL)
    assert command.wait_for_exit() == 2, command.error
    assert "00000.parquet: cannot read this shard" in command.error.splitlines()[-1]
    assert "Traceback" not in command.error and command.out == ""


def test_aborted_prepare_exits_cleanly(tmp_path):
    rows = (f"gone-{index}.jpg,word" for index in range(40_000))
    (tmp_path / "labels.csv").write_text("\n".join(["image,text", *rows]))
    command = Command(tmp_path, "prepare", "manifest:labels.csv")
    assert command.wait_for_exit() == 2, command.error
    assert "of 40000 images cannot be used" in command.error.splitlines()[-1]
    assert "Traceback" not in command.error and not command.list_live_children()
    [exclusion_file] = tmp_path.glob("store/datasets/*/left-out.jsonl")
    assert str(exclusion_file) in command.error and exclusion_file.parent.name.startswith(
        ".scratch"
    )


def test_served_lora_output_matches_editor(tmp_path, store, base, dataset, process_group):
    recipe = load_small_recipe("lora", base, "train.learning_rate=1e-2", "train.precision=fp32")
    train_phase(engine := create_engine(recipe), dataset, recipe, "cooldown")
    export_model(engine, ModelCard.from_recipe(recipe, "cooldown"), store / "lora")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = Command(tmp_path, "serve", f"--model={store}/lora", f"--port={port}")
    try:
        assert (
            command.wait_for_exit(lambda: "Serving" in (tmp_path / "error").read_text()) is None
        ), command.error
        image, box = render_sign()
        fields, files = {"text": "Quiet", "box": str(box)}, {"image": encode_png(image)}
        response = requests.post(
            f"http://127.0.0.1:{port}/v1/edit", fields, files=files, timeout=60
        )
    finally:
        command.process.terminate()
    expected = Editor.load(store / "lora").edit(image, "Quiet", box=box)
    assert np.abs(decode_rgb(response.content) - np.array(expected, int)).max() <= 1
    assert command.read_result()["url"].endswith(str(port)) and not command.list_live_children()
    assert command.addresses - {"::1"} == {"127.0.0.1"} and not command.blocked.exists()


def test_network_guard_blocks_and_records_remote_hosts(tmp_path):
    code = "import sys; sys.audit('socket.getaddrinfo', 'host.invalid', 80, 0, 0, 0)"
    environment = {
        "PYTHONPATH": str(Path(__file__).parent / "guard"),
        "BLOCKED_HOSTS_FILE": str(tmp_path / "blocked"),
    }
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 1
    assert "host.invalid" in (tmp_path / "blocked").read_text()


def test_server_survives_model_swaps_and_replica_loss_without_failed_requests(store, models):
    first = create_finished_run(store, "first", models["pretrain"], 0.5)
    better = create_finished_run(store, "better", models["cooldown"], 0.9, day=1)
    report = run_load_test(first, better, request_count=200, replica_count=1)
    assert set(report["statuses"]) == {200, 400} and report["unexpected"] == 0
    assert report["models"] == ["first", "better", "first", "better"]
    assert report["largest_difference"] <= 1 and report["mean_batch"] > 1
    assert report["after_kill"]["statuses"] == {200: 16}


def test_batch_continues_after_corrupt_image(tmp_path, models, editor):
    image, box = render_sign()
    for index in range(6):
        (tmp_path / f"{index}.png").write_bytes(encode_png(image) if index != 2 else b"broken")
    rows = [json.dumps({"image": f"{n}.png", "text": f"Gate {n}", "box": box}) for n in range(6)]
    (tmp_path / "edits.jsonl").write_text("\n".join(rows))
    arguments = "batch", "edits.jsonl", f"--model={models['cooldown']}", "--read"
    rejected = Command(tmp_path, *arguments, "--out=.")
    assert rejected.wait_for_exit() == 2 and "is an input file" in rejected.error

    command = Command(tmp_path, *arguments, "--out=edited")
    assert command.wait_for_exit() == 2 and "line 3" in command.error.splitlines()[-1]
    assert [json.loads(command.out)[key] for key in ("edited", "failed")] == [5, 1]
    *_, last = map(json.loads, (tmp_path / "edited/results.jsonl").read_text().splitlines())
    expected = editor.edit(image, "Gate 5", box=box, read=True)
    assert last["edits"] == expected.edits
    assert np.abs(decode_rgb(Path(last["out"]).read_bytes()) - np.array(expected, int)).max() <= 1
