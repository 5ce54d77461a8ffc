import pytest
from PIL import Image

from stedit import InputError
from stedit.inference.batch import read_jobs, run_job
from stedit.inference.edit_spec import Options
from stedit.storage.path import StoragePath
from tests.support import render_sign

IMAGE, BOX = render_sign()
BOX_CELL = " ".join(map(str, BOX))


@pytest.fixture
def read_table_jobs(tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(IMAGE).save(tmp_path / "in/a.jpg")

    def read_rows(*rows, header="image,text,box"):
        (tmp_path / "edits.csv").write_text("\n".join([header, *rows]))
        return read_jobs(
            StoragePath.parse(tmp_path / "edits.csv"), StoragePath.parse(tmp_path / "out")
        )

    return read_rows


def test_rows_for_one_image_produce_one_output(read_table_jobs, editor, tmp_path):
    [job] = read_table_jobs(f"in/a.jpg,Quiet,{BOX_CELL}", "in\\a.jpg,007,0 0 90 36")
    assert run_job(job, editor.execute_request, "model", Options(), False).status == "edited"
    edits = [{"text": "Quiet", "box": BOX}, {"text": "007", "box": (0, 0, 90, 36)}]
    expected = editor.edit(tmp_path / "in/a.jpg", edits=edits)
    assert Image.open(tmp_path / "out/in/a.png").tobytes() == expected.tobytes()


def test_identical_job_is_skipped_and_foreign_output_is_not_overwritten(
    read_table_jobs, editor, tmp_path
):
    def get_status(text, model="model", redo=False):
        [job] = read_table_jobs(f"in/a.jpg,{text},{BOX_CELL}")
        return run_job(job, editor.execute_request, model, Options(), redo).status

    assert [
        get_status("One"),
        get_status("One"),
        get_status("Two"),
        get_status("Two", "newer"),
    ] == [
        "edited",
        "kept",
        "edited",
        "edited",
    ]
    Image.fromarray(IMAGE).save(tmp_path / "out/in/a.png")
    assert [get_status("One"), get_status("One", redo=True)] == ["failed", "edited"]


@pytest.mark.parametrize(
    ("rows", "header", "cause"),
    [
        (["in/a.jpg,a,1 2 3 4,red"], "image,text,box,colour", "line 2: unknown field 'colour'"),
        (["a.jpg,a,1 2 3 4", "a.png,a,1 2 3 4"], "image,text,box", "line 2 also writes a.png"),
        (["a.jpg,a,1 2 3 4,../a.png"], "image,text,box,out", "within the output directory"),
        (["a.jpg,a,"], "image,text,box", "exactly one of"),
        (["a.jpg,OLD"], "image,find,text", "text is missing"),
    ],
)
def test_invalid_table_is_rejected_before_editing(read_table_jobs, rows, header, cause):
    with pytest.raises(InputError, match=cause):
        read_table_jobs(*rows, header=header)
