"""Tests of the public names that `stedit` exports."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import stedit

API_PAGE = Path(__file__).parents[2] / "docs/api.md"


def test_import_loads_no_heavy_modules_and_changes_no_environment_variable():
    code = (
        "import os, sys; before = dict(os.environ); import stedit;"
        "print(before == os.environ, {'torch', 'ray', 'numpy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env={}, text=True)
    assert output == "True set()\n"


@pytest.mark.parametrize("name", stedit.__all__)
def test_public_name_is_documented(name):
    assert getattr(stedit, name).__doc__
    assert f"`{name}" in API_PAGE.read_text()


def test_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", stedit.__version__)


def test_overrides_may_be_a_mapping_or_strings(store):
    nested, flat, strings = {"train": {"steps": 7}}, {"train.steps": 7}, ["train.steps=7"]
    for overrides in (nested, flat, strings):
        estimate = stedit.estimate_resources(overrides=overrides, store=store)
        assert estimate.phases["pretrain"].steps == 7


def test_bad_input_raises_and_does_not_exit(store):
    with pytest.raises(stedit.InputError, match="did you mean"):
        stedit.run_pretraining(overrides={"train.step": 1}, store=store)
    with pytest.raises(TypeError, match="datset"):
        stedit.evaluate_model("copy", datset="photos", store=store)


def test_messages_use_the_logging_module(store, caplog):
    (store / "runs/broken/run.json").write_bytes(b"")
    assert list(stedit.list_runs(store=store).unreadable) == ["broken"]
    assert [(record.name, record.levelname) for record in caplog.records] == [("stedit", "WARNING")]
