import os
import sys
from functools import partial
from urllib.request import Request, urlopen

import pytest
import torch
import torch.distributed as dist
from moto.server import ThreadedMotoServer

from benchmarks import miniature
from stedit.config.loader import load_recipe
from stedit.console import log_to_console
from stedit.data.shards import Dataset
from stedit.inference.editor import Editor
from stedit.models.model_card import ModelCard
from stedit.ocr.recognizers import Recognizers
from stedit.storage.path import open_store
from stedit.training.engine import export_model
from tests import support
from tests.fixture_cache import FixtureCache


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Order the test files so that parallel workers neither wait for `models` nor end far apart.

    One file that needs `models` is first, and trains them while other workers run the files that
    do not. Files that start Ray take longest, so they precede the others.
    """
    files = {}
    for item in items:
        files.setdefault(item.path, []).append(item)

    def get_sort_key(tests):
        ray_test_count = sum(bool(test.get_closest_marker("ray")) for test in tests)
        return -ray_test_count, needs_models(tests)

    def needs_models(tests):
        return any("models" in test.fixturenames for test in tests)

    ordered = sorted(files.values(), key=get_sort_key)
    first = next(filter(needs_models, ordered), None)
    ordered.sort(key=lambda tests: tests is not first)
    items[:] = [test for tests in ordered for test in tests]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Isolate the tests from the developer's store, cluster and accounts."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("STEDIT_", "WANDB_", "AWS_", "RAY_", "XDG_", "NETRC", "HF_")):
                patch.delenv(name)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        yield


@pytest.fixture(scope="session", autouse=True)
def _console_logging():
    log_to_console()


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "store")


@pytest.fixture
def s3_environment(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def s3_bucket(monkeypatch, s3_environment):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    urlopen(Request(f"{endpoint}/moto-api/reset", method="POST")).close()
    urlopen(Request(f"{endpoint}/bucket", method="PUT")).close()
    yield "s3://bucket"
    server.stop()


@pytest.fixture(scope="session")
def process_group(tmp_path_factory):
    support.join_process_group(tmp_path_factory.mktemp("group") / "rendezvous")
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def fixture_cache(pytestconfig, tmp_path_factory):
    cache = getattr(pytestconfig, "cache", None)  # None with `-p no:cacheprovider`.
    return FixtureCache(cache.mkdir("fixtures") if cache else tmp_path_factory.mktemp("fixtures"))


@pytest.fixture(scope="session")
def dataset(fixture_cache):
    def build_fixture(directory):
        store = open_store(directory)
        support.write_dataset(store, singles=1024, pairs=2048, validation=8, test=64)

    return Dataset.from_name(
        open_store(fixture_cache.get_directory("data", build_fixture)), "small"
    )


@pytest.fixture(scope="session")
def base(fixture_cache):
    """Return the directory of a miniature FLUX-Fill model."""
    return fixture_cache.get_directory("flux", miniature.main)


@pytest.fixture(scope="session")
def inpainting(fixture_cache):
    """Return the directory of a miniature Stable Diffusion inpainting model."""
    return fixture_cache.get_directory("inpainting", partial(miniature.main, diffste=True))


@pytest.fixture(scope="session")
def multi_word_dataset(fixture_cache):
    """Return a dataset of multi-word scenes, generated with the diffste-nano recipe."""

    def build_fixture(directory):
        support.write_dataset(open_store(directory), "diffste-nano", singles=256, test=32)

    return Dataset.from_name(
        open_store(fixture_cache.get_directory("boards", build_fixture)), "small"
    )


@pytest.fixture(scope="session")
def models(process_group, dataset, fixture_cache):
    """Train a nano model briefly, and return its export directory for each phase."""

    def build_fixture(directory):
        recipe = load_recipe("nano", ["pretrain.steps=300", "cooldown.steps=400"])
        model_store = open_store(directory)
        for phase, parent in (("pretrain", None), ("cooldown", model_store / "pretrain")):
            engine = support.create_engine(recipe, parent)
            support.train_phase(engine, dataset, recipe, phase)
            export_model(engine, ModelCard.from_recipe(recipe, phase), model_store / phase)

    model_store = open_store(fixture_cache.get_directory("models", build_fixture))
    return {phase: model_store / phase for phase in ("pretrain", "cooldown")}


@pytest.fixture(scope="session")
def editor(models):
    return Editor.load(models["cooldown"])


@pytest.fixture(scope="session")
def recognizer():
    return Recognizers()
