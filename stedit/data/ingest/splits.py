"""Assignment of images to splits, excluding training duplicates of held-out images."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stedit.data.ingest.duplicates import (
    HASH_BYTES,
    Thumbnail,
    are_near_duplicates,
    find_similar_hashes,
)


class SplitAssignment(IntEnum):
    """An image's split. The values are part of a dataset's content hash."""

    UNASSIGNED = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 3
    DUPLICATE = 4
    """A training image that is excluded, because it duplicates a held-out image."""


IMAGE_DTYPE = np.dtype(
    [
        ("source", "u2"),
        ("split", "u1"),
        ("regions", "u4"),
        ("is_target", "?"),
        ("hash", "u1", HASH_BYTES),
    ]
)
"""The driver's per-image record. `split` is a `SplitAssignment`.

A pair's target is the entry after its source image, and has no regions.
"""
type Images = NDArray[np.void]
type ThumbnailLoader = Callable[[Collection[int]], Mapping[int, Thumbnail]]


def assign_splits(
    images: Images,
    test_fraction: float,
    max_test_count: int | None,
    max_validation_count: int,
    seed: int,
    load_thumbnails: ThumbnailLoader,
) -> dict[int, int]:
    """Set `images["split"]` in place, and map each duplicate's index to its held-out image's.

    `test_fraction` and `max_test_count` apply to the distinct unassigned images of each source.
    Validation then takes about an eighth of the distinct training images, at most
    `max_validation_count`. The assignment depends on `seed` and the perceptual hashes, not on
    names or order, so identical images stay together.
    """
    assignments = images["split"]
    salt = seed.to_bytes(8)
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8, salt=salt) for row in images["hash"])
    split_keys = np.fromiter(
        (int.from_bytes(digest.digest()) for digest in digests), np.uint64, len(images)
    )

    split_keys = _merge_pair_keys(split_keys, np.flatnonzero(images["is_target"]))

    for source_index in np.unique(images["source"]):
        is_in_source = images["source"] == source_index
        is_unassigned = is_in_source & (assignments == SplitAssignment.UNASSIGNED)
        unique_keys = np.unique(split_keys[is_unassigned])
        key_count = round(test_fraction * len(unique_keys))
        if 0 < test_fraction < 1 and len(unique_keys) > 1:
            key_count = min(max(key_count, 1), len(unique_keys) - 1)
        if max_test_count is not None:
            key_count = min(key_count, max_test_count)
        assignments[is_unassigned] = np.where(
            np.isin(split_keys[is_unassigned], unique_keys[:key_count]),
            SplitAssignment.TEST,
            SplitAssignment.TRAIN,
        )
    duplicates = _exclude_duplicates(images, SplitAssignment.TEST, load_thumbnails)

    is_train = assignments == SplitAssignment.TRAIN
    unique_keys = np.unique(split_keys[is_train])
    key_count = min(max_validation_count, (len(unique_keys) + 4) // 8)
    is_validation = is_train & np.isin(split_keys, unique_keys[:key_count])
    assignments[is_validation] = SplitAssignment.VALIDATION
    return duplicates | _exclude_duplicates(images, SplitAssignment.VALIDATION, load_thumbnails)


def distribute_pair_counts(images: Images, pair_count: int) -> NDArray[np.int64]:
    """Divide `pair_count` among the training `images` by region count; return shape (images,)."""
    is_train = images["split"] == SplitAssignment.TRAIN
    weights = np.where(is_train, images["regions"], 0).astype(np.int64)
    return np.diff(np.cumsum(weights) * pair_count // max(int(weights.sum()), 1), prepend=0)


def _merge_pair_keys(
    split_keys: NDArray[np.uint64], target_indices: NDArray[np.intp]
) -> NDArray[np.uint64]:
    """Return `split_keys` with one key, the minimum, for all pairs connected by a shared image."""
    unique_keys, node_ids = np.unique(split_keys, return_inverse=True)
    edges = np.ones(len(target_indices)), (node_ids[target_indices - 1], node_ids[target_indices])
    graph = coo_array(edges, (len(unique_keys), len(unique_keys)))
    _, component_ids = connected_components(graph, directed=False)
    _, first_nodes = np.unique(component_ids, return_index=True)
    component_keys = unique_keys[first_nodes]
    return component_keys[component_ids[node_ids]]


def _exclude_duplicates(
    images: Images, held_out: SplitAssignment, load_thumbnails: ThumbnailLoader
) -> dict[int, int]:
    """Assign `DUPLICATE` to the training images that duplicate an image of the split `held_out`.

    A pair is excluded if either of its images is a duplicate. Return a map from each excluded
    image's index (the source's, for a pair) to the held-out image's index.
    """
    train_indices = np.flatnonzero(images["split"] == SplitAssignment.TRAIN)
    held_indices = np.flatnonzero(images["split"] == held_out)
    hash_matches = find_similar_hashes(images["hash"][train_indices], images["hash"][held_indices])
    candidates = sorted(
        (int(train_indices[train_index]), int(held_indices[held_index]))
        for train_index, held_index in hash_matches
    )
    thumbnails = load_thumbnails({index for pair in candidates for index in pair})
    duplicates = {}
    for train_index, held_index in candidates:
        if are_near_duplicates(thumbnails[train_index], thumbnails[held_index]):
            source_index = train_index - 1 if images["is_target"][train_index] else train_index
            duplicates[source_index] = held_index
    images["split"][list(duplicates)] = SplitAssignment.DUPLICATE
    target_indices = np.flatnonzero(images["is_target"])
    images["split"][target_indices] = images["split"][target_indices - 1]
    return duplicates
