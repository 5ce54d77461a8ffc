"""The paper's three filters (Appendix C) for pairs that an outside editing model made."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from rapidfuzz.fuzz import ratio

from stedit.data.sample import Label, Sample
from stedit.errors import InputError
from stedit.imaging.arrays import Mask, Pixels, Points
from stedit.imaging.region import Box, Region, get_box_corners
from stedit.imaging.window import get_image_size, resize_image
from stedit.languages import detect_script
from stedit.metrics.style import measure_style_change
from stedit.ocr.ppocr import detect_lines
from stedit.ocr.recognizers import Recognizers

WRONG_TEXT, OTHER_STYLE, REST_CHANGED = "wrong text", "style not kept", "rest changed"
UNREADABLE = "no recogniser"
_NOISE, _PLAIN_CHANGE = 10, 28
_MAX_TONE_SHIFT = 12
_MAX_DISTORTION = 0.05
_MAX_STRAY_AREA = 0.1
"""Of the region's area."""
_MAX_CANDIDATES = 4
_recognisers = functools.cache(Recognizers)


class Rejection(NamedTuple):
    reason: str
    cause: str


def filter_pair(pair: Sample, marked: bool) -> tuple[Sample, Rejection | None]:
    """The pair with its region, and a target that differs from the source only there.

    Unless the labels have `marked` the region, it is found from what changed.
    """
    assert pair.target is not None
    source, [label] = pair.source, pair.labels
    (width, height), (new_width, new_height) = get_image_size(source), get_image_size(pair.target)
    target = resize_image(pair.target, (width, height))
    pair = replace(pair, target=target)
    if abs(new_width * height / (new_height * width) - 1) > _MAX_DISTORTION:
        cause = f"{width}×{height} pixels became {new_width}×{new_height}, another shape"
        return pair, Rejection(REST_CHANGED, cause)
    if not _recognisers().of(script := detect_script(label.target_text)):
        return pair, Rejection(
            UNREADABLE, f"no recogniser reads {script} script; see `make languages`"
        )

    # Editing models shift the whole picture a little, in place and in tone.
    target = _aligned(target, source)
    shift = np.median(source[::4, ::4].astype(np.int16) - target[::4, ::4], axis=(0, 1))
    target = cv2.add(target, (*shift.tolist(), 0))
    difference = _difference(source, target)
    # Faint text changes by little, so what counts as a change follows the strongest one.
    changed = difference > np.clip(0.3 * difference.max(), _NOISE, _PLAIN_CHANGE)
    if not changed.any():
        return pair, Rejection(WRONG_TEXT, "nothing changed")
    found, read = _find_text(pair, target, changed, marked)
    pair = replace(pair, labels=(found,))
    if read != found.target_text:
        return pair, Rejection(WRONG_TEXT, f"reads {read!r}, not {found.target_text!r}")

    region = pair.region(found)
    inside = region.mask_in(Box(0, 0, width, height))
    stray = (difference > _PLAIN_CHANGE) & ~cv2.dilate(inside.view(np.uint8), np.ones((5, 5))).view(
        bool
    )
    if (tone := float(np.abs(shift).max())) > _MAX_TONE_SHIFT:
        return pair, Rejection(REST_CHANGED, f"all colours shifted, by {tone:.0f} levels")
    if stray.sum() > _MAX_STRAY_AREA * inside.sum():
        return pair, Rejection(REST_CHANGED, f"{stray.sum()} pixels changed outside the text")
    if change := measure_style_change(source, target, region, found.source_text, found.target_text):
        return pair, Rejection(OTHER_STYLE, change)
    return replace(pair, target=np.where(inside[..., None], target, source)), None


def _aligned(target: Pixels, source: Pixels) -> Pixels:
    """Moved onto the source by an affine map, if a slight one fits clearly better than none."""
    size = get_image_size(source)
    old, new = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) for x in (source, target))
    corners = cv2.goodFeaturesToTrack(old, 500, 0.001, max(size) / 40)
    if corners is None or len(corners) < 12:
        return target
    tracked = cv2.calcOpticalFlowPyrLK(old, new, corners, corners.copy(), maxLevel=4)[0]
    # RANSAC passes over the corners of the text, which did change.
    warp = cv2.estimateAffine2D(corners, tracked, ransacReprojThreshold=0.7)[0]
    if warp is None:
        return target
    drift = (warp - np.eye(2, 3)) @ np.column_stack([get_box_corners(0, 0, *size), np.ones(4)]).T
    moved = source.copy()
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(target, warp, size, moved, flags, cv2.BORDER_TRANSPARENT)
    before, after = ((_difference(source, x) > _NOISE).mean() for x in (target, moved))
    is_slight = np.abs(drift).max() < _MAX_DISTORTION * max(size)
    return moved if is_slight and after < 0.8 * before else target


def _difference(source: Pixels, target: Pixels) -> Pixels:
    """Blurring first forgives what resampling and recompression do."""
    sigma = max(1.0, max(source.shape) / 1000)
    difference = cv2.absdiff(*(cv2.GaussianBlur(x, (0, 0), sigma) for x in (source, target)))
    return difference.max(2)


def _find_text(pair: Sample, target: Pixels, changed: Mask, marked: bool) -> tuple[Label, str]:
    """The label with the first outline that reads right, else the likeliest; and what it reads."""
    [label] = pair.labels
    tried = []
    for outline in _outlines(label.polygon if marked else None, target, changed):
        found = replace(label, polygon=outline)
        try:
            region = pair.region(found)
        except InputError:
            continue
        read = _recognisers().read_region(target, region, label.target_text)
        if read != label.target_text and f" {label.target_text} " in f" {read} ":
            # The line holds other words too, and they become part of the label.
            old = read.replace(label.target_text, label.source_text, 1)
            found = replace(found, source_text=old, target_text=read)
        if read == found.target_text:
            return found, read
        tried.append((found, read))
    return max(tried, key=lambda t: ratio(t[1], label.target_text), default=(label, ""))


def _outlines(marked: Points | None, target: Pixels, changed: Mask) -> Iterator[Points]:
    blobs = _blobs(changed)
    if marked is not None:
        # The new word may be longer than the one that was marked.
        inside = Region.from_polygon(marked, get_image_size(target)).mask_in(
            Box(0, 0, *get_image_size(target))
        )
        touching = [blob for blob in blobs if inside[blob[:, 1], blob[:, 0]].any()]
        if any(inside[blob[:, 1], blob[:, 0]].mean() < 0.98 for blob in touching):
            yield _around(np.vstack([marked, *touching]), 0.04)
        yield marked
        return
    yield from (_around(blob, 0.12) for blob in blobs)
    # Where both words share letters in the same place, only a part of the line has changed.
    for line in detect_lines(target):
        near = [b for b in blobs if cv2.pointPolygonTest(line, b.mean(0).tolist(), False) >= 0]
        if near:
            yield _around(np.vstack([line, *near]), 0.0)


def _blobs(changed: Mask) -> list[Points]:
    """The changed pixels in groups, largest first. Letters within a gap of each other are one."""
    _, _, boxes, _ = cv2.connectedComponentsWithStats(changed.view(np.uint8))
    letter = boxes[1 + boxes[1:, cv2.CC_STAT_AREA].argmax(), 2:4].min()
    gap = int(np.clip(0.8 * letter, 3, max(changed.shape) / 10 + 3)) | 1
    joined = cv2.dilate(changed.view(np.uint8), np.ones((gap, gap), np.uint8))
    groups = cv2.connectedComponents(joined)[1] * changed
    sizes = np.bincount(groups[changed])
    largest = [group for group in np.argsort(-sizes)[:_MAX_CANDIDATES] if sizes[group]]
    return [np.argwhere(groups == group)[:, ::-1] for group in largest]


def _around(points: Points, margin: float) -> Points:
    """The tightest rectangle, with a margin in shares of its shorter side."""
    centre, sides, angle = cv2.minAreaRect(points.astype(np.float32) + 0.5)
    room = 2 + 2 * margin * min(sides)
    return cv2.boxPoints((centre, (sides[0] + room, sides[1] + room), angle)).astype(np.float64)
