"""Tesseract, for the scripts that PP-OCRv6 cannot read."""

import functools
import io
import os
import shutil
import subprocess
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from stedit.errors import RunError
from stedit.imaging.arrays import Pixels
from stedit.imaging.foreground import compute_foreground_axis


@functools.cache
def probe_installation() -> tuple[str, set[str]]:
    """Return Tesseract's name and version, and its language packs; both empty if not installed."""
    if shutil.which("tesseract") is None:
        return "", set()
    version = _query_tesseract("--version")[0].title()
    language_packs = set(_query_tesseract("--list-langs")[1:])
    return version, language_packs


def _query_tesseract(option: str) -> list[str]:
    """Return the lines that `tesseract <option>` prints."""
    return subprocess.run(["tesseract", option], capture_output=True, text=True).stdout.splitlines()


def recognize_lines(language: str, crops: Sequence[Pixels]) -> list[str]:
    """Return the text of each RGB crop, using the language pack `language`.

    The crops are the pages of one TIFF, because starting Tesseract costs more than reading a line.
    """
    first, *others = (Image.fromarray(_preprocess_crop(crop)) for crop in crops)
    tiff = io.BytesIO()
    first.save(tiff, "TIFF", save_all=True, append_images=others)
    options = ["-l", language, "--psm", "13", "-c", "tessedit_do_invert=0"]
    process = subprocess.run(
        ["tesseract", "stdin", "stdout", *options],
        input=tiff.getvalue(),
        capture_output=True,
        env=os.environ | {"OMP_THREAD_LIMIT": "1"},
    )
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()
        raise RunError(f"Tesseract failed: {stderr[-300:]}")
    return [page.strip() for page in process.stdout.decode().split("\f")][: len(crops)]


def _preprocess_crop(crop: Pixels) -> Pixels:
    """Return `crop` as dark text on white, without thin fragments at its edges.

    Tesseract expects dark text on a clean background, and recognizes any fragment as a character.
    """
    intensity = crop.astype(np.float32) @ compute_foreground_axis(crop)
    background, foreground = np.percentile(intensity, [40, 98])
    coverage = np.clip((intensity - background) / max(foreground - background, 8), 0, 1)
    _, labels, stats, _ = cv2.connectedComponentsWithStats((coverage > 0.45).view(np.uint8))
    origins = stats[:, :2]
    sizes = stats[:, 2:4]
    at_edge = (origins == 0) | (origins + sizes == coverage.shape[::-1])
    is_fragment = (at_edge & (sizes < 0.14 * len(coverage))).any(1)
    is_text = (labels > 0) & ~is_fragment[labels]
    text_mask = cv2.dilate(is_text.view(np.uint8), np.ones((5, 5), np.uint8))
    left, top, width, height = cv2.boundingRect(text_mask)
    text_coverage = (coverage * text_mask)[top : top + height, left : left + width]
    page = (255 * (1 - text_coverage)).astype(np.uint8)
    return np.pad(page, ((8, 8), (4, 4)), constant_values=255)
