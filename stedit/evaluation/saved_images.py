"""The directory of `evaluate --save-images`, which holds the images of one evaluation."""

from stedit.errors import InputError
from stedit.storage.path import StoragePath

_IMAGE_DIRECTORY_MARKER = ".stedit-evaluation"


def claim_image_directory(directory: StoragePath, digest: str) -> None:
    """Reserve `directory` for the images of the evaluation with `digest`, or raise `InputError`.

    Another evaluation's images would be overwritten, or later be scored as this one's.
    """
    if directory.is_file():
        raise InputError(f"--save-images {directory} is a file: pass a new directory")
    if all(child.name.startswith(".") for child in directory.list_children()):
        (directory / _IMAGE_DIRECTORY_MARKER).write_bytes(digest.encode())
    check_image_directory(directory, digest)


def check_image_directory(directory: StoragePath, digest: str) -> None:
    """Raise `InputError` unless the evaluation with `digest` has claimed `directory`."""
    marker = directory / _IMAGE_DIRECTORY_MARKER
    if not (marker.exists() and marker.read_bytes() == digest.encode()):
        raise InputError(
            f"--save-images {directory} has other files, or is in use by another evaluation: pass "
            "a new or empty directory"
        )
