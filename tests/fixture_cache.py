"""An on-disk cache of costly fixtures, shared by pytest processes and by consecutive runs."""

import hashlib
import shutil
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_ROOT = Path(__file__).parents[1]
_EXPIRY_SECONDS = 3600
_SOURCE_PATTERNS = (
    "stedit/**/*.py",
    "stedit/**/*.json",
    "stedit/**/*.yaml",
    "benchmarks/miniature.py",
    "tests/conftest.py",
    "tests/support.py",
)


def compute_cache_key():
    """Return a hash of the fixtures' source files and of the installed package versions."""
    digest = hashlib.sha256()
    for file in sorted(file for pattern in _SOURCE_PATTERNS for file in _ROOT.glob(pattern)):
        digest.update(str(file).encode() + file.read_bytes())
    packages = [path.name for path in Path(sysconfig.get_path("purelib")).glob("*.dist-info")]
    digest.update(" ".join(sorted(packages)).encode())
    return digest.hexdigest()[:16]


class FixtureCache:
    """The entries under `root` for the current cache key. Unused keys expire after an hour."""

    def __init__(self, root):
        self._directory = root / compute_cache_key()
        self._directory.mkdir(exist_ok=True)
        self._directory.touch()
        for directory in root.iterdir():
            with suppress(FileNotFoundError):  # Another process may be deleting it.
                if time.time() - directory.stat().st_mtime > _EXPIRY_SECONDS:
                    shutil.rmtree(directory)

    def get_directory(self, name, build):
        """Return the directory of entry `name`, first calling `build` on it if it is incomplete.

        Tests must not modify the directory.
        """
        directory, marker = self._directory / name, self._directory / f"{name}.complete"
        with FileLock(self._directory / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                marker.touch()
        return directory
