"""`Editor`, which applies text edits to images. All inference goes through it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stedit.errors import InputError, RunError
from stedit.estimation.free_memory import check_free_memory, get_free_bytes
from stedit.estimation.memory import estimate_inference_memory, get_inference_batch_size
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import ConditioningImages, TextPrompt
from stedit.imaging.loading import ImageLike
from stedit.inference.edit_spec import Change, Options, parse_changes, validate_fields
from stedit.inference.model_passes import GenerateFunction, Pipeline, run_pipelines
from stedit.inference.pipeline import execute_request
from stedit.inference.request import Request
from stedit.inference.result import EditedImage
from stedit.inference.sampling_overrides import override_sampling
from stedit.models.batch_encoder import BatchEncoder
from stedit.models.factory import load_denoiser, load_frozen_encoders, read_stored_weights
from stedit.models.model_card import ModelCard, read_card
from stedit.models.model_lookup import find_model
from stedit.models.sampling import encode_sampler_inputs, run_sampler
from stedit.models.state_dict import Weights
from stedit.runs.registry import BEST
from stedit.storage.path import StoragePath, open_store


class Editor:
    """A loaded model that replaces, erases or inserts text in images.

    Create one with `Editor.load`, then call `edit`. Threads may share an instance: its model
    passes run one at a time.

    Attributes:
        card: The model's card, with its architecture, prompts and sampler settings.
    """

    def __init__(self, card: ModelCard, weights: Weights, device: str = "cpu") -> None:
        """Build the model that `card` describes from `weights`, on `device`.

        Unlike `load` and `open`, this checks neither free memory nor the base's fingerprint.
        """
        self.card = card
        self._device = device
        self._model_spec = card.model_spec
        self._frozen_encoders = load_frozen_encoders(self._model_spec, device, card.precision)
        denoiser = load_denoiser(self._model_spec, weights, device, card.precision)
        self._timesteps = denoiser.get_timesteps(card.sampler)
        self._predict_velocity = denoiser.create_sampling_function(
            self._timesteps[:-1], self._frozen_encoders
        )
        # Tokenizers are not thread-safe, and concurrent batches would exhaust GPU memory.
        self._model_lock = Lock()

    @classmethod
    def load(
        cls,
        model: str | Path | StoragePath = BEST,
        store: str | Path | StoragePath | None = None,
        device: str | None = None,
        base: str | Path | None = None,
        *,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Editor:
        """Find a trained model and load it.

        Args:
            model: `best`, a run's name, RUN@STEP, or a model directory's path or URI.
            store: The store in which to look up `model`. Defaults to `STEDIT_STORE`, else
                `~/.stedit`.
            device: `cpu`, `cuda` or `cuda:N`. Defaults to `cuda` if the model has a pretrained
                base and a GPU is available, else `cpu`.
            base: The location of the pretrained base, if it differs from the one in training.
            steps: The number of sampling steps. Defaults to the model's.
            guidance: The guidance scale: `model.guidance` for a pretrained FLUX Fill, else
                `sampler.guidance`. Defaults to the model's.

        Returns:
            The editor.

        Raises:
            InputError: The model is not found or cannot be read, `steps` or `guidance` is out of
                range, or for any reason in `open`.
        """
        if isinstance(model, StoragePath):
            model_directory = model
        else:
            model_directory = find_model(open_store(store), str(model))
        card = read_card(model_directory).with_base(None if base is None else str(base))
        return cls.open(model_directory, override_sampling(card, steps, guidance), device)

    @classmethod
    def open(cls, directory: StoragePath, card: ModelCard, device: str | None = None) -> Editor:
        """Load the weights in a model directory with the settings in `card`.

        Args:
            directory: The model directory.
            card: The model's card, possibly with another base or sampler than the stored one.
            device: As in `load`.

        Returns:
            The editor.

        Raises:
            InputError: `device` is invalid, is absent or has too little free memory; the model
                needs a GPU, none is available and `device` is None; or the base's weights differ
                from those used in training.
        """
        use_gpu = card.model.base is not None and torch.cuda.is_available()
        if not (device or use_gpu) and card.model_spec.needs_gpu:
            raise InputError(
                "no GPU is available, and this model takes many minutes per edit on a CPU. To run "
                "it anyway, set device to cpu"
            )
        if not device:
            device = "cuda" if use_gpu else "cpu"
        _check_device(card, device)
        card.verify_base()
        return cls(card, read_stored_weights(card.model_spec, directory), device)

    def edit(
        self,
        image: ImageLike,
        text: str | None = None,
        *,
        edits: Sequence[Change | Mapping[str, Any]] | None = None,
        seed: int = 0,
        candidates: int = 1,
        read: bool = False,
        **fields: Any,
    ) -> EditedImage:
        """Return a copy of `image` with the text in one or more regions replaced.

        Args:
            image: A path, a `BytesIO`, a Pillow image, or a uint8 array of shape (height, width)
                or (height, width, 3 or 4). Coordinates are pixels after EXIF rotation.
            text: The new text. An empty string erases.
            edits: Several edits, each a `Change` or a mapping of its fields, applied in order.
                Mutually exclusive with `text` and `fields`.
            seed: The seed of the first candidate. Candidate n uses `seed + n`.
            candidates: How many results to generate per region. The one with the fewest OCR
                errors is kept.
            read: Whether to report the OCR text of each edited region. It is always reported if
                `candidates` > 1.
            **fields: The other fields of `Change`: exactly one of `box`, `polygon`, `mask` and
                `find`, and any style fields.

        Returns:
            The edited image. Its `edits` property has one report per edited region.

        Raises:
            InputError: An argument is invalid, an image cannot be read, `find` has no match, the
                text does not fit its region, or the model does not support the edit.
            RunError: The model's output contains NaN or Inf.
        """
        single_edit = fields if text is None else fields | {"text": text}
        if single_edit and edits is not None:
            raise InputError(
                "pass either edits, or the text and region of one edit; "
                f"got edits and {', '.join(single_edit)[:80]}"
            )
        changes = parse_changes([single_edit] if edits is None else edits)
        options = validate_fields(Options, {"seed": seed, "candidates": candidates, "read": read})
        return self.execute_request(Request.from_changes(image, changes, options))

    def execute_request(
        self, request: Request, draw: GenerateFunction | None = None
    ) -> EditedImage:
        """Execute a validated request.

        Args:
            request: The image, its located edits and the options, from `Request.from_changes`.
            draw: A replacement for `generate_patches`, for a server to batch across requests.

        Returns:
            The edited image. `request.image` is not modified.

        Raises:
            InputError: A text does not fit its region, or the model does not support an edit.
            RunError: The model's output contains NaN or Inf.
        """
        [image] = self.run_pipelines([execute_request(request, self.card)], draw)
        return image

    def run_pipelines[Result](
        self, pipelines: Sequence[Pipeline[Result]], generate: GenerateFunction | None = None
    ) -> list[Result]:
        """Run `pipelines` with their model passes batched together, and return their results.

        `generate` replaces `self.generate_patches`.
        """
        return run_pipelines(
            pipelines, generate or self.generate_patches, self._get_unsupported_reason
        )

    def _get_unsupported_reason(self, prompt: TextPrompt) -> str | None:
        reason = self._model_spec.get_unsupported_reason(prompt.text)
        return reason or self._frozen_encoders.get_unsupported_reason(prompt)

    def generate_patches(
        self, batch: Sequence[ConditioningImages], seeds: Sequence[int]
    ) -> list[Pixels]:
        """Generate one image patch per sample, in sub-batches that bound memory use.

        Args:
            batch: Each sample's conditioning images, from `build_conditioning_images`.
            seeds: One seed per sample.

        Returns:
            One float RGB array per sample, of shape (`card.inputs.height`, `card.inputs.width`,
            3). It shows the sample's window and is not yet composited.

        Raises:
            RunError: The model's output contains NaN or Inf.
        """
        batch_size = get_inference_batch_size(self._model_spec)
        patches = []
        for start in range(0, len(batch), batch_size):
            batch_slice = slice(start, start + batch_size)
            encoder = BatchEncoder(
                batch[batch_slice], seeds[batch_slice], self.card.inputs, self._frozen_encoders
            )
            sources = [conditioning.source for conditioning in batch[batch_slice]]
            with self._model_lock:
                tokens = self.denoise_latents(encoder, sources)
                patches += encoder.decode_scenes(tokens)
        if not all(np.isfinite(patch).all() for patch in patches):
            raise RunError(
                f"the model's output contains NaN or Inf (precision={self.card.precision}, "
                f"device={self._device}): its training has probably diverged"
            )
        return patches

    @torch.inference_mode()
    def denoise_latents(self, encoder: BatchEncoder, sources: Sequence[Pixels]) -> Tensor:
        """Run the sampler, with classifier-free guidance if `card.sampler.guidance` > 1.

        This does not take the editor's lock; `generate_patches` does.

        Args:
            encoder: The batch's encoder, which supplies the noise and the conditioning.
            sources: Each sample's source window. A bridge model starts from their latents; a
                flow model starts from noise and ignores them.

        Returns:
            The packed latents on the CPU, of shape (batch, tokens, channels).
        """
        inputs = encode_sampler_inputs(encoder, sources, self.card)
        velocity = self._predict_velocity
        return run_sampler(velocity, inputs, self._timesteps, self.card, self._device).cpu()


def _check_device(card: ModelCard, device: str) -> None:
    """Raise `InputError` if `device` is invalid, is absent or lacks memory for the model."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"device {device!r} must be cpu, cuda or cuda:N")
    on_gpu = device != "cpu"
    if on_gpu and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {device}: not available; the GPU count is {torch.cuda.device_count()}"
        )
    required_bytes = estimate_inference_memory(card.model_spec, card.precision, on_gpu)
    check_free_memory(required_bytes, get_free_bytes(device), device)
