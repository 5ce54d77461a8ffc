"""Tests that read one image's labels in every format, including format-specific edge cases."""

import csv
import json
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stedit.data.readers.source import READERS
from stedit.errors import InputError
from stedit.storage.path import StoragePath
from tests.datasets import (
    SAMPLES,
    SIZE,
    WORDS,
    format_icdar_line,
    get_corner_points,
    get_text_boxes,
    needs_samples,
    read_source,
    render_text_image,
)

IGNORED_BOX = (0, 0, 30, 20)


def write_file(file, content=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        render_text_image().save(file)
    else:
        file.write_text(content if isinstance(content, str) else json.dumps(content))


def scale_box(box, grid):
    return np.multiply(box, grid) / (SIZE * 2)


def write_anyword(root):
    def build_entry(text, box, **more):
        return {
            "polygon": get_corner_points(scale_box(box, 512).tolist()),
            "text": text,
            "language": "Latin",
        } | more

    entries = [build_entry(*word) for word in WORDS.items()] + [
        build_entry("x", IGNORED_BOX, valid=False)
    ]
    items = [{"img_name": "a.jpg", "wm_score": 0.1, "annotations": entries}]
    write_file(root / "data.json", {"data_root": "/authors/own", "data_list": items})
    write_file(root / "imgs/a.jpg")


def write_art(root):
    entries = [
        {
            "transcription": text,
            "points": get_corner_points(box),
            "language": "Latin",
            "illegibility": box == IGNORED_BOX,
        }
        for text, box in (*WORDS.items(), ("x", IGNORED_BOX))
    ]
    crossed = entries[0]["points"]
    crossed[1], crossed[2] = crossed[2], crossed[1]
    write_file(root / "train_labels.json", {"gt_0": entries})
    write_file(root / "train_images/gt_0.jpg")


def _write_coco(root, polygon_key, file_name, ignored_fields, id_type):
    entries = [
        {polygon_key: np.ravel(get_corner_points(b)).tolist(), "utf8_string": t}
        for t, b in WORDS.items()
    ]
    tables = {
        "imgs": {"7": {"file_name": file_name, "width": 400, "height": 300, "set": "train"}},
        "anns": dict(enumerate([*entries, {"bbox": IGNORED_BOX} | ignored_fields])),
        "imgToAnns": {"7": list(map(id_type, range(3)))},
    }
    write_file(root / "labels.json", tables)
    write_file(root / "train_images/a.jpg")


def write_cocotext(root):
    _write_coco(root, "mask", "a.jpg", {"legibility": "illegible"}, int)


def write_textocr(root):
    _write_coco(root, "points", "train/a.jpg", {"utf8_string": "."}, str)


def write_icdar13(root):
    (first_text, first_box), (second_text, second_box) = WORDS.items()
    lines = [
        f"{' '.join(map(str, first_box))} {json.dumps(first_text)}",
        f"{str(second_box)[1:-1]}, {json.dumps(second_text)}",
    ]
    write_file(root / "gt_100.txt", "\n".join([*lines, '0 0 30 20 "###"']))
    write_file(root / "100.jpg")


def write_icdar15(root):
    write_file(
        root / "gt/gt_a.txt",
        "\n".join(format_icdar_line(*x) for x in (*WORDS.items(), ("###", IGNORED_BOX))),
    )
    write_file(root / "images/a.jpg")


def write_mlt(root):
    lines = [
        format_icdar_line(f"Latin,{text}", box)
        for text, box in (*WORDS.items(), ("###", IGNORED_BOX))
    ]
    write_file(root / "tr_img_02001.txt", "\n".join(lines))
    write_file(root / "tr_img_02001.gif")


def write_paddle(root):
    entries = [
        {"transcription": t, "points": get_corner_points(b)}
        for t, b in (*WORDS.items(), ("*", IGNORED_BOX))
    ]
    write_file(root / "train.txt", f"{root.name}/my photos/a b.jpg\t{json.dumps(entries)}\n")
    write_file(root / "my photos/a b.jpg")


def write_rustitw(root):
    boxes = []
    for text, box in (*WORDS.items(), ("два\nряда", IGNORED_BOX)):
        left, top, right, bottom = scale_box(box, 1)
        boxes.append(
            {"left": left, "top": top, "width": right - left, "height": bottom - top, "label": text}
        )
    write_file(root / "images/a.jpg")
    with (root / "info.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["", "image_name", "box_and_label"], [0, "a.jpg", json.dumps([boxes])]]
        )


def write_thaiocrbench(root):
    write_file(root / "a.png")
    image = {"bytes": (root / "a.png").read_bytes(), "path": None}
    rows = [
        {
            "image": image,
            "Id": text,
            "question": f"อ่าน {scale_box(box, 1000).round().astype(int).tolist()}",
            "answer": text,
        }
        | {"Task": "Table parsing" if box == IGNORED_BOX else "Fine-grained text recognition"}
        for text, box in (*WORDS.items(), ("x", IGNORED_BOX))
    ]
    pq.write_table(pa.Table.from_pylist(rows), root / "test.parquet")


def write_manifest(root):
    (first_text, first_box), (second_text, second_box) = WORDS.items()
    rows = [
        {"text": first_text, "box": first_box},
        {"text": second_text, "polygon": get_corner_points(second_box)},
        {"text": "", "box": IGNORED_BOX},
    ]
    write_file(
        root / "labels.jsonl", "\n".join(json.dumps(row | {"image": "a.jpg"}) for row in rows)
    )
    write_file(root / "a.jpg")


# Each writer function is named after its format's key in READERS.
WRITERS = {name: globals()[f"write_{name}"] for name in READERS if name != "scenepair"}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_parses_to_the_same_regions(tmp_path, name):
    WRITERS[name](tmp_path)
    samples, statistics = read_source(tmp_path, name)
    assert get_text_boxes(samples) == list(WORDS.items())
    assert (statistics.ignored.total(), statistics.skipped) == (1, [])
    assert all(sample.get_region(x).mask.mean() > 0.95 for sample in samples for x in sample.labels)
    assert set(statistics.languages) == {"fr" if name == "mlt" else "en"}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_bom_crlf_and_uppercase_suffixes_from_s3(tmp_path, s3_bucket, name):
    WRITERS[name](tmp_path)
    remote = StoragePath.parse(f"{s3_bucket}/sets/{tmp_path.name}")
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        data, path = file.read_bytes(), file.relative_to(tmp_path)
        if file.suffix in (".txt", ".json", ".jsonl", ".csv"):
            data = b"\xef\xbb\xbf" + b"\r\n".join([*data.splitlines(), b"", b"  ", b""])
        (remote / str(path.with_suffix(path.suffix.upper()))).write_bytes(data)
    samples, statistics = read_source(remote, name)
    assert (get_text_boxes(samples), statistics.skipped) == (list(WORDS.items()), [])


def test_scenepair_yields_whole_crops_with_ground_truth_targets(tmp_path):
    write_file(tmp_path / "i_s/1.png")
    (tmp_path / "t_f").mkdir()
    render_text_image(1).resize((200, 100)).save(tmp_path / "t_f/1.png")
    write_file(tmp_path / "i_s.txt", "1.png Old town")
    write_file(tmp_path / "i_t.txt", "1.png New")
    [pair], _ = read_source(tmp_path, "scenepair")
    assert (
        get_text_boxes([pair]) == [("Old town", (0, 0, *SIZE))]
        and pair.labels[0].target_text == "New"
    )
    assert pair.target.shape == pair.source.shape


def test_anyword_in_pixels_with_watermarks_and_empty_entries(tmp_path):
    entries = [
        {"polygon": get_corner_points((600, 10, 700, 50)), "text": "far"},
        {"polygon": [], "text": "a"},
    ]
    items = [{"img_name": "a.jpg", "annotations": entries, "wm_score": score} for score in (0, 0.9)]
    write_file(tmp_path / "data.json", {"data_list": [*items, {"annotations": []}]})
    render_text_image().resize((800, 600)).save(tmp_path / "a.jpg")
    samples, statistics = read_source(tmp_path, "anyword")
    assert get_text_boxes(samples) == [("far", (600, 10, 700, 50))]
    assert statistics.ignored == {"watermark": 2, "no outline": 1}
    assert [str(problem).split("/")[-1] for problem in statistics.skipped] == [
        "data.json, item 3: has no 'img_name'"
    ]


@pytest.mark.parametrize("name", ["anyword", "art", "cocotext"])
def test_truncated_json_is_rejected(tmp_path, name):
    WRITERS[name](tmp_path)
    [file] = tmp_path.glob("*.json")
    file.write_text(file.read_text()[:-9])
    with pytest.raises(InputError, match=f"{file.name}: not valid JSON"):
        read_source(tmp_path, name)


def test_labels_use_matching_sibling_image_directory(tmp_path):
    for directory, count in (("test", 1), ("train", 2)):
        for index in range(count):
            write_file(
                tmp_path / f"{directory}_gt/gt_img_{index}.txt",
                format_icdar_line("a", WORDS["Market"]),
            )
            (tmp_path / f"{directory}_images").mkdir(exist_ok=True)
            render_text_image(count).save(tmp_path / f"{directory}_images/img_{index}.png")
    for directory, seed in (("test", 1), ("train", 2)):
        samples, _ = read_source(tmp_path / f"{directory}_gt", "icdar15")
        assert len(samples) == seed and np.array_equal(samples[0].source, render_text_image(seed))


@pytest.mark.parametrize(
    ("directories", "chosen"),
    [(["test_images"], None), (["masks", "images"], 1), (["a", "b"], "a/1.png and .*b/1.png")],
)
def test_labels_do_not_use_unrelated_or_ambiguous_image_directories(tmp_path, directories, chosen):
    write_file(tmp_path / "train_gt/gt_1.txt", format_icdar_line("a", WORDS["Market"]))
    for index, directory in enumerate(directories):
        (tmp_path / directory).mkdir()
        render_text_image(index).save(tmp_path / directory / "1.png")
    with pytest.raises(InputError, match=chosen) if isinstance(chosen, str) else nullcontext():
        source_bytes = [
            x.source.tobytes() for x in read_source(tmp_path / "train_gt", "icdar15")[0]
        ]
        assert source_bytes == ([render_text_image(chosen).tobytes()] if chosen else [])


@needs_samples
@pytest.mark.parametrize(
    ("name", "images", "languages", "ignored"),
    [("icdar15", 10, {"en": 21}, 61), ("mlt", 1, {"ja": 4}, 0)],
)
def test_real_samples_have_expected_statistics(name, images, languages, ignored):
    _, statistics = read_source(SAMPLES / name, name)
    assert (statistics.images, statistics.languages, statistics.ignored.total()) == (
        images,
        languages,
        ignored,
    )
    assert not statistics.skipped
