"""End-to-end test of `prepare`, training and `evaluate` on user images, on an embedded cluster."""

import json
from pathlib import Path

import pytest

from stedit.cli import main
from stedit.distributed.cluster import connect_cluster
from stedit.storage.path import StoragePath
from tests.datasets import write_icdar_directory

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_images_on_s3_are_prepared_trained_on_and_evaluated(s3_bucket, models, tmp_path, capfd):
    def run_stedit(line):
        with pytest.raises(SystemExit) as exit_info:
            main([*line.split(), "--store", str(tmp_path / "store"), "--json"])
        out, error = capfd.readouterr()
        assert exit_info.value.code == 0, error
        return json.loads(next(line for line in out.splitlines() if line.startswith("{")))

    for file in write_icdar_directory(tmp_path / "photos", 10).iterdir():
        StoragePath.parse(f"{s3_bucket}/photos/{file.name}").write_bytes(file.read_bytes())
    with connect_cluster():
        prepare_result = run_stedit(
            f"prepare {s3_bucket}/photos --format icdar15 --name mine --make-pairs 40"
        )
        cooldown_result = run_stedit(
            f"cooldown --model {models['cooldown']} --dataset mine train.steps=10"
        )
        scores = run_stedit("evaluate")
        run_stedit(f"evaluate --dataset mine --protocol reconstruct --export {tmp_path}/tasks")
        next((tmp_path / "tasks/images").iterdir()).unlink()
        directory_scores = run_stedit(
            f"evaluate --dataset mine --protocol reconstruct --images {tmp_path}/tasks/images"
        )

    assert prepare_result["splits"] == {"singles": 7, "pairs": 40, "validation": 1, "test": 2}
    assert cooldown_result["validation"]["dataset"] == scores["dataset"] == "mine"
    assert scores["model"] == cooldown_result["model"] and scores["ned"] > 0.7
    assert (
        scores["references"]["copy"]["accuracy"] == 0
        and "overlay" in Path(scores["report"]).read_text()
    )
    assert (
        directory_scores["missing"] == 1
        and directory_scores["accuracy"] == directory_scores["ceiling"] / 2 > 0
    )
