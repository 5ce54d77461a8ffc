import csv
import json
from pathlib import Path

import pytest
import wandb

from stedit.cli import main
from stedit.config.loader import load_recipe
from stedit.imaging.loading import encode_png
from stedit.reporting.plots import plot_lines
from stedit.reporting.study_report import Estimate, Gallery, StudyReport, Table
from stedit.reporting.wandb_logger import track_run, track_study_report
from stedit.runs.results import ExampleEdit
from tests.support import create_evaluation_result, read_wandb_records, record_run, render_sign

UNSAFE_TEXT = "=1+1 <b>|x"
PNG = encode_png(render_sign()[0])
EDITS = [ExampleEdit(before=PNG, after=PNG, truth=None, wanted=UNSAFE_TEXT, read=None)]
TABLE = Table(
    "cells",
    "Cells",
    ["cell", "accuracy"],
    [[UNSAFE_TEXT, Estimate("accuracy", 0.5, (0.4, 0.6))], ["b", None]],
)
REPORT = StudyReport(
    "grid",
    [TABLE],
    {"curve": plot_lines({"a": [(1, 2)]}, "x", "y")},
    Gallery({"a": EDITS, "b": EDITS}),
)


def test_text_is_escaped_in_html_markdown_and_csv(store):
    page = REPORT.write_files(store).read_bytes().decode()
    assert "<b>" not in page and "0.500 [0.400, 0.600]" in page and page.count("<img") == 4
    assert r"| =1+1 \<b>\|x | 0.500 [0.400, 0.600] |" in (store / "tables.md").read_bytes().decode()
    rows = list(csv.reader((store / "cells.csv").read_bytes().decode("utf-8-sig").splitlines()))
    assert rows[:2] == [
        ["cell", "accuracy", "accuracy_low", "accuracy_high"],
        [f"'{UNSAFE_TEXT}", "0.5", "0.4", "0.6"],
    ]


def test_offline_wandb_run_has_study_group_tables_and_images(store):
    recipe, run = load_recipe(), record_run(store, "cell", study="grid")
    with track_run(store, run, "pretrain", recipe.wandb) as tracker:
        tracker.log_model(run)
    track_study_report(store, REPORT, recipe)
    wandb.teardown()

    runs_by_job_type = {}
    for file in Path(store.path).glob("wandb/offline-run-*/*.wandb"):
        records = list(read_wandb_records(file))
        [header] = [record.run for record in records if record.HasField("run")]
        assert header.run_group == "grid"
        runs_by_job_type[header.job_type] = header, records, file.parent / "files/media"
    header, records, _ = runs_by_job_type["pretrain"]
    config = {item.key: json.loads(item.value_json) for item in header.config.update}
    assert (
        config.items()
        >= {"cell": "cell", "glyph": True, "style": False, "dataset": "small"}.items()
    )
    assert [r.artifact.name for r in records if r.HasField("artifact")] == ["model-cell"]

    media = runs_by_job_type["summary"][2]
    cells, examples = (
        json.loads(next(media.rglob(f"{n}_*.table.json")).read_text())
        for n in ("cells", "examples")
    )
    assert cells["data"][0] == [UNSAFE_TEXT, 0.5, 0.4, 0.6]
    assert examples["columns"] == ["wanted", "source", "a", "b"] and len(examples["data"]) == 1
    assert list(media.glob("images/plots/curve_*.png"))


def test_runs_are_compared_only_on_the_same_samples(store, capsys):
    record_run(
        store, "one", create_evaluation_result(0.9), create_evaluation_result(0.8, split="test")
    )
    second = record_run(
        store,
        "two",
        create_evaluation_result(0.95),
        create_evaluation_result(0.1, split="test", fingerprint="b"),
    )
    second.save_record(
        second.read_record().model_copy(update={"recipe": load_recipe("nano", ["seed=4"])})
    )
    with pytest.raises(SystemExit):
        main(["runs", "one", "two", f"--store={store}", "--json"])
    result = json.loads(capsys.readouterr().out)
    names = {key: [row[0] for row in table["rows"]] for key, table in result["tables"].items()}
    assert names == {
        "validation-replace-a": ["one", "two"],
        "test-replace-a": ["one"],
        "test-replace-b": ["two"],
        "settings": ["seed"],
    }
    assert result["best"] == "two" and Path(result["report"]).exists()
