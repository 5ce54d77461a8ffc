import json
import pickle
import sys
from pathlib import Path

import pytest

import stedit
from stedit.config.loader import load_recipe
from stedit.data.ingest.building import build_dataset, read_labels
from stedit.data.ingest.chunks import IngestConfig
from stedit.data.readers import plugin
from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.data.shards import Dataset
from stedit.errors import InputError
from tests.datasets import VALIDATOR, get_text_boxes, read_source, render_text_image
from tests.support import read_samples, run_command

READER_SOURCE = """
from pathlib import Path
import numpy as np
from PIL import Image
from stedit.data.readers.plugin_records import ImageRecord, TextRegion

class Text(str):
    pass

MARKET = TextRegion(Text("Market"), box=np.array([40, 50, 220, 100]))

def read_images(path, extra):
    for file in sorted(Path(path).glob("*.png"))[: extra.get("firstN")]:
        yield ImageRecord(file, [MARKET], split="test" if file.stem == "held" else None)

def read_image_types(path, extra):
    file = Path(path, "0.png")
    region = TextRegion("Market", polygon=[(40, 50), (220, 50), (220, 100), (40, 100)])
    images = ["0.png", file, file.read_bytes(), Image.open(file), np.array(Image.open(file))]
    return [ImageRecord(image, [region]) for image in images]

def read_pair(path, extra):
    yield ImageRecord("0.png", [MARKET], edited_image="edited.jpg", edited_text="Quiet")

def read_malformed(path, extra):
    inverted = TextRegion("a", box=[9, 9, 1, 1])
    yield ImageRecord("0.png", [MARKET, inverted, "text", TextRegion("###")])
    yield ImageRecord("gone.png", [MARKET])
    yield ImageRecord(np.zeros((8, 8, 3)), [MARKET])
    yield ImageRecord("1.png", [MARKET], split="dev")
    yield ImageRecord("1.png", [MARKET], edited_image="2.png")

def yield_dicts(path, extra):
    yield {"image": "0.png"}

def raise_error(path, extra):
    yield ImageRecord("0.png", [MARKET])
    extra["missing"]
"""


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    """Write the reader's module under a name that no other test has imported."""
    name = f"reader_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(READER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return name


@pytest.fixture
def images(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for index in range(10):
        render_text_image(index).save(directory / f"{index}.png")
    return directory


def build(store, source, name=None, **extra):
    sources = (Source.parse(source, None, extra=extra),)
    config = IngestConfig(sources, VALIDATOR, load_recipe(), 0.2, 0.25, 0, name)
    with read_labels(store, config) as labels:
        return build_dataset(store, labels, map)


def test_records_are_split_and_checked_for_duplicates(store, module_name, images):
    render_text_image(99).save(images / "held.png")
    render_text_image(99).resize((360, 270)).save(images / "smaller.png")
    dataset, statistics, duplicates = build(store, f"{module_name}:read_images:{images}")
    test_ids = {sample.id for sample in read_samples(dataset, "test")}
    assert statistics.images == 12 and len(test_ids) == 3 and "held" in test_ids
    [duplicate] = duplicates
    assert "(smaller.png)" in duplicate.place and "(held.png)" in duplicate.cause


def test_every_image_type_gives_the_same_sample(module_name, images):
    samples, _ = read_source(images, f"{module_name}:read_image_types")
    assert get_text_boxes(samples) == [("Market", (40, 50, 220, 100))] * 5
    assert len({sample.source.tobytes() for sample in samples}) == 1
    assert [sample.id for sample in samples] == ["0", "0", "000003", "000004", "000005"]


def test_pair_passes_through_the_pair_filters(module_name, images):
    render_text_image(0).save(images / "edited.jpg", quality=98)
    _, statistics = read_source(images, f"{module_name}:read_pair")
    assert [problem.reason for problem in statistics.rejected] == ["wrong text"]


def test_malformed_records_are_skipped_with_their_location(module_name, images):
    samples, statistics = read_source(images, f"{module_name}:read_malformed")
    assert len(samples) == 1 and statistics.ignored == {"marked illegible": 1}
    messages = [str(problem).partition(", ")[2] for problem in statistics.skipped]
    expected_starts = [
        "record 1 (0.png), region 2: box 9,9,1,1",
        "record 1 (0.png), region 3: expected a TextRegion",
        "record 2 (gone.png): image not found",
        "record 3 (000003): an image array must be uint8",
        "record 4 (1.png): split 'dev'",
        "record 5 (1.png): a pair needs",
    ]
    for message, start in zip(messages, expected_starts, strict=True):
        assert message.startswith(start)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("yield_dicts", "record 1 is a dict"),
        ("raise_error", r"KeyError: 'missing' \(at .*\.py:\d+ in raise_error"),
        ("absent", "has no attribute 'absent'"),
    ],
)
def test_faulty_reader_is_an_input_error(module_name, images, function, message):
    with pytest.raises(InputError, match=f"plug-in {module_name}:{function}.*{message}"):
        stedit.inspect_dataset(images, file_format=f"{module_name}:{function}")


def test_inspect_command_passes_settings(capfd, module_name, images):
    arguments = "inspect", images, f"--format={module_name}:read_images", "extra.firstN=3"
    assert run_command(capfd, *arguments)["images"] == 3


def test_changed_source_or_settings_give_another_dataset(store, tmp_path, module_name, images):
    source = f"{module_name}:read_images:{images}"
    first = build(store, source).dataset
    assert build(store, source).dataset == first != build(store, source, firstN=99).dataset
    build(store, source, "mine")
    (tmp_path / f"{module_name}.py").write_text(f"{READER_SOURCE}# A change.")
    with pytest.raises(InputError, match="has changed since this process imported it"):
        build(store, source)
    plugin._get_imported_digest.cache_clear()  # As in a new process.
    assert build(store, source).dataset != first
    with pytest.raises(InputError, match="different reader code or settings"):
        build(store, source, "mine")


def test_workers_and_the_stored_dataset_do_not_need_the_reader(store, module_name, images):
    spec = f"{module_name}:read_images"
    source = Source.parse(str(images), spec)
    pickled = pickle.dumps([source, *source.read_records(IngestStatistics())])
    build(store, f"{spec}:{images}", "mine")
    del sys.modules[module_name]
    pickle.loads(pickled)
    dataset = Dataset.find(store, "mine")
    assert len(read_samples(dataset, "singles")) == 7 and module_name not in sys.modules
    origin = json.loads(Path(dataset.directory.path, "manifest.json").read_text())["origin"]
    assert origin["readers"] == [{"spec": spec, "digest": source.plugin.digest, "extra": {}}]


def test_existing_path_with_colons_is_not_a_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("at:10:30").mkdir()
    assert Source.parse("at:10:30", "icdar15").path.name == "at:10:30"
