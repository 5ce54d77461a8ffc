"""Seeded property tests: the same examples on every run."""

import csv
import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stedit.data.readers.source import Source
from stedit.data.readers.statistics import IngestStatistics
from stedit.data.sampler import (
    ROUND_STEPS,
    GlobalBatchSampler,
    get_rank_batch_indices,
    split_into_rounds,
)
from stedit.data.shards import RowGroup
from stedit.imaging.compositing import composite_patch
from stedit.imaging.conditioning import Edit
from stedit.imaging.glyphs import NormalizedBox, fit_text_box
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.text_rendering import render_text
from stedit.imaging.window import Window
from stedit.inference.layout import lay_out_lines
from stedit.models.batch_encoder import pack_latents, unpack_latents
from stedit.models.state_dict import group_by_size

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
SIZE = (300, 300)


@st.composite
def generate_quads(draw):
    """Generate a rotated quad with perturbed corners, which may extend beyond the image."""
    width, height = draw(st.integers(20, 250)), draw(st.integers(10, 80))
    angle = draw(st.floats(-np.pi, np.pi))
    tilt = np.reshape(draw(st.lists(st.floats(-0.1, 0.1), min_size=8, max_size=8)), (4, 2))
    box = get_box_corners(-width / 2, -height / 2, width / 2, height / 2) + tilt * min(
        width, height
    )
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return box @ rotation + [draw(st.integers(20, 280)), draw(st.integers(20, 280))]


@seeded
@given(generate_quads(), st.integers(0, 3), st.sampled_from([1, -1]))
def test_a_region_does_not_depend_on_the_order_of_its_corners(quad, first, way):
    one, other = (Region.from_polygon(x, SIZE) for x in (quad, np.roll(quad, first, 0)[::way]))
    assert one.bounds == other.bounds and np.array_equal(one.mask, other.mask)
    assert sorted(one.extent) == pytest.approx(sorted(other.extent))


@seeded
@given(generate_quads())
def test_window_maps_quad_to_its_margins(quad):
    region = Region.from_polygon(quad, SIZE)
    corners = Window.from_region(region, (192, 48), (8, 4)).map_points(region.quad)
    np.testing.assert_allclose(corners, get_box_corners(8, 4, 184, 44), atol=0.01)


@seeded
@given(generate_quads(), st.integers(0, 99), st.booleans())
def test_compositing_and_context_are_isolated_at_region_boundary(quad, seed, keeps_style):
    region, rng = Region.from_polygon(quad, SIZE), np.random.default_rng(seed)
    inside = region.crop_mask(Box(0, 0, *SIZE))
    window, image = (
        Window.from_region(region, (192, 48), (8, 4)),
        rng.integers(0, 256, (*SIZE, 3), "u1"),
    )
    edited, scene = image.copy(), rng.uniform(0, 255, (48, 192, 3)).astype(np.float32)
    composite_patch(edited, Edit(region, "new"), window, scene, seed, keeps_style)
    assert np.array_equal(edited[~inside], image[~inside]) and not np.array_equal(edited, image)
    assert np.array_equal(
        window.render_masked_view(edited, region)[0], window.render_masked_view(image, region)[0]
    )


@seeded
@given(st.floats(0.1, 60), st.floats(0.3, 30), st.floats(0, 0.4), st.floats(0.6, 1))
def test_fitted_text_is_within_its_region(text_aspect, region_aspect, low, high):
    line = fit_text_box(text_aspect, NormalizedBox(low, low, high, high), region_aspect)
    assert 0 <= line.left < line.right <= 1 and 0 <= line.top < line.bottom <= 1


@seeded
@given(
    st.lists(st.text("agWl1.", min_size=1, max_size=9), min_size=1, max_size=14),
    st.integers(1, 4),
    st.integers(30, 900),
)
def test_layout_lines_contain_all_words_and_are_disjoint_within_region(words, rows, width):
    old = [NormalizedBox(0.1, (n + 0.15) / rows, 0.9, (n + 0.85) / rows) for n in range(rows)]
    region = Region.from_box((0, 0, width, 200), (900, 200))
    lines = lay_out_lines(
        " ".join(words), lambda text: render_text(text, "DejaVuSans"), region, old, None
    )
    assert " ".join(line.text for line in lines).split() == words
    assert all(-1e-9 <= edge <= 1 + 1e-9 for line in lines for edge in line.text_box)
    assert all(above.text_box.bottom <= below.text_box.top for above, below in pairwise(lines))


@seeded
@given(*[st.integers(1, 6)] * 4)
def test_packing_maps_patches_to_tokens_and_is_invertible(batch, channels, rows, columns):
    latents = torch.arange(batch * channels * rows * columns * 4).view(
        batch, channels, 2 * rows, -1
    )
    tokens = pack_latents(latents)
    assert torch.equal(unpack_latents(tokens, columns), latents)
    assert torch.equal(tokens[:, columns - 1], latents[..., :2, -2:].flatten(1))


@seeded
@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 80))
def test_groups_preserve_order_and_respect_size_limit(sizes, limit):
    groups = group_by_size(dict(enumerate(sizes)), limit)
    assert [key for group in groups for key in group] == list(range(len(sizes)))
    assert all(len(group) == 1 or sum(sizes[key] for key in group) <= limit for group in groups)


def create_sampler(sizes, batch_size, seed):
    return GlobalBatchSampler(
        [RowGroup(None, n, rows) for n, rows in enumerate(sizes)], batch_size, seed
    )


SIZES = st.lists(st.integers(1, 32), min_size=1, max_size=12)


@seeded
@given(SIZES, st.integers(1, 4), st.integers(1, 3), st.integers(0, 2**32), st.integers(0, 69))
def test_batches_are_independent_of_worker_count_and_start_step(sizes, workers, each, seed, first):
    sampler = create_sampler(sizes, batch_size := workers * each, seed)
    rank_batches = [
        [
            batch
            for steps in split_into_rounds(first, 70)
            for batch in sampler.locate_rows(steps, batch_indices)
        ]
        for batch_indices in (
            get_rank_batch_indices(rank, workers, batch_size) for rank in range(workers)
        )
    ]
    joined = [
        [location for part in parts for location in part]
        for parts in zip(*rank_batches, strict=True)
    ]
    assert joined == sampler.locate_rows(range(70), range(batch_size))[first:]


@seeded
@given(SIZES, st.integers(1, 8), st.integers(0, 2**32), st.integers(1, 4))
def test_no_sample_repeats_before_epoch_ends(sizes, batch_size, seed, count):
    batches = create_sampler(sizes, batch_size, seed).locate_rows(
        range(count * ROUND_STEPS), range(batch_size)
    )
    counts = Counter(location for batch in batches for location in batch)
    sample_counts = [counts[group, row] for group, rows in enumerate(sizes) for row in range(rows)]
    assert max(sample_counts) - min(sample_counts) <= 1 and sum(sample_counts) == counts.total()


TEXTS = st.text(st.sampled_from("aZ9é漢ع ,;\"'#\\|{"), min_size=1, max_size=12).map(str.strip)
ANNOTATIONS = st.lists(
    st.tuples(st.lists(st.integers(0, 4000), min_size=8, max_size=8), TEXTS), min_size=1, max_size=5
)


def _write_icdar(file, annotations):
    file.writelines(f"{','.join(map(str, points))},{text}\n" for points, text in annotations)


def _write_paddle(file, annotations):
    entries = [
        {"transcription": t, "points": np.reshape(p, (4, 2)).tolist()} for p, t in annotations
    ]
    file.write(f"a.jpg\t{json.dumps(entries)}\n")


def _write_jsonl(file, annotations):
    rows = ({"image": "a.jpg", "text": text, "polygon": points} for points, text in annotations)
    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _write_csv(file, annotations):
    rows = [
        ("image", "text", "polygon"),
        *(("a.jpg", text, points) for points, text in annotations),
    ]
    csv.writer(file, lineterminator="\n").writerows(rows)


@pytest.mark.parametrize(
    ("kind", "name", "write"),
    [
        ("icdar15", "gt_a.txt", _write_icdar),
        ("paddle", "labels.txt", _write_paddle),
        ("manifest", "manifest.jsonl", _write_jsonl),
        ("manifest", "manifest.csv", _write_csv),
    ],
)
@seeded
@given(ANNOTATIONS, st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n"]))
def test_readers_round_trip_written_labels(
    tmp_path_factory, kind, name, write, marks, encoding, newline
):
    assume(all(text for _, text in marks))
    file = tmp_path_factory.mktemp("labels") / name
    file.with_name("a.jpg").touch()
    with file.open("w", encoding=encoding, newline=newline) as opened:
        write(opened, marks)
    [record] = Source.parse(str(file), kind).read_records(statistics := IngestStatistics())
    assert [
        (list(annotation.points), annotation.text) for annotation in record.annotations
    ] == marks and not statistics.skipped
