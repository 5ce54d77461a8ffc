"""Text detection and recognition with PP-OCRv6, whose weights are in the rapidocr wheel."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from stedit.imaging.arrays import Pixels

_lock = threading.Lock()  # RapidOCR keeps each call's options on the engine.


class OcrResult(NamedTuple):
    text: str
    confidence: float
    character_positions: list[float]
    """The x position of each non-space character, as a fraction of the crop's width."""
    character_confidences: list[float]
    """The confidence of each non-space character."""


def recognize_text(crop: Pixels) -> OcrResult:
    """Recognize the text line in RGB `crop`, with per-character positions and confidences."""
    from rapidocr.ch_ppocr_rec import TextRecInput

    with _lock:
        model = _load_engine(None)._load_rec_model()
        result = model(TextRecInput(_to_bgr(crop), return_word_box=True))
    words = result.word_results[0]
    positions = [(column + 0.5) / words.line_txt_len for word in words.word_cols for column in word]
    confidences = [confidence for word in words.char_confs for confidence in word]
    return OcrResult(str(result.txts[0]), float(result.scores[0]), positions, confidences)


def detect_lines(image: Pixels) -> list[NDArray[np.float32]]:
    """Return the corners of each text line in RGB `image`, each of shape (4, 2)."""
    with _lock:
        boxes = _load_engine(None)(_to_bgr(image), use_det=True, use_cls=False, use_rec=False).boxes
    return [] if boxes is None else list(np.asarray(boxes, np.float32))


@functools.cache
def _load_engine(model_path: str | None) -> Any:
    from rapidocr import RapidOCR  # Slow to import, and drivers need only the name.

    params = {
        "Global.log_level": "error",
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        "EngineConfig.onnxruntime.inter_op_num_threads": 1,
    }
    if model_path:
        params["Rec.model_path"] = model_path
    return RapidOCR(params=params)


def recognize_lines(model_path: str | None, crops: Sequence[Pixels]) -> list[str]:
    """Return the text of each RGB crop. `model_path` is an ONNX file, or None for the default."""
    # Do not batch: padding to a batch's widest crop would change the recognized text.
    with _lock:
        engine = _load_engine(model_path)
        results = [
            engine(_to_bgr(crop), use_det=False, use_cls=False, use_rec=True) for crop in crops
        ]
    return [str(result.txts[0]) if result.txts else "" for result in results]


def _to_bgr(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
