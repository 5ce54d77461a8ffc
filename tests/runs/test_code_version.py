import json
import shutil
import subprocess

import pytest

from stedit.runs import code_version
from stedit.runs.code_version import CodeVersion, GitState, read_project_state

COMMIT = "a" * 40


def commit_all(directory):
    """Make `directory` a repository with one commit of its files, and return that commit."""
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--allow-empty", "-m", "All"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=directory, text=True).strip()


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "check out"
    (directory / "stedit").mkdir(parents=True)
    (directory / "stedit/__init__.py").write_text("value = 1\n")
    (directory / "pyproject.toml").write_text('[project]\nname = "stedit"\nversion = "9.0.0"\n')
    return directory


@pytest.fixture
def install(checkout, tmp_path, monkeypatch):
    """Return a function that installs `checkout` as pip does, in an unrelated repository."""

    def install_package(direct_url):
        (tmp_path / "project").mkdir()
        commit_all(tmp_path / "project")
        site_directory = tmp_path / "project/.venv/site-packages"
        package = shutil.copytree(checkout / "stedit", site_directory / "stedit")
        info_directory = site_directory / "stedit-8.0.0.dist-info"
        info_directory.mkdir()
        (info_directory / "METADATA").write_text("Name: stedit\nVersion: 8.0.0\n")
        if direct_url:
            (info_directory / "direct_url.json").write_text(json.dumps(direct_url))
        monkeypatch.syspath_prepend(site_directory)
        return package

    return install_package


def test_checkout_gives_its_commit_and_tracked_changes(checkout):
    commit = commit_all(checkout)
    (checkout / "edited.png").touch()
    clean = CodeVersion.from_package(checkout / "stedit")
    assert (clean.version, clean.git) == ("9.0.0", GitState(commit=commit, dirty=False))
    (checkout / "stedit/__init__.py").write_text("value = 2\n")
    dirty = CodeVersion.from_package(checkout / "stedit")
    assert dirty.git.dirty and dirty.source_digest != clean.source_digest


def test_wheel_has_its_checkouts_digest_and_no_commit(checkout, install):
    version = CodeVersion.from_package(install(None))
    assert (version.version, version.git) == ("8.0.0", None)
    assert version.source_digest == CodeVersion.from_package(checkout / "stedit").source_digest


def test_installation_from_a_git_url_gives_the_commit_without_the_url(install, checkout):
    url = "https://user:password@example.com/stedit.git"
    package = install({"url": url, "vcs_info": {"vcs": "git", "commit_id": COMMIT}})
    version = CodeVersion.from_package(package)
    assert version.git == GitState(commit=COMMIT, dirty=False)
    assert "password" not in version.model_dump_json()
    assert CodeVersion.from_package(checkout / "stedit").git is None


def test_copy_has_the_commit_of_the_installed_checkout_while_their_source_is_equal(
    checkout, install
):
    commit = commit_all(checkout)
    package = install({"url": checkout.as_uri(), "dir_info": {}})
    assert CodeVersion.from_package(package).git.commit == commit
    (checkout / "stedit/new.py").touch()
    assert CodeVersion.from_package(package).git is None


def test_uploaded_working_directory_takes_its_commit_from_the_environment(checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    monkeypatch.setenv("STEDIT_GIT_COMMIT", f"{COMMIT}-dirty")
    assert CodeVersion.from_package(checkout / "stedit").git == GitState(commit=COMMIT, dirty=True)
    monkeypatch.setenv("STEDIT_GIT_COMMIT", "not a commit")
    assert CodeVersion.from_package(checkout / "stedit").git is None


def test_project_is_recorded_unless_it_is_stedits_checkout(checkout, tmp_path, monkeypatch):
    commit_all(checkout)
    version = CodeVersion.from_package(checkout / "stedit")
    monkeypatch.setattr(code_version, "get_code_version", lambda: version)
    monkeypatch.chdir(checkout)
    assert read_project_state() is None
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    commit = commit_all(tmp_path / "project")
    assert read_project_state() == GitState(commit=commit, dirty=False)
    monkeypatch.setenv("PATH", "")
    assert read_project_state() is None
