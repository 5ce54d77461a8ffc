import pytest

import stedit
from stedit.cli import main
from tests.stores import FILE_BYTES, add_dataset, add_run
from tests.support import run_command


def test_listing_separates_complete_incomplete_and_unreadable_datasets(store, capfd):
    assert run_command(capfd, "datasets", f"--store={store}")["datasets"] == []
    origin = {"sources": ["manifest:labels.csv"], "languages": {"de": 1, "th": 7}}
    dataset = add_dataset(store, "photos", origin, singles=5, test=2)
    add_dataset(store, "photos-th", {"languages": ["th"]}, shards_in="photos", singles=4)
    (dataset.scratch_directory / "cache").write_bytes(b"")
    (store / "datasets/partial/singles/00000.parquet").write_bytes(b"123")
    (store / "datasets/broken/manifest.json").write_bytes(b"{")
    add_run(store, "user", dataset="photos")
    add_run(store, "other")

    listing = run_command(capfd, "datasets", f"--store={store}")
    assert listing["incomplete"] == {"partial": 3} and list(listing["unreadable"]) == ["broken"]
    photos, subset = listing["datasets"]
    assert photos == run_command(capfd, "datasets", "photos", f"--store={store}")
    assert (photos["source"], photos["languages"]) == ("manifest:labels.csv", ["th", "de"])
    assert photos["runs"] == {"user": "training"}
    assert [split["samples"] for split in photos["splits"].values()] == [5, 0, 0, 2]
    assert subset["splits"]["singles"]["size_bytes"] == FILE_BYTES > subset["size_bytes"]
    assert (subset["source"], subset["languages"]) == ("a subset of photos", ["th"])


def test_text_reports_missing_shards_and_escapes_control_characters(store, capfd):
    dataset = add_dataset(store, "photos", {"sources": ["\x1b[2Jlabels.csv"]}, singles=5)
    (dataset.directory / "singles").delete()
    for arguments in ([], [str(dataset.directory)]):
        with pytest.raises(SystemExit):
            main(["datasets", *arguments, f"--store={store}"])
    output = capfd.readouterr().out
    assert "1 (1 missing)" in output and "labels.csv" in output and "\x1b" not in output
    with pytest.raises(stedit.InputError, match="datasets: photos"):
        stedit.describe_dataset("typo", store=store)
