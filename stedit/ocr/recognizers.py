"""Text recognition, with one recognizer for each script."""

import functools
import importlib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stedit.config.plugins import compute_plugin_digest
from stedit.errors import InputError
from stedit.imaging.arrays import Pixels
from stedit.imaging.region import Region
from stedit.imaging.window import Window
from stedit.languages import SCRIPTS, Script, detect_script
from stedit.ocr import ppocr, tesseract
from stedit.storage.path import compute_checksum
from stedit.storage.record import compute_hash

CROP_HEIGHT = 48
_MAX_CROP_WIDTH = 2000
_DEFAULT_SPECS: dict[Script, str] = {
    "latin": "ppocr",
    "han": "ppocr",
    "arabic": "tesseract:ara",
    "bengali": "tesseract:ben",
    "cyrillic": "tesseract:rus",
    "devanagari": "tesseract:hin",
    "hangul": "tesseract:kor",
    "thai": "tesseract:tha",
    "other": "none",
}


class Recognizer(NamedTuple):
    name: str
    recognize_lines: Callable[[Sequence[Pixels]], Sequence[str]]
    """Return the text of each RGB crop of a single line, 48 pixels high."""


class Recognizers:
    """The recognizer of each script.

    A default that is not installed is skipped. A spec in `specs` that fails to load raises
    `InputError`.
    """

    def __init__(self, specs: Mapping[Script, str] | None = None) -> None:
        self._by_script = {script: _load_recognizer(spec) for script, spec in (specs or {}).items()}

    def get_recognizer(self, script: Script) -> Recognizer | None:
        """Return the recognizer for `script`, or None if it has none."""
        if script not in self._by_script:
            try:
                self._by_script[script] = _load_recognizer(_DEFAULT_SPECS[script])
            except InputError:
                self._by_script[script] = None
        return self._by_script[script]

    def get_name(self, script: Script) -> str | None:
        recognizer = self.get_recognizer(script)
        return recognizer.name if recognizer else None

    def recognize_lines(self, crops: Sequence[Pixels], expected: Sequence[str]) -> list[str | None]:
        """Return the text of each crop, or None if its script has no recognizer.

        The `expected` texts only select the script.
        """
        texts: list[str | None] = [None] * len(crops)
        scripts = list(map(detect_script, expected))
        for script in set(scripts):
            recognizer = self.get_recognizer(script)
            if recognizer is None:
                continue
            indices = [index for index, crop_script in enumerate(scripts) if crop_script == script]
            results = list(recognizer.recognize_lines([crops[index] for index in indices]))
            if len(results) != len(indices) or not all(isinstance(text, str) for text in results):
                raise InputError(f"recogniser {recognizer.name} must return a str for each crop")
            for index, text in zip(indices, results, strict=True):
                texts[index] = text
        return texts

    def recognize_region(self, image: Pixels, region: Region, expected: str = "") -> str:
        """Return the normalized text of `region`; empty if `expected` has no recognizer."""
        [text] = self.recognize_lines([crop_text_line(image, region)], [expected])
        return normalize_ocr_text(text or "")


def get_install_advice(script: Script) -> str:
    """Return a message on how to add a recognizer for `script`."""
    advice = f"pass --recogniser {script}=…"
    if _DEFAULT_SPECS[script].startswith("tesseract"):
        advice = f"install Tesseract with `make languages`, or {advice}"
    return f"no recogniser for {script} script: {advice}"


def parse_choices(options: Sequence[str]) -> dict[Script, str]:
    """Parse SCRIPT=SPEC `options` into a spec for each script. SCRIPT may be `all`."""
    specs: dict[Script, str] = {}
    for option in options:
        name, _, spec = option.partition("=")
        if not spec or name not in ("all", *SCRIPTS):
            raise InputError(
                f"--recogniser {option}: expected SCRIPT=SPEC, with all or {', '.join(SCRIPTS)}"
            )
        specs |= {script: spec for script in SCRIPTS if name in ("all", script)}
    return specs


def compute_recognizers_digest(specs: Mapping[Script, str]) -> str:
    """Return a hash of each script's recognizer name, and of any user's model file or source."""
    digests = {}
    for spec in set(specs.values()):
        kind, _, argument = spec.partition(":")
        if kind == "ppocr" and argument:
            digests[spec] = compute_checksum(Path(argument).read_bytes())
        elif kind not in ("ppocr", "tesseract", "none"):
            digests[spec] = compute_plugin_digest(spec)
    names = list(map(Recognizers(specs).get_name, SCRIPTS))
    return compute_hash([names, digests])


def normalize_ocr_text(text: str) -> str:
    """Return `text` in NFC, without format characters (such as direction marks) or extra spaces."""
    visible = "".join(c for c in text if unicodedata.category(c) != "Cf")
    visible = visible.replace("\u0e4d\u0e32", "\u0e33")  # Compose Thai SARA AM, which NFC does not.
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def crop_text_line(image: Pixels, region: Region) -> Pixels:
    """Return `region` rectified to a height of `CROP_HEIGHT` pixels."""
    width = min(max(round(CROP_HEIGHT * region.aspect), 4), _MAX_CROP_WIDTH)
    return Window.from_region(region, (width, CROP_HEIGHT)).render_view(image)


@functools.cache
def _load_recognizer(spec: str) -> Recognizer | None:
    kind, _, argument = spec.partition(":")
    if spec == "none":
        return None
    if kind == "ppocr":
        if argument and not Path(argument).is_file():
            raise InputError(f"recogniser {spec}: file {argument} does not exist")
        name = f"PP-OCR {Path(argument).name}" if argument else "PP-OCRv6 small"
        return Recognizer(name, functools.partial(ppocr.recognize_lines, argument or None))
    if kind == "tesseract":
        version, language_packs = tesseract.probe_installation()
        if not set(argument.split("+")) <= language_packs:
            raise InputError(
                f"recogniser {spec}: install Tesseract and its {argument!r} language pack"
            )
        name = f"{version} {argument}"
        return Recognizer(name, functools.partial(tesseract.recognize_lines, argument))
    try:
        function = getattr(importlib.import_module(kind), argument)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"recogniser {spec}: expected ppocr[:FILE.onnx], tesseract:LANG, none, "
            f"or a MODULE:FUNCTION on PYTHONPATH ({error})"
        ) from None
    return Recognizer(getattr(function, "name", spec), function)
