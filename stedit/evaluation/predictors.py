"""The predictors that can be evaluated: a model, a baseline, or a directory of output images."""

import functools
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from stedit.config.schema import SamplingSettings
from stedit.data.ingest.images import UnusableImageError, load_dataset_image
from stedit.data.readers.files import IMAGE_SUFFIXES, get_stem
from stedit.errors import InputError
from stedit.evaluation.model_editing import edit_samples
from stedit.evaluation.protocols import EvaluationSample
from stedit.imaging.arrays import Pixels
from stedit.imaging.overlay import overlay_text
from stedit.imaging.text_rendering import renders_blank
from stedit.imaging.window import get_image_size, resize_image
from stedit.models.model_card import ModelCard, read_card
from stedit.storage.path import StoragePath, compute_checksum

if TYPE_CHECKING:
    from stedit.inference.editor import Editor

_UNLIMITED_SIDE = 1 << 16


@dataclass(frozen=True)
class ModelPredictor:
    """A predictor that runs the stedit model in `directory`."""

    directory: StoragePath
    card: ModelCard
    """The model's card, possibly with an overridden base model directory or sampler."""
    seed: int = 0
    """Mixed into each sample's own seed, unless it is 0."""

    @classmethod
    def from_directory(cls, directory: StoragePath, base: str | None = None) -> ModelPredictor:
        """Return the predictor for the model in `directory`; `base` overrides its base model."""
        return cls(directory, read_card(directory).with_base(base))

    def __hash__(self) -> int:
        return hash((self.directory, self.card.identity))

    @property
    def identity(self) -> str:
        """Return a string that differs between predictors whose images may differ."""
        return f"{self.card.identity}-{self.seed}"

    @property
    def sampling_settings(self) -> SamplingSettings:
        """Return the settings under which its scores are stored."""
        settings = self.card.sampling_settings
        return settings | {"seed": self.seed} if self.seed else settings

    def get_editor(self) -> Editor:
        """Return the model's editor, which is cached per process."""
        return _load_editor(replace(self, seed=0))

    def predict(self, samples: Sequence[EvaluationSample]) -> Sequence[Pixels | None]:
        """Return one edited image per sample, or None where the editor rejects every region."""
        if self.seed:
            # A sum would give neighbouring regions the same noise under consecutive seeds.
            seed_bytes = str(self.seed).encode()
            samples = [
                replace(sample, seed=zlib.crc32(seed_bytes, sample.seed)) for sample in samples
            ]
        return edit_samples(self.get_editor(), samples)


@dataclass(frozen=True)
class Baseline:
    """A model-free predictor: `copy` or `overlay`.

    `copy` returns its input. `overlay` inpaints, then renders the text in the old text's color.
    """

    name: str

    @property
    def identity(self) -> str:
        return self.name

    def predict(self, samples: Sequence[EvaluationSample]) -> Sequence[Pixels | None]:
        return [
            sample.source if self.name == "copy" else _predict_overlay(sample) for sample in samples
        ]


@dataclass(frozen=True)
class ImageDirectory:
    """A predictor that reads another system's output images."""

    directory: StoragePath
    files: dict[str, StoragePath] = field(default_factory=dict)
    """The images, by sample name. Empty on the driver: each worker gets those of its part."""

    @classmethod
    def from_directory(cls, directory: StoragePath, names: Sequence[str]) -> ImageDirectory:
        """Index the images in `directory` whose stems are in `names`, the sample names."""
        if not directory.exists() or directory.is_file():
            raise InputError(f"{directory}: no such directory")
        files: dict[str, StoragePath] = {}
        expected_names = set(names)
        for file in directory.list_files():
            name = get_stem(file.name)
            if not file.name.lower().endswith(IMAGE_SUFFIXES) or name not in expected_names:
                continue
            if name in files:
                raise InputError(
                    f"{directory}: contains both {files[name].name} and {file.name}; delete one"
                )
            files[name] = file
        if not files:
            raise InputError(
                f"{directory}: contains none of the {len(names)} images, such as {names[0]}.png; "
                "--export lists them"
            )
        return cls(directory, files)

    @property
    def identity(self) -> str:
        return self.directory.uri

    def compute_checksums(self) -> dict[str, str | None]:
        """Return the checksum of each of `files`, or None for one that is unreadable."""
        checksums: dict[str, str | None] = dict.fromkeys(self.files)
        for name, file in self.files.items():
            with suppress(FileNotFoundError, PermissionError):
                checksums[name] = compute_checksum(file.read_bytes())
        return checksums

    def predict(self, samples: Sequence[EvaluationSample]) -> Sequence[Pixels | None]:
        """Return each sample's image at its source's size, or None if missing or unusable."""
        return list(map(self._load_prediction, samples))

    def _load_prediction(self, sample: EvaluationSample) -> Pixels | None:
        if sample.name not in self.files:
            return None
        try:
            image = load_dataset_image((self.files[sample.name],), _UNLIMITED_SIDE)
        except UnusableImageError:
            return None
        return resize_image(image.pixels, get_image_size(sample.source))


type Predictor = ModelPredictor | Baseline | ImageDirectory


def _predict_overlay(sample: EvaluationSample) -> Pixels | None:
    """Return the `overlay` baseline's image. Under `restyle`, that is the ground truth itself."""
    if sample.styles:
        return sample.ground_truth
    edits = [edit for edit in sample.edits if not renders_blank(edit.text, "DejaVuSans")]
    return functools.reduce(overlay_text, edits, sample.source)


@functools.lru_cache(maxsize=1)
def _load_editor(model: ModelPredictor) -> Editor:
    """Load the editor. The cache keeps it in the Ray worker between calls."""
    from stedit.inference.editor import Editor  # Avoid importing diffusers on the driver.

    return Editor.open(model.directory, model.card)
