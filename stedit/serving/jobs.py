"""The messages and the interface between the HTTP API and the model replicas."""

from io import BytesIO
from typing import NamedTuple, Protocol, TypedDict

from stedit.inference.edit_spec import Change, Options
from stedit.inference.result import EditReport
from stedit.languages import Script
from stedit.serving.model_selection import ServedModel


class EditJob(NamedTuple):
    """A parsed edit request. `suffix` is the output format's file extension, without a dot."""

    image: BytesIO
    changes: list[Change]
    options: Options
    suffix: str


class EditResult(NamedTuple):
    """An encoded output image, its edit reports and the name of the model that produced it."""

    image_bytes: bytes
    edits: list[EditReport]
    model: str
    batch_size: int
    """The largest number of requests in any batch that included this one."""


class DetectedWord(TypedDict):
    """A detected word and its corners in pixels."""

    text: str
    polygon: list[list[float]]


class ModelUnavailableError(Exception):
    """A replica cannot load the requested model."""


class Replicas(Protocol):
    """The operations that the HTTP API needs from the model replicas."""

    async def load_model(self, served: ServedModel) -> None: ...

    async def edit_image(self, served: ServedModel, job: EditJob) -> EditResult: ...

    async def detect_words(self, image: BytesIO, script: Script) -> list[DetectedWord]: ...

    async def count_replicas(self) -> int:
        """Return the number of running replicas."""
