import json
import re
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
from PIL import Image

from stedit.data.ingest import building
from stedit.data.ingest.chunks import ChunkProcessor
from stedit.data.ingest.validation import RecordValidator
from stedit.errors import InputError
from stedit.imaging.region import Box
from stedit.imaging.window import get_image_size
from tests.datasets import (
    WORDS,
    format_icdar_line,
    prepare_test_dataset,
    render_text_image,
    write_icdar_directory,
)
from tests.support import read_samples


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(building, "CHUNK_RECORDS", 7)


def get_sample_ids(dataset, split):
    return {sample.id for sample in read_samples(dataset, split)}


def test_each_source_holds_out_a_fifth_of_its_images(store, tmp_path):
    sources = (
        write_icdar_directory(tmp_path / "a", 20),
        write_icdar_directory(tmp_path / "b", 10, first=100),
    )
    dataset = prepare_test_dataset(store, *sources).dataset
    train, validation, test = (
        get_sample_ids(dataset, split) for split in ("singles", "validation", "test")
    )
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (
        21,
        3,
        6,
        30,
    )
    assert sum(name.startswith("img_10") and len(name) == 7 for name in test) == 2
    assert [directory.name for directory in (store / "datasets").list_children()] == [dataset.name]


def test_dataset_name_depends_on_content(store, tmp_path):
    directory = write_icdar_directory(tmp_path / "a", 5)
    first = prepare_test_dataset(store, directory).dataset
    assert prepare_test_dataset(store, directory).dataset == first
    prepare_test_dataset(store, directory, name="mine")
    render_text_image(99).save(directory / "img_0.jpg")
    assert prepare_test_dataset(store, directory).dataset != first
    with pytest.raises(InputError, match="'mine' exists with different content"):
        prepare_test_dataset(store, directory, name="mine")


@pytest.mark.parametrize("work", ["_validate_records", "write_shards"])
def test_interrupted_prepare_repeats_only_unfinished_chunks(store, tmp_path, monkeypatch, work):
    directory, chunks, original_method = (
        write_icdar_directory(tmp_path / "a", 20),
        [],
        getattr(ChunkProcessor, work),
    )

    def interrupt_once(processor, chunk, *arguments):
        chunks.append(chunk)
        if chunks == [0, 1, 2]:
            raise KeyboardInterrupt
        return original_method(processor, chunk, *arguments)

    uninterrupted = prepare_test_dataset(store / "unbroken", directory).dataset
    monkeypatch.setattr(ChunkProcessor, work, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_test_dataset(store, directory)
    with pytest.raises(InputError, match="no cluster"), monkeypatch.context() as patch:
        patch.setattr("tests.datasets.build_dataset", Mock(side_effect=InputError("no cluster")))
        prepare_test_dataset(store, directory)
    assert prepare_test_dataset(
        store, directory
    ).dataset.manifest == uninterrupted.manifest and chunks == [
        0,
        1,
        2,
        2,
    ]


def test_image_modified_between_attempts_is_reread(store, tmp_path, monkeypatch):
    directory = write_icdar_directory(tmp_path / "a", 5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ChunkProcessor, "write_shards", lambda *_: 1 / 0)
        prepare_test_dataset(store, directory)
    render_text_image(99).save(directory / "img_0.jpg")
    assert (
        prepare_test_dataset(store, directory).dataset.name
        == prepare_test_dataset(store / "new", directory).dataset.name
    )


def test_duplicates_of_test_images_are_excluded_from_training(store, tmp_path):
    train, test = (
        write_icdar_directory(tmp_path / "train", 12),
        write_icdar_directory(tmp_path / "test", 3, first=50),
    )
    for index, (size, quality) in enumerate([((400, 300), 25), ((512, 512), 80), ((280, 210), 60)]):
        original = Image.open(test / f"img_{50 + index}.jpg")
        original.resize(size).save(train / f"img_{index}.jpg", quality=quality)
    dataset, _, duplicates = prepare_test_dataset(store, train, test=[test], holdout=0)
    assert get_sample_ids(dataset, "singles") | get_sample_ids(dataset, "validation") == {
        f"img_{n}" for n in range(3, 12)
    }
    assert get_sample_ids(dataset, "test") == {"img_50", "img_51", "img_52"}
    excluded_rows = [json.loads(line) for line in dataset.exclusions_file.read_bytes().splitlines()]
    assert (
        len(excluded_rows) == len(duplicates) == 3 and "gt_img_50.txt" in excluded_rows[0]["cause"]
    )


def test_test_image_without_regions_still_excludes_its_duplicate(store, tmp_path):
    train, test = (
        write_icdar_directory(tmp_path / "train", 3),
        write_icdar_directory(tmp_path / "test", 1),
    )
    (test / "gt_img_0.txt").write_text(format_icdar_line("###", WORDS["Market"]))
    assert get_sample_ids(
        prepare_test_dataset(store, train, test=[test], holdout=0).dataset, "singles"
    ) == {
        "img_1",
        "img_2",
    }


def test_train_and_test_pairs_share_no_image(store, tmp_path):
    seed_pairs = [(n, n + step) for n in range(0, 24, 4) for step in (1, 2)]
    seed_pairs += [(n + 2, n + 3) for n in range(0, 24, 4)]
    for side, directory, label_file in ((0, "i_s", "i_s.txt"), (1, "t_f", "i_t.txt")):
        (tmp_path / directory).mkdir()
        (tmp_path / label_file).write_text("\n".join(f"{n}.png word" for n in range(18)))
        for index, pair in enumerate(seed_pairs):
            render_text_image(pair[side]).save(tmp_path / directory / f"{index}.png")
    dataset, _, duplicates = prepare_test_dataset(store, f"scenepair:{tmp_path}")
    train, test = (
        {x for n in get_sample_ids(dataset, split) for x in seed_pairs[int(n)]}
        for split in ("pairs", "test")
    )
    assert train and test and not train & test and not duplicates


def test_unreadable_label_files_count_as_lost_images(store, tmp_path):
    for file in sorted(write_icdar_directory(tmp_path / "a", 6).glob("*.txt"))[:2]:
        file.write_text(format_icdar_line("Café", WORDS["Market"]), "cp1252")
    with pytest.raises(InputError, match=r"2 of 6 images.*not UTF-8"):
        prepare_test_dataset(store, tmp_path / "a")


def test_narrow_region_does_not_stop_pair_generation(store, tmp_path):
    (write_icdar_directory(tmp_path / "a", 2) / "gt_img_0.txt").write_text(
        format_icdar_line("I", (9, 0, 19, 300))
    )
    assert (
        prepare_test_dataset(store, tmp_path / "a", holdout=0, made_pairs=6).dataset.count_rows(
            "pairs"
        )
        == 4
    )


def test_different_words_on_same_background_are_not_duplicates(store, tmp_path):
    for index, word in enumerate(["Market", "Harbor", "Bakery", "Garden", "Museum"]):
        render_text_image(0, {word: WORDS["Market"]}).save(tmp_path / f"{index}.png")
        (tmp_path / f"gt_{index}.txt").write_text(format_icdar_line(word, WORDS["Market"]))
    assert not prepare_test_dataset(store, tmp_path).duplicates


def test_exceeding_max_skipped_aborts_prepare_and_preserves_finished_chunks(store, tmp_path):
    directory = write_icdar_directory(tmp_path / "a", 8)
    (directory / "img_1.jpg").write_bytes((directory / "img_1.jpg").read_bytes()[:2000])
    (directory / "img_2.jpg").unlink()
    dataset, statistics, _ = prepare_test_dataset(store, directory)
    assert statistics.summarize_counts()["reasons"]["skipped"] == {
        "corrupt image": 1,
        "missing image": 1,
    }
    assert statistics.images == 6 and b"img_1.jpg" in dataset.exclusions_file.read_bytes()

    (directory / "img_3.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"3 of 8 images cannot be used.*img_1\.jpg") as raised:
        prepare_test_dataset(store, directory)
    exclusion_file = Path(re.search(r"listed in (\S+jsonl)", str(raised.value))[1])
    assert len(exclusion_file.read_text().splitlines()) == 3

    with patch.object(
        RecordValidator,
        "validate_record",
        autospec=True,
        side_effect=RecordValidator.validate_record,
    ) as examine:
        assert prepare_test_dataset(store, directory, max_skipped=0.5).statistics.images == 5
    # The first attempt stopped after its first chunk of seven.
    assert [call.args[1].name for call in examine.call_args_list] == ["img_7"]
    assert not exclusion_file.parent.exists()


def test_generated_pairs_use_training_images_and_match_their_labels(store, tmp_path, recognizer):
    dataset = prepare_test_dataset(
        store, write_icdar_directory(tmp_path / "a", 10), made_pairs=30
    ).dataset
    pairs, match_count = read_samples(dataset, "pairs"), 0
    assert len(pairs) == 30 and {pair.id.split("/")[0] for pair in pairs} == get_sample_ids(
        dataset, "singles"
    )
    for pair in pairs:
        [label] = pair.labels
        region, changed = pair.get_region(label), (pair.source != pair.target).any(2)
        assert (
            changed.any()
            and not changed[~region.crop_mask(Box(0, 0, *get_image_size(pair.source)))].any()
        )
        recognized_texts = [
            recognizer.recognize_region(side, region) for side in (pair.source, pair.target)
        ]
        match_count += np.sum(np.equal(recognized_texts, [label.source_text, label.target_text]))
    assert match_count >= 40  # Some training words are random strings that no recogniser reads.
