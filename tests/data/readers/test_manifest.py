import pytest

from stedit.errors import InputError
from tests.datasets import WORDS, get_text_boxes, read_source, render_text_image

VALID_CSV = 'image,box,text\na.jpg,"40,50,220,100",Market\na.jpg,"120,180,380,230","Tea, ""hot"""\n'


@pytest.fixture
def table(tmp_path):
    render_text_image().save(tmp_path / "a.jpg")

    def load_table(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_text(text, encoding)
        return read_source(tmp_path / "labels.csv", "manifest")

    return load_table


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        f"My labels\n\n{VALID_CSV},,\n",
        "sep=;\n Image ;Text;BOX\n.\\a.jpg;Market;40,50,220,100\n"
        'a.jpg;"Tea, ""hot""";[120, 180, 380, 230]',
        'image;x0;y0;x1;y1;text\na.jpg;40,2;50;220;100;Market\na.jpg;120;180;380;230; Tea, "hot" ',
        "image\ttext\tpolygon\na.jpg\tMarket\t40 50 220 50 220 100 40 100\n"
        'a.jpg\tTea, "hot"\t(120,180),(380,180),(380,230),(120,230)',
    ],
)
def test_csv_dialects_parse_to_the_same_regions(table, text):
    samples, statistics = table(text)
    assert (len(samples), get_text_boxes(samples), statistics.skipped) == (
        1,
        list(WORDS.items()),
        [],
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.jpg,40 50 220 100,Tea, hot", "more cells than the header"),
        ("a.jpg,40 50 20 10,a", "is not x0,y0,x1,y1"),
        ("a.jpg,40 50 220,a", "3 coordinates"),
        ("a.jpg,,a", "has no polygon"),
        ("a.jpg,40 50 nan 100,a", "out of range"),
        ("a.jpg,500 50 600 100,a", "outside the 400×300 image"),
        ("a.jpg,40 50 220 100,\ue000", "no font has a glyph"),
        ("gone.jpg,40 50 220 100,a", "image not found"),
    ],
)
def test_invalid_row_is_skipped_and_reported(table, row, cause):
    samples, statistics = table(VALID_CSV + row)
    [problem] = statistics.skipped
    assert get_text_boxes(samples) == list(WORDS.items())
    assert problem.place.endswith("labels.csv, line 4") and cause in problem.cause


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (VALID_CSV + "a.jpg,1 1 50 50,Café", "cp1252", "not UTF-8"),
        (VALID_CSV + 'a.jpg,1 1 9 9,"b\na.jpg,1 1 9 9,c"', "utf-8", "contains several rows"),
        ("image,text,lang\na.jpg,Duka,sw", "utf-8", "did you mean 'language'"),
        ("file,label\n", "utf-8", "no header with the columns image and text"),
        ('image,text\na.jpg,"open\na.jpg,b', "utf-8", "line 2: a quote is not closed"),
    ],
)
def test_ambiguous_file_is_refused(table, text, encoding, message):
    with pytest.raises(InputError, match=message):
        table(text, encoding)


def test_table_without_coordinates_lists_word_crops_unless_a_column_is_unknown(table):
    assert get_text_boxes(table("image,text\na.jpg,007")[0]) == [("007", (0, 0, 400, 300))]
    assert not table("image,text,bbox\na.jpg,007,1 1 50 50")[0]


def test_all_tables_in_directory_are_read_and_row_without_region_is_skipped(table, tmp_path):
    table(VALID_CSV)
    rows = [
        '{"image": "a.jpg", "text": "b"}',
        '{"image": "a.jpg", "text": "c", "box": [1,1,50,20]}',
    ]
    (tmp_path / "more.jsonl").write_text("\n".join(rows))
    samples, statistics = read_source(tmp_path, "manifest")
    assert [text for text, _ in get_text_boxes(samples)] == [*WORDS, "c"] and len(
        statistics.skipped
    ) == 1
