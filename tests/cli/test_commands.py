import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from stedit.cli import main
from stedit.imaging.region import Region
from tests.datasets import SAMPLES, needs_samples, write_icdar_directory
from tests.support import create_evaluation_result, record_run, render_sign, write_dataset


@pytest.fixture
def stedit(capsys, monkeypatch, tmp_path):
    """Return a command runner (exit status, stdout, stderr) in a directory with photo.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEDIT_STORE", "store")
    Image.fromarray(render_sign()[0]).save("photo.png")

    def run_command(line):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_edit_output_matches_python_api(stedit, models, editor):
    box = render_sign()[1]
    command = f"edit photo.png --text Quiet --out new/out.png --model {models['cooldown']} --json"
    status, out, _ = stedit(f"{command} --box {','.join(map(str, box))}")
    assert status == 0
    expected = editor.edit("photo.png", "Quiet", box=box)
    assert Image.open(json.loads(out)["out"]).tobytes() == expected.tobytes()


def test_edits_from_repeated_options_and_from_file_match(stedit, models, tmp_path):
    command = f"edit photo.png --model {models['cooldown']} --read --json --out"
    (tmp_path / "edits.json").write_text(
        '[{"box": [0, 0, 120, 36], "text": "Top"}, {"box": "0,96,120,132", "text": 4072}]'
    )
    file_result = json.loads(stedit(f"{command} a.png --edits edits.json")[1])
    stedit(f"{command} b.png --box 0,0,120,36 --text Top --box 0,96,120,132 --text 4072")
    assert [edit["read"] for edit in file_result["edits"]] == ["Top", "4072"]
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_glyph_renders_legible_text(stedit, recognizer):
    assert stedit("glyph Harbor --out glyph.png")[0] == 0
    glyph = Image.open("glyph.png")
    region = Region.from_box((0, 0, *glyph.size), glyph.size)
    assert recognizer.recognize_region(np.asarray(glyph), region) == "Harbor"


def test_runs_lists_scores_and_best_run(stedit, store):
    empty = {"runs": [], "best": None, "comparisons": [], "unreadable": {}}
    assert json.loads(stedit("runs --json")[1]) == empty
    record_run(store, "good", create_evaluation_result(0.9))
    record_run(store, "poor", create_evaluation_result(0.2), day=1)
    record_run(store, "cut", day=2, finished=False)
    listing = json.loads(stedit("runs --json")[1])
    assert [run["name"] for run in listing["runs"]] == ["good", "poor", "cut"]
    assert listing["best"] == "good"
    _, good, poor, unfinished = stedit("runs")[1].splitlines()
    assert good.endswith("best") and "0.200" in poor and unfinished.endswith("not finished")


def test_inspect_reports_counts_and_errors_and_writes_sheet(stedit):
    directory = write_icdar_directory("photos", 5)
    (directory / "img_0.jpg").write_text("broken")
    (directory / "gt_img_1.txt").write_text("1,2,3")
    status, out, _ = stedit("inspect photos --format icdar15 --sheet sheet.png --json")
    counts = [json.loads(out)[key] for key in ("images", "regions", "ignored", "skipped")]
    assert (status, counts) == (0, [4, 6, 3, 2]) and Image.open("sheet.png").height == 2 * 256
    out = stedit("inspect icdar15:photos")[1]
    assert "img_0.jpg: not an image" in out and "gt_img_1.txt, line 1: expected eight" in out


@needs_samples
def test_inspect_counts_labels_whose_images_are_absent(stedit):
    result = json.loads(stedit(f"inspect {SAMPLES}/paddle --format paddle --json")[1])
    assert (result["regions"] + result["ignored"], result["skipped"]) == (369, 30)
    assert not result["usable"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("edit gone.png --text a --box 0,0,50,20 --out o.png", "gone.png: No such file"),
        ("edit photo.png --text a --box 0,0,50 --out o.png", "four numbers"),
        ("edit photo.png --text a --box left --out o.png", "must be comma-separated numbers"),
        (
            "edit photo.png --text a --box 0,0,50,20 --out o.doc",
            "o.doc: unsupported file extension",
        ),
        ("edit photo.png --text a --box 0,0,50,20 --out ./photo.png", "--overwrite"),
        ("edit photo.png --text a --box 0,0,50,20 --out o.png", "stedit quickstart"),
        ("edit photo.png --text a --text b --box 0,0,50,20 --out o.png", "2 values for 1"),
        ("edit photo.png --text a --find Harbor --out o.png", "first: 'Market'"),
        ("batch gone.csv --out edited", "no such file"),
        ("deploy typo", "'typo'"),
        ("serve --host 192.0.2.1", "STEDIT_TOKEN"),
        ("glyph \ue000 --out o.png", "U+E000"),
        ("glyph a --out photo.png/o.png", "photo.png"),
        ("pretrain train.step=1", "did you mean 'train.steps'"),
        (
            "pretrain --recipe giant",
            "one of: diffste, diffste-nano, fast, lora, micro, nano, paper",
        ),
        ("prepare inputs.glyph_font=Nowhere", "font 'Nowhere'"),
        ("quickstart --name ../up", "run name"),
        ("cooldown", "stedit pretrain"),
        ("inspect .", "pass --format"),
        ("inspect gone --format mlt", "gone: no such file"),
        ("prepare . --format icdar15", "contains no *.txt file"),
        ("prepare --holdout 0.5", "pass a PATH"),
        ("prepare data.languages=en,xx", "a subset of ar, en"),
        ("pretrain --dataset typo", "dataset 'typo'"),
        ("evaluate --model copy --preset anytext --protocol replace", "--preset anytext"),
        ("evaluate --model typo", "'typo'"),
    ],
)
def test_bad_input_exits_2_with_one_message(stedit, line, message):
    status, out, error = stedit(line)
    assert (status, out) == (2, "")
    assert message in error and len(error.splitlines()) == 1


@pytest.mark.parametrize(
    "line",
    [
        "evaluate --model copy --dataset small data.test=5",
        "evaluate --model copy --dataset small --split validation data.validation=1",
        "pretrain --dataset small data.singles=5",
        "quickstart --dataset small data.test=5",
        "prepare icdar15:. data.test=5",
    ],
)
def test_data_override_without_effect_is_refused(stedit, store, line):
    write_dataset(store, singles=1, pairs=1, validation=2, test=1)
    status, _, error = stedit(line)
    assert status == 2 and line.split()[-1].partition("=")[0] in error


def test_cli_import_loads_no_heavy_modules():
    code = "import sys, stedit.cli; print({'torch', 'ray', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
