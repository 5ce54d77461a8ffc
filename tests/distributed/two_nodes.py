"""The paper recipe as jobs on two Ray nodes that share only an S3 server.

test_jobs.py runs this in fresh namespaces.
"""

import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

from benchmarks.two_nodes import HEAD_ADDRESS, WORKER_ADDRESS, start_nodes
from stedit import Editor
from stedit.runs.checkpoints import list_complete_checkpoints
from stedit.runs.registry import Run
from stedit.storage.path import open_store
from tests.support import render_sign

SECRETS = {
    name: secrets.token_hex(20) for name in ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "WANDB_API_KEY")
}


def submit_job(job, *arguments, fails=False):
    command = ["ray", "job", "submit", "--working-dir", ".", "--", job, "--json", *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert bool(process.returncode) == fails, process.stdout
    assert not any(secret in process.stdout for secret in SECRETS.values())
    return process.stdout if fails else json.loads(re.search(r"(?m)^\{.*", process.stdout)[0])


def main(node_directory, base):
    os.environ |= SECRETS
    start_nodes(node_directory, f"cp -r {base} {node_directory}/flux")

    error_output = submit_job("jobs/prepare.py", f"--store={node_directory}/store", fails=True)
    assert f"local path that node {WORKER_ADDRESS} cannot access" in error_output

    overrides = [
        f"model.base={node_directory}/flux",
        "train.device=cpu",
        "train.workers=2",
        "train.batch_size=4",
    ]
    overrides += ["inputs.width=96", "inputs.height=64", "data.singles=16", "data.pairs=2"]
    overrides += ["data.validation=2", "data.test=4"]
    assert submit_job("jobs/prepare.py", "--recipe=paper", *overrides)["samples"] == 24
    extensions = ["plugins.losses=examples.edge_loss:compute_edge_loss", "train.ema_decay=0.9"]
    extensions += ["train.validate_every=2", "train.checkpoint_every=2", "sampler.steps=2"]
    pretrained = submit_job("jobs/pretrain.py", "--recipe=paper", *overrides, *extensions)
    cooldown_result = submit_job(
        "jobs/cooldown.py",
        f"--model={pretrained['run']}@2",
        "train.validate_every=0",
        "train.checkpoint_every=500",
    )
    # Random base weights give both runs a score of 0, so the cooldown does not become `best`.
    scores = submit_job("jobs/evaluate.py", f"--model={cooldown_result['run']}", "--no-references")
    assert (pretrained["steps"], cooldown_result["steps"]) == (16 / 4, 10 * 2 / 4)
    assert scores["model"] == cooldown_result["model"] and scores["samples"] == 4

    store = open_store()
    run = Run.from_name(store, cooldown_result["run"])
    train = run.read_record().recipe.train
    assert (train.zero_stage, train.precision, train.optimizer) == (3, "bf16", "adamw8bit")
    assert run.read_record().parent_name == f"{pretrained['run']}@2" and run.report.exists()
    history = Run.from_name(store, pretrained["run"]).read_history()
    assert [validation.step for validation in history.validations] == [2, 4]
    assert history.logs[-1].loss_terms["compute_edge_loss"] > 0
    [last] = list_complete_checkpoints(run.checkpoint_directory)
    assert last.step == 5 and len(last.read_manifests()) == 2
    [log] = Path(node_directory).glob(".stedit/logs/*-cooldown-*")
    assert set(re.findall(r"ip=([\d.]+), pid=\d+\) world_rank", log.read_text())) == {
        HEAD_ADDRESS,
        WORKER_ADDRESS,
    }

    image, box = render_sign()
    assert Editor.load().edit(image, "Quiet", box=box).tobytes() != image.tobytes()

    written = {str(file): file.read_bytes() for file in store.list_files(recursive=True)}
    for pattern in (".stedit/**/*", "ray/session_latest/logs/**/*"):
        written |= {
            str(f): f.read_bytes() for f in Path(node_directory).glob(pattern) if f.is_file()
        }
    assert any(name.endswith(".wandb") for name in written)
    for name, secret in SECRETS.items():
        assert [file for file, data in written.items() if secret.encode() in data] == [], name


if __name__ == "__main__":
    main(*sys.argv[1:])
