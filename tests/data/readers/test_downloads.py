"""Tests of each reader on the root directory of a miniature copy of its download."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from stedit.data.readers.source import READERS, Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.errors import InputError
from stedit.storage.path import StoragePath
from tests.datasets import SAMPLES, format_icdar_line, get_corner_points, needs_samples, read_source

BOX = (4, 4, 60, 40)
POINTS = get_corner_points(BOX)
OCR_SUBSETS = ("Art", "COCO_Text", "icdar2017rctw", "LSVT", "mlt2019", "MTWI2018", "ReCTS")
LARGE_SUBSETS = ("laion", *(f"wukong_{part}of5" for part in range(1, 6)))


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))


def write_image(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 48)).save(file)
    return file


def write_anyword_labels(file, text):
    item = {"img_name": "1.jpg", "annotations": [{"polygon": POINTS, "text": text}]}
    write_file(file, {"data_root": "/data/imgs", "data_list": [item]})
    return write_image(file.parent / "imgs/1.jpg"), text


def write_anyword(root):
    write_file(root / "dataset_infos.json", {"default": {}})
    files = [root / "ocr_data" / name / "data.json" for name in OCR_SUBSETS]
    for name in LARGE_SUBSETS:
        write_anyword_labels(root / name / "data.json", "outdated")
        files.append(root / name / "data_v1.1.json")
    return [write_anyword_labels(file, file.parent.name) for file in files]


def write_anytext_benchmark(root):
    expected = []
    for name in ("laion_word", "wukong_word"):
        expected.append(write_anyword_labels(root / "benchmark" / name / "test1k.json", name))
        write_anyword_labels(root / "benchmark" / name / "test1k_long.json", "long caption")
    write_image(root / "FID/laion-40k/1.jpg")
    return expected


def write_art(root):
    for name, text in (("train", "scene"), ("train_task2", "crop")):
        labels = {"gt_0": [{"transcription": text, "points": POINTS}]}
        write_file(root / f"{name}_labels.json", labels)
    for name in ("train_task2", "test_part1", "test_part1_task2"):
        write_image(root / f"{name}_images/gt_0.jpg")
    return [(write_image(root / "train_images/gt_0.jpg"), "scene")]


def build_coco_tables(file_name, text):
    annotation = {"bbox": [4, 4, 56, 36], "utf8_string": text}
    return {
        "imgs": {"1": {"file_name": file_name}},
        "anns": {"2": annotation},
        "imgToAnns": {"1": [2]},
    }


def write_cocotext(root):
    name = "COCO_train2014_000000000001.jpg"
    write_file(root / "cocotext.v2.json", build_coco_tables(name, "second"))
    write_file(root / "COCO_Text.json", build_coco_tables(name, "first"))
    write_file(root / "annotations/captions_train2014.json", {"images": [], "annotations": []})
    return [(write_image(root / "train2014" / name), "second")]


def write_textocr(root):
    expected = []
    for split in ("train", "val"):
        tables = build_coco_tables(f"train/{split}1.jpg", split)
        write_file(root / f"TextOCR_0.1_{split}.json", tables)
        expected.append((write_image(root / f"train_val_images/train_images/{split}1.jpg"), split))
    write_file(root / "TextOCR_0.1_test.json", {"imgs": {"3": {"file_name": "test/3.jpg"}}})
    return expected


def write_icdar13(root):
    write_file(root / "Challenge2_Training_Task1_GT/gt_100.txt", '4 4 60 40 "train"')
    write_file(root / "Challenge2_Test_Task1_GT/gt_img_1.txt", '4, 4, 60, 40, "test"')
    write_file(root / "Challenge2_Training_Task2_GT/100_GT.txt", '0 0 0 9 9 4 4 60 40 "t"')
    write_file(root / "Challenge2_Training_Task3_Images_GT/gt.txt", 'word_1.png, "train"')
    return [
        (write_image(root / "Challenge2_Training_Task12_Images/100.jpg"), "train"),
        (write_image(root / "Challenge2_Test_Task12_Images/img_1.jpg"), "test"),
    ]


def write_icdar15(root):
    directories = {
        "ch4_training_localization_transcription_gt": "train",
        "Challenge4_Test_Task1_GT": "test",
        "Challenge4_Test_Task4_GT": "test",
    }
    for name, text in directories.items():
        write_file(root / name / "gt_img_1.txt", format_icdar_line(text, BOX))
    write_file(root / "ch4_training_vocabularies_per_image/voc_img_1.txt", "TRAIN")
    return [
        (write_image(root / "ch4_training_images/img_1.jpg"), "train"),
        (write_image(root / "ch4_test_images/img_1.jpg"), "test"),
    ]


def write_mlt(root):
    write_file(root / "words_part_1/gt.txt", "word_1.png,Latin,one")
    write_file(root / "words_part_1/coords.txt", "word_1.png,4,4,60,4,60,40,4,40")
    expected = []
    for part, stem in ((1, "tr_img_00001"), (2, "tr_img_05001")):
        write_file(root / f"train_gt_t13/{stem}.txt", format_icdar_line(f"Latin,{stem}", BOX))
        expected.append((write_image(root / f"ImagesPart{part}/{stem}.jpg"), stem))
    return expected


def format_paddle_line(image_name, text):
    return f"{image_name}\t{json.dumps([{'transcription': text, 'points': POINTS}])}\n"


def write_paddle(root):
    expected = []
    for split, name in (("train", "icdar_c4_train_imgs"), ("test", "ch4_test_images")):
        line = format_paddle_line(f"{name}/img_1.jpg", split)
        write_file(root / f"text_localization/{split}_icdar2015_label.txt", line)
        expected.append((write_image(root / "text_localization" / name / "img_1.jpg"), split))
    write_file(root / "text_localization/rec_gt_train.txt", "train/word_1.png\ttrain")
    return expected


def write_rustitw_part(directory, *texts):
    boxes = [{"left": 0.1, "top": 0.1, "width": 0.8, "height": 0.8, "label": x} for x in texts]
    image = write_image(directory / "images/1.jpg")
    with (directory / "info.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["image_name", "box_and_label"], ["1.jpg", json.dumps([boxes])]]
        )
    return image, texts[0]


def write_rustitw(root):
    for split in ("train", "test"):
        write_rustitw_part(root / split / "synth", "synthetic")
    return [write_rustitw_part(root / split / "real", split) for split in ("train", "test")]


def write_scenepair(root):
    write_file(root / "ScenePair/i_s.txt", "1.png old")
    write_file(root / "ScenePair/i_t.txt", "1.png new")
    write_image(root / "ScenePair/t_f/1.png")
    return [(write_image(root / "ScenePair/i_s/1.png"), "old")]


def write_thaiocrbench(root):
    rows = [
        {"Id": text, "Task": "Fine-grained text recognition", "answer": text}
        | {"question": "[10, 10, 900, 900]", "image": {"bytes": text.encode()}}
        for text in ("one", "two")
    ]
    (root / "data").mkdir(parents=True)
    for index, row in enumerate(rows):
        shard = root / f"data/test-0000{index}-of-00002.parquet"
        pq.write_table(pa.Table.from_pylist([row]), shard)
    write_file(root / "export.jsonl", rows[0] | {"image": "one.png"})
    write_file(root / "leaderboard.csv", "model,score\nfirst,0.5")
    return [(b"one", "one"), (b"two", "two")]


def write_manifest(root):
    for split in ("train", "test"):
        write_file(root / split / "labels.csv", f"image,box,text\n1.jpg,4 4 60 40,{split}")
    write_file(root / "train/labels.jsonl", {"image": "1.jpg", "box": BOX, "text": "train"})
    write_file(root / "train/statistics.json", {"image": 1, "text": 1})
    return [(write_image(root / split / "1.jpg"), split) for split in ("train", "test")]


DOWNLOADS = [(name, globals()[f"write_{name}"]) for name in READERS]
DOWNLOADS.append(("anyword", write_anytext_benchmark))


def read_regions(path, file_format):
    """Return each region's image (the file that exists, or its bytes) and its text."""
    statistics = IngestStatistics()
    regions = []
    for record in Source.parse(str(path), file_format).read_records(statistics):
        image = record.image
        if not isinstance(image, bytes):
            image = next((file.uri for file in image if file.is_file()), "missing")
        regions += [(str(image), annotation.text) for annotation in record.annotations]
    assert statistics.skipped == []
    return sorted(regions)


def sort_regions(regions):
    return sorted((str(image), text) for image, text in regions)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize(("file_format", "write_download"), DOWNLOADS)
def test_root_directory_yields_each_image_once(tmp_path, file_format, write_download, depth):
    root = tmp_path / "download"
    expected = write_download(root / "archive" if depth else root)
    write_file(root / "README.txt", "A dataset.")
    assert read_regions(root, file_format) == sort_regions(expected)


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_anyword_subsets_are_found_without_listing_images(tmp_path, request, monkeypatch, storage):
    write_anyword(tmp_path)
    root = StoragePath.parse(tmp_path)
    if storage == "s3":
        root = StoragePath.parse(request.getfixturevalue("s3_bucket")) / "AnyWord-3M"
        for file in StoragePath.parse(tmp_path).list_files(recursive=True):
            (root / file.path.removeprefix(f"{tmp_path}/")).write_bytes(file.read_bytes())
    listings = []
    list_entries = StoragePath._list_entries

    def record_listing(directory, kind, recursive):
        listings.append((directory.name, recursive))
        return list_entries(directory, kind, recursive)

    monkeypatch.setattr(StoragePath, "_list_entries", record_listing)
    texts = [text for _, text in read_regions(root, "anyword")]
    assert sorted(texts) == sorted(OCR_SUBSETS + LARGE_SUBSETS)
    assert listings
    assert not any(name == "imgs" or recursive for name, recursive in listings)


def test_anyword_versions_compare_as_numbers(tmp_path):
    for version in ("1.2", "1.10", "1.10b", "1.9"):
        write_anyword_labels(tmp_path / f"data_v{version}.json", version)
    assert [text for _, text in read_regions(tmp_path, "anyword")] == ["1.10b"]
    assert [text for _, text in read_regions(tmp_path / "data_v1.2.json", "anyword")] == ["1.2"]


def test_anyword_root_excludes_the_benchmark_and_symlinked_copies(tmp_path):
    expected = write_anyword(tmp_path)
    write_anytext_benchmark(tmp_path / "AnyText-benchmark")
    (tmp_path / "ocr_data/root").symlink_to(tmp_path)
    assert read_regions(tmp_path, "anyword") == sort_regions(expected)


def test_anyword_subset_without_valid_labels_is_an_error(tmp_path):
    write_anyword(tmp_path)
    (tmp_path / "ocr_data/LSVT/data.json").write_text("")
    with pytest.raises(InputError, match=r"LSVT/data\.json: not valid JSON"):
        read_regions(tmp_path, "anyword")
    (tmp_path / "ocr_data/LSVT/data.json").unlink()
    with pytest.raises(InputError, match="LSVT: has imgs/ but no"):
        read_regions(tmp_path, "anyword")


@pytest.mark.parametrize("path", ["train/synth", "train/synth/info.csv"])
def test_rustitw_synthetic_part_is_read_when_named(tmp_path, path):
    write_rustitw(tmp_path)
    assert [text for _, text in read_regions(tmp_path / path, "rustitw")] == ["synthetic"]


@pytest.mark.parametrize("line_break", ["\\n", "\\/n", "<br>", "<br/>", "<BR />", "<br"])
def test_rustitw_literal_line_breaks_are_parsed(tmp_path, line_break):
    write_rustitw_part(tmp_path, f"one{line_break}two", f"three{line_break}")
    [sample], statistics = read_source(tmp_path, "rustitw")
    assert [label.source_text for label in sample.labels] == ["three"]
    assert statistics.ignored == {"several lines": 1}


def test_mlt_label_directories_with_and_without_prefix(tmp_path):
    expected = write_mlt(tmp_path)
    write_file(tmp_path / "val_gt/gt_img_1.txt", format_icdar_line("Latin,val", BOX))
    expected.append((write_image(tmp_path / "val_images/img_1.jpg"), "val"))
    assert read_regions(tmp_path, "mlt") == sort_regions(expected)


def test_ppocrlabel_directories_and_their_exported_split(tmp_path):
    expected = []
    for name in ("first", "second"):
        write_file(tmp_path / name / "Label.txt", format_paddle_line(f"{name}/1.jpg", name))
        write_file(tmp_path / name / "fileState.txt", f"/home/user/{name}/1.jpg\t1")
        expected.append((write_image(tmp_path / name / "1.jpg"), name))
    write_file(tmp_path / "train.txt", format_paddle_line("first/1.jpg", "exported"))
    assert read_regions(tmp_path, "paddle") == sort_regions(expected)
    assert read_source(tmp_path, "paddle")[1].ignored == {"repeated in another label file": 1}


@pytest.mark.parametrize(
    ("file_format", "file_name", "content"),
    [
        ("paddle", "Label.txt", ""),
        ("paddle", "val.txt", "\n"),
        ("manifest", "val.csv", "image,box,text\n"),
        ("manifest", "val.jsonl", ""),
    ],
)
def test_empty_label_file_among_several_is_reported(
    tmp_path, capfd, file_format, file_name, content
):
    image = write_image(tmp_path / "1.jpg")
    write_file(tmp_path / "train.txt", format_paddle_line("1.jpg", "Shop"))
    write_file(tmp_path / "train.csv", "image,box,text\n1.jpg,4 4 60 20,Shop")
    write_file(tmp_path / "README.txt", "")
    write_file(tmp_path / file_name, content)
    assert read_regions(tmp_path, file_format) == [(str(image), "Shop")]
    [warning] = capfd.readouterr().err.splitlines()
    assert warning.startswith(f"Skipping {tmp_path / file_name}: ")


@pytest.mark.parametrize(
    ("key", "reference"), [("2", 2.0), ("2", "2.0"), ("2.0", 2), ("2.0", 2.0), ("2e3", "2e3")]
)
def test_coco_float_ids_match_integer_ids(tmp_path, key, reference):
    image = write_image(tmp_path / "1.jpg")
    tables = {
        "imgs": {key: {"file_name": "1.jpg"}},
        "anns": {key: {"bbox": [4, 4, 56, 36], "utf8_string": "Shop"}},
        "imgToAnns": {str(reference): [reference]},
    }
    write_file(tmp_path / "labels.json", tables)
    assert read_regions(tmp_path, "cocotext") == [(str(image), "Shop")]


def test_manifest_tables_add_regions_to_one_image(tmp_path):
    write_image(tmp_path / "1.jpg")
    write_file(tmp_path / "en.csv", "image,box,text\n1.jpg,4 4 60 20,Shop")
    write_file(tmp_path / "sw.json", [{"image": "1.jpg", "box": [4, 24, 60, 44], "text": "Duka"}])
    write_file(tmp_path / "drafts/labels.csv", "image,box,text\n../1.jpg,4 4 30 20,draft")
    [sample], _ = read_source(tmp_path, "manifest")
    assert [label.source_text for label in sample.labels] == ["Shop", "Duka"]


@needs_samples
@pytest.mark.parametrize(
    ("name", "file_format", "image_count"),
    [
        ("icdar15-paddle", "paddle", 100),
        ("icdar15", "icdar15", 10),
        ("word-pairs", "scenepair", 70),
        ("word-crops", "manifest", 1246),
    ],
)
def test_real_samples_are_read_from_root_directory(name, file_format, image_count):
    statistics = IngestStatistics()
    records = list(Source.parse(str(SAMPLES / name), file_format).read_records(statistics))
    images = {next(file for file in record.image if file.is_file()) for record in records}
    assert (len(records), len(images), statistics.skipped) == (image_count, image_count, [])
