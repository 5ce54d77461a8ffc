"""Tests that commands and saves neither destroy files nor lose all work to one bad file."""

import errno
import io
import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

from stedit.cli import main
from stedit.errors import InputError
from stedit.evaluation.export import export_evaluation_samples
from stedit.inference.result import EditedImage
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import StoragePath
from tests.datasets import (
    prepare_test_dataset,
    read_source,
    render_text_image,
    write_icdar_directory,
)
from tests.permissions import enforce_permissions

INSPECT = "inspect images --format icdar15"


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """Return a command runner (exit status, stderr) in a directory with a dataset in images/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_icdar_directory(tmp_path / "images", 3)

    def run_line(line):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        return exit_info.value.code, capsys.readouterr().err

    return run_line


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` bytes fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("sheet", ["images/img_2.jpg", "~/images/img_2.jpg"])
def test_sheet_does_not_replace_an_input_beyond_the_limit(run_command, sheet):
    original = Path("images/img_2.jpg").read_bytes()
    status, error = run_command(f"{INSPECT} --limit 1 --sheet {sheet}")
    assert (status, "--overwrite" in error) == (2, True)
    assert Path("images/img_2.jpg").read_bytes() == original
    assert run_command(f"{INSPECT} --limit 1 --sheet {sheet} --overwrite")[0] == 0
    assert Path("images/img_2.jpg").read_bytes() != original


def test_sheet_does_not_replace_an_edit_or_an_image_of_its_size(run_command):
    EditedImage.from_image(render_text_image(), []).save("edited.png")
    Image.new("RGB", (1680, 512), (245, 245, 245)).save("blank.png")
    for name in ("edited.png", "blank.png"):
        assert run_command(f"{INSPECT} --sheet {name}")[0] == 2


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "avif"])
def test_sheet_replaces_an_earlier_sheet(run_command, suffix):
    for limit in (1, 3):
        assert run_command(f"{INSPECT} --limit {limit} --sheet sheet.{suffix}")[0] == 0
    assert Image.open(f"sheet.{suffix}").size == (1680, 512)  # 2×2 tiles of 840×256.
    assert b"stedit inspect" in Path(f"sheet.{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("edit images/img_0.jpg --box 40,50,220,100 --text a", "is an input file"),
        ("rate first second", "exists"),
    ],
)
def test_output_check_expands_the_home_directory(run_command, line, message):
    assert message in run_command(f"{line} --out=~/images/img_0.jpg")[1]


def test_failed_save_leaves_existing_file_unchanged(tmp_path):
    file = tmp_path / "edited.png"
    file.write_bytes(b"old")
    image = EditedImage.from_image(render_text_image(), [])
    with limit_file_size(1000), pytest.raises(OSError, match=r"edited\.png|too large"):
        image.save(file)
    assert file.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [file]


def test_save_respects_a_read_only_file(tmp_path):
    file = tmp_path / "edited.png"
    file.write_bytes(b"old")
    file.chmod(0o444)
    image = EditedImage.from_image(render_text_image(), [])
    with enforce_permissions(), pytest.raises(PermissionError):
        image.save(file)


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("writer", ["save", "store"])
def test_overwrite_preserves_file_mode_and_symlink(tmp_path, mode, writer):
    target = tmp_path / "target.png"
    target.write_bytes(b"old")
    target.chmod(mode)
    link = tmp_path / "link.png"
    link.symlink_to("target.png")
    if writer == "save":
        EditedImage.from_image(render_text_image(), []).save(link)
    else:
        StoragePath.parse(link).write_bytes(b"new")
    assert link.is_symlink()
    assert target.read_bytes() != b"old"
    assert stat.S_IMODE(target.stat().st_mode) == mode


def test_save_writes_into_a_named_pipe(tmp_path):
    pipe = tmp_path / "pipe.png"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        EditedImage.from_image(Image.new("RGB", (8, 8)), []).save(pipe)
        assert Image.open(io.BytesIO(reader.read())).size == (8, 8)


def test_image_without_read_permission_is_skipped_and_named(tmp_path):
    (write_icdar_directory(tmp_path, 3) / "img_1.jpg").chmod(0)
    with enforce_permissions():
        samples, statistics = read_source(tmp_path, "icdar15")
    [problem] = statistics.skipped
    assert (len(samples), statistics.skipped_image_count) == (2, 1)
    assert "img_1.jpg: permission denied" in problem.cause


def test_io_error_on_an_image_stops_the_job(tmp_path, monkeypatch):
    def fail_to_read(file):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(StoragePath, "read_bytes", fail_to_read)
    with pytest.raises(OSError, match="Input/output"):
        read_source(write_icdar_directory(tmp_path, 1), "icdar15")


def test_interrupted_export_can_be_repeated(store, tmp_path):
    dataset = prepare_test_dataset(
        store, write_icdar_directory(tmp_path / "images", 2), holdout=1
    ).dataset
    directory = StoragePath.parse(tmp_path / "tasks")
    with limit_file_size(1000), pytest.raises(OSError, match="too large"):
        export_evaluation_samples(dataset, EvaluationConfig(), directory)
    with pytest.raises(InputError, match="not empty"):
        export_evaluation_samples(dataset, EvaluationConfig(protocol="reconstruct"), directory)
    assert export_evaluation_samples(dataset, EvaluationConfig(), directory) == 2
    assert [child.name for child in directory.list_children()] == ["edits.jsonl", "images", "masks"]
    with pytest.raises(InputError, match="not empty"):
        export_evaluation_samples(dataset, EvaluationConfig(), directory)
