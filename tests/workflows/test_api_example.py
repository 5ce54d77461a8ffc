"""The example in docs/api.md, with shorter training."""

import re
from pathlib import Path

import pytest
from PIL import Image

from stedit.distributed.cluster import connect_cluster
from tests.datasets import WORDS, render_text_image

pytestmark = [pytest.mark.ray, pytest.mark.slow]
TINY_SETTINGS = (
    '"pretrain.steps": 4, "data": {"singles": 16, "pairs": 1, "validation": 2, "test": 1}'
)


def test_documented_example_prepares_trains_evaluates_and_edits(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    example = re.search(r"(?s)```python\n(.*?)```", page)[1]
    example = example.replace('"pretrain.steps": 600', TINY_SETTINGS).replace("2200", "4")
    monkeypatch.setenv("STEDIT_STORE", str(tmp_path / "store"))
    (tmp_path / "photos").mkdir()
    names = ["shop.jpg", *(f"{index}.jpg" for index in range(4))]
    for seed, name in enumerate(names):
        render_text_image(seed).save(tmp_path / "photos" / name)
    rows = [f'{name},"{",".join(map(str, WORDS["Market"]))}",Market' for name in names]
    (tmp_path / "photos/labels.csv").write_text("\n".join(["image,box,text", *rows]))

    variables = {}
    with connect_cluster():
        monkeypatch.chdir(tmp_path)
        exec(example, variables)
    scores = variables["result"].scores
    assert (scores.dataset, scores.samples, variables["run"].steps) == ("photos", 1, 4)
    assert Image.open("edited.png").tobytes() != Image.open("photos/shop.jpg").tobytes()
