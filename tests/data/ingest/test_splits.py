from contextlib import nullcontext

import numpy as np

import stedit
from stedit.data.ingest.duplicates import HASH_BYTES
from stedit.data.ingest.splits import IMAGE_DTYPE, SplitAssignment, assign_splits
from tests.datasets import write_icdar_directory


def get_test_hashes(hashes, sources, max_test_count):
    images = np.zeros(len(hashes), IMAGE_DTYPE)
    images["hash"] = hashes
    images["source"] = sources
    assign_splits(images, 0.2, max_test_count, 0, 0, lambda indices: {})
    return images[images["split"] == SplitAssignment.TEST]


def test_cap_applies_to_each_source_and_keeps_identical_images_together():
    distinct = np.random.default_rng(0).integers(0, 256, (1100, HASH_BYTES), np.uint8)
    hashes = np.vstack([distinct, distinct])
    sources = np.tile([0] * 1000 + [1] * 100, 2)
    capped = get_test_hashes(hashes, sources, 50)
    uncapped = get_test_hashes(hashes, sources, None)
    assert np.bincount(capped["source"]).tolist() == [2 * 50, 2 * 20]
    assert np.bincount(uncapped["source"]).tolist() == [2 * 200, 2 * 20]
    assert set(map(bytes, capped["hash"])) < set(map(bytes, uncapped["hash"]))
    reordered = get_test_hashes(hashes[::-1], sources[::-1], 50)
    assert np.array_equal(reordered[::-1], capped)


def test_only_the_default_holdout_is_capped(store, tmp_path, monkeypatch):
    monkeypatch.setattr("stedit.workflows.prepare.MAX_HOLDOUT_IMAGES", 2)
    monkeypatch.setattr("stedit.workflows.prepare.open_ray_session", lambda *_: nullcontext())
    monkeypatch.setattr("stedit.distributed.cluster.map_distributed", map)
    monkeypatch.setattr("stedit.distributed.nodes.check_shared_paths", lambda *_: None)
    source = f"icdar15:{write_icdar_directory(tmp_path / 'images', 20)}"
    default = stedit.prepare_dataset(source, make_pairs=0, store=store)
    explicit = stedit.prepare_dataset(source, make_pairs=0, store=store, holdout=0.2)
    assert (default.splits["test"], explicit.splits["test"]) == (2, 4)
    assert sum(default.splits.values()) == 20
