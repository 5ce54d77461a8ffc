"""Identification of the running stedit code: its version, a hash of its source and its commit."""

import functools
import json
import os
import re
import subprocess
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Self
from urllib.request import url2pathname

from stedit.console import warn_once
from stedit.storage.path import compute_checksum
from stedit.storage.record import StrictModel, compute_hash

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_COMMIT_VARIABLE = "STEDIT_GIT_COMMIT"
_COMMIT_PATTERN = re.compile(r"(?P<commit>[0-9a-f]{7,64})(?P<dirty>-dirty)?")
_GIT_TIMEOUT_SECONDS = 10


class GitState(StrictModel):
    """The state of a git working tree."""

    commit: str
    dirty: bool
    """Whether a tracked file differs from `commit`."""

    def describe(self) -> str:
        suffix = " with uncommitted changes" if self.dirty else ""
        return f"commit {self.commit[:10]}{suffix}"


class CodeVersion(StrictModel):
    """One state of stedit's code. Two states are the same code if `source_digest` is equal."""

    version: str
    source_digest: str
    git: GitState | None

    @classmethod
    def from_package(cls, package_directory: Path) -> Self:
        """Identify the `stedit` package in `package_directory`."""
        source_digest = _compute_source_digest(package_directory)
        git_state = _read_checkout_state(package_directory)
        if git_state is None and package_directory.parent == Path.cwd():
            git_state = _read_declared_state()
        if git_state is None:
            git_state = _read_installation_state(package_directory, source_digest)
        version = _read_version(package_directory)
        return cls(version=version, source_digest=source_digest, git=git_state)

    def describe(self) -> str:
        commit = f", {self.git.describe()}" if self.git else ""
        return f"stedit {self.version} (source {self.source_digest}{commit})"


@functools.cache
def get_code_version() -> CodeVersion:
    """Return this process's code version. It is read once: later edits are not imported."""
    return CodeVersion.from_package(_PACKAGE_DIRECTORY)


def read_project_state() -> GitState | None:
    """Return the state of the working directory's repository, unless that is stedit's own."""
    git_state = _read_git_state(Path.cwd()) or _read_declared_state()
    stedit_state = get_code_version().git
    if git_state and stedit_state and git_state.commit == stedit_state.commit:
        return None
    return git_state


def _compute_source_digest(package_directory: Path) -> str:
    """Return a hash of the package's modules, which is equal in a checkout and in its wheel."""
    checksums = {
        file.relative_to(package_directory).as_posix(): compute_checksum(file.read_bytes())
        for file in package_directory.rglob("[!.]*.py")
    }
    return compute_hash(checksums)


def _read_version(package_directory: Path) -> str:
    """Prefer the adjacent pyproject.toml: a job's uploaded copy need not be installed."""
    with suppress(OSError, KeyError, tomllib.TOMLDecodeError):
        text = (package_directory.parent / "pyproject.toml").read_text(encoding="utf-8")
        project = tomllib.loads(text)["project"]
        if project["name"] == "stedit":
            return project["version"]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("stedit")
    return "unknown"


def _read_checkout_state(package_directory: Path) -> GitState | None:
    """Return the state of the repository that tracks the package.

    A virtual environment may lie in an unrelated repository, which does not track it.
    """
    is_tracked = _run_git(package_directory, "ls-files", "__init__.py")
    return _read_git_state(package_directory) if is_tracked else None


def _read_installation_state(package_directory: Path, source_digest: str) -> GitState | None:
    """Return the state of what pip installed stedit from, if that has the same source."""
    try:
        distribution = metadata.distribution("stedit")
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if "dir_info" in origin:
        source_directory = Path(url2pathname(origin["url"], require_scheme=True), "stedit")
        if _compute_source_digest(source_directory) == source_digest:
            return _read_checkout_state(source_directory)
    elif "vcs_info" in origin:
        installed_directory = Path(str(distribution.locate_file("stedit"))).resolve()
        if installed_directory == package_directory:
            return GitState(commit=origin["vcs_info"]["commit_id"], dirty=False)
    return None


def _read_declared_state() -> GitState | None:
    """Return the state in STEDIT_GIT_COMMIT, for a working directory uploaded without `.git`."""
    value = os.environ.get(_COMMIT_VARIABLE, "").strip()
    if match := _COMMIT_PATTERN.fullmatch(value):
        return GitState(commit=match["commit"], dirty=bool(match["dirty"]))
    if value:
        warn_once(f"Ignoring {_COMMIT_VARIABLE}: expected a commit hash, or HASH-dirty.")
    return None


def _read_git_state(directory: Path) -> GitState | None:
    commit = _run_git(directory, "rev-parse", "--verify", "HEAD")
    if commit is None:
        return None
    changes = _run_git(directory, "status", "--porcelain", "--untracked-files=no")
    return None if changes is None else GitState(commit=commit, dirty=bool(changes))


def _run_git(directory: Path, *arguments: str) -> str | None:
    """Return git's output in `directory`, or None if git is missing, fails or times out."""
    # In a git hook, GIT_DIR and GIT_INDEX_FILE would select the hook's repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        output = subprocess.check_output(
            ["git", "--no-optional-locks", *arguments],
            cwd=directory,
            env=environment,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_TIMEOUT_SECONDS,
        )
    except OSError, subprocess.SubprocessError:
        return None
    return output.decode(errors="replace").strip()
