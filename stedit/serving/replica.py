"""A replica's model loading and concurrent request handling. It does not depend on Ray."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from io import BytesIO
from threading import Event, Lock
from typing import NamedTuple

import numpy as np

from stedit.estimation.free_memory import InsufficientMemoryError
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import ConditioningImages
from stedit.imaging.loading import count_pixels, open_image
from stedit.imaging.saving import encode_image
from stedit.inference.edit_spec import FILES, Options, parse_changes
from stedit.inference.editor import Editor
from stedit.inference.request import Request
from stedit.inference.text_search import TextLocator
from stedit.languages import Script
from stedit.serving.container import check_container_memory
from stedit.serving.jobs import DetectedWord, EditJob, EditResult, ModelUnavailableError
from stedit.serving.model_selection import ServedModel

_LARGE_REQUEST_PIXELS = 8_000_000
"""Larger requests run one at a time, because a few concurrent ones would exhaust memory."""
_SWAP_ADVICE = (
    ". The active model stays loaded during a swap; restart the server to load only the new one"
)


class ModelPass(NamedTuple):
    """The arguments of one request's call to `Editor.generate_patches`."""

    editor: Editor
    conditioning: Sequence[ConditioningImages]
    seeds: Sequence[int]


type PassResult = tuple[list[Pixels], int]
"""A pass's generated patches, and the number of passes in its batch."""


async def generate_batch(passes: list[ModelPass]) -> list[PassResult]:
    """Run `passes` as one batch per editor, and return the results in input order.

    During a model swap, `passes` may refer to two editors.
    """
    results: dict[int, PassResult] = {}
    for editor in {item.editor for item in passes}:
        editor_passes = {index: item for index, item in enumerate(passes) if item.editor is editor}
        conditioning = [images for item in editor_passes.values() for images in item.conditioning]
        seeds = [seed for item in editor_passes.values() for seed in item.seeds]
        patches = iter(await asyncio.to_thread(editor.generate_patches, conditioning, seeds))
        for index, item in editor_passes.items():
            pass_patches = [next(patches) for _ in item.conditioning]
            results[index] = pass_patches, len(editor_passes)
    return [results[index] for index in range(len(passes))]


def load_and_warm_up(served: ServedModel, device: str | None) -> Editor:
    """Load `served` and run a test edit, because a model that loads may still fail to edit."""
    if device is None and not served.card.model_spec.needs_gpu:
        check_container_memory(served.card)
    editor = Editor.open(served.directory, served.card, device)

    def warm_up(conditioning: Sequence[ConditioningImages], seeds: Sequence[int]) -> list[Pixels]:
        # Also run a batch of two, so that the first batch on a GPU does not wait for compilation.
        editor.generate_patches([*conditioning] * 2, [*seeds] * 2)
        return editor.generate_patches(conditioning, seeds)

    sample_text = served.card.model_spec.sample_text
    changes = parse_changes([{"text": sample_text, "box": (8, 8, 184, 56)}])
    blank_image = np.zeros((64, 192, 3), np.uint8)
    request = Request.from_changes(blank_image, changes, Options(seed=0, candidates=1))
    editor.execute_request(request, warm_up)
    return editor


class ReplicaWorker:
    """One replica's implementation of `Replicas`.

    `run_pass` runs one request's pass, and may batch it with those of other requests.
    """

    def __init__(
        self, run_pass: Callable[[ModelPass], Awaitable[PassResult]], device: str | None
    ) -> None:
        self._run_pass = run_pass
        self._device = device
        # A separate pool: its threads block on passes, which run in the loop's default executor.
        self._executor = ThreadPoolExecutor(64)
        self._load_lock = Lock()
        self._switch_lock = Lock()
        self._large_request_lock = Lock()
        self._current: tuple[ServedModel, Editor] | None = None
        self._next: tuple[ServedModel, Editor] | None = None

    async def load_model(self, served: ServedModel) -> None:
        """Preload `served`. The current model stays active until a request specifies `served`."""

        def load_beside_current() -> None:
            with self._switch_lock:
                # The first model is active before any request, so it must not be unloaded.
                if self._current is None:
                    self._current = self._next
            self._ensure_loaded(served)

        await self._run_in_thread(load_beside_current)

    async def edit_image(self, served: ServedModel, job: EditJob) -> EditResult:
        """Run `job` on `served`, or on the current model if that was activated later."""
        loop = asyncio.get_running_loop()
        batch_sizes = [1]
        canceled = Event()

        def raise_if_canceled() -> None:
            if canceled.is_set():
                raise CancelledError

        def run_edit() -> EditResult:
            extra_images = (getattr(change, name) for change in job.changes for name in FILES)
            with self._get_request_lock({job.image, *filter(None, extra_images)}):
                raise_if_canceled()
                request = Request.from_changes(job.image, job.changes, job.options)
                active_model, editor = self._switch_model(served)

                def generate_patches(
                    conditioning: Sequence[ConditioningImages], seeds: Sequence[int]
                ) -> list[Pixels]:
                    raise_if_canceled()
                    coroutine = _await_pass(self._run_pass, ModelPass(editor, conditioning, seeds))
                    patches, batch_size = asyncio.run_coroutine_threadsafe(coroutine, loop).result()
                    batch_sizes.append(batch_size)
                    return patches

                image = editor.execute_request(request, generate_patches)
                file = encode_image(image, f"edited.{job.suffix}")
                return EditResult(file, image.edits, active_model.name, max(batch_sizes))

        try:
            return await self._run_in_thread(run_edit)
        finally:
            canceled.set()  # Stop the thread if the client has disconnected.

    async def detect_words(self, image: BytesIO, script: Script) -> list[DetectedWord]:
        """Return the words of `script` that are detected in `image`."""

        def detect_words() -> list[DetectedWord]:
            with self._get_request_lock({image}):
                words = TextLocator(open_image(image, single_frame=True)).list_words(script)
            return [
                DetectedWord(text=text, polygon=oriented_region.region.quad.round(1).tolist())
                for text, oriented_region in words
            ]

        return await self._run_in_thread(detect_words)

    async def count_replicas(self) -> int:
        return 1

    def _get_request_lock(self, files: set[BytesIO]) -> AbstractContextManager[object]:
        """Return the large-request lock if `files` exceed the pixel limit, else a no-op context."""
        pixel_count = sum(count_pixels(file.getvalue()) for file in files)
        return self._large_request_lock if pixel_count > _LARGE_REQUEST_PIXELS else nullcontext()

    def _run_in_thread[Result](self, function: Callable[[], Result]) -> Awaitable[Result]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function)

    def _find_loaded_editor(self, served: ServedModel) -> Editor | None:
        loaded = filter(None, (self._current, self._next))
        return next((editor for model, editor in loaded if model.card == served.card), None)

    def _ensure_loaded(self, served: ServedModel) -> Editor:
        """Return `served`'s editor, loading it if necessary, or raise `ModelUnavailableError`."""
        if editor := self._find_loaded_editor(served):
            return editor
        with self._load_lock:
            editor = self._find_loaded_editor(served)
            if editor is None:
                self._next = None
                gc.collect()  # Free an earlier compiled model, which has reference cycles.
                try:
                    editor = load_and_warm_up(served, self._device)
                except InsufficientMemoryError as error:
                    advice = _SWAP_ADVICE if self._current else ""
                    raise ModelUnavailableError(f"{error}{advice}") from None
                except Exception as error:
                    raise ModelUnavailableError(str(error) or type(error).__name__) from None
                self._next = served, editor
            return editor

    def _switch_model(self, served: ServedModel) -> tuple[ServedModel, Editor]:
        """Make `served` current if it is newer, and return the current model and its editor."""
        with self._switch_lock:
            if (
                self._current is None
                or served.activation_time_ns > self._current[0].activation_time_ns
            ):
                self._current = served, self._ensure_loaded(served)
            return self._current


async def _await_pass(
    generate: Callable[[ModelPass], Awaitable[PassResult]], model_pass: ModelPass
) -> PassResult:
    """Wrap `generate`'s awaitable in a coroutine, which `run_coroutine_threadsafe` requires."""
    return await generate(model_pass)
