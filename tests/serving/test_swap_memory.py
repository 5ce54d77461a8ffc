"""Loading and swapping real models while the operating system reports little free memory."""

import asyncio
import shutil

import psutil
import pytest
import torch
from fastapi.testclient import TestClient

from stedit.config.loader import load_recipe
from stedit.errors import InputError
from stedit.estimation.memory import GIB, estimate_inference_memory
from stedit.imaging.loading import encode_png
from stedit.inference.editor import Editor, _check_device
from stedit.models.model_card import ModelCard
from stedit.runs.registry import Run
from stedit.serving.model_selection import pin_model
from tests.support import create_test_api, record_run, render_sign
from tests.untrained import write_untrained_model


def limit_host_memory(monkeypatch):
    statistics = psutil.virtual_memory()._replace(available=1 << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: statistics)


def limit_container_memory(monkeypatch):
    monkeypatch.setattr("stedit.serving.container.get_container_memory", lambda: (GIB - 1, GIB))


def test_load_checks_free_host_memory(store, monkeypatch):
    model = write_untrained_model(store / "model")
    limit_host_memory(monkeypatch)
    with pytest.raises(InputError, match=r"cpu has 0\.0 GiB free: stop"):
        Editor.load(model)


def test_gpu_cache_counts_as_free_and_allocations_do_not(monkeypatch):
    card = ModelCard.from_recipe(load_recipe("nano"), "pretrain")
    required_bytes = estimate_inference_memory(card.model_spec, card.precision, on_gpu=True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GIB // 2, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 78 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 78 * GIB - required_bytes)
    _check_device(card, "cuda")
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 77.5 * GIB)
    with pytest.raises(InputError, match=r"cuda has 1\.0 GiB free"):
        _check_device(card, "cuda")


@pytest.mark.parametrize("limit_memory", [limit_host_memory, limit_container_memory])
def test_model_swap_is_rejected_if_memory_is_insufficient(store, monkeypatch, limit_memory):
    for seed, name in enumerate(("old", "new")):
        write_untrained_model(Run.from_name(store, name).model_directory, seed)
        record_run(store, name)
    pin_model(store, "old")
    api, watcher = create_test_api(store)
    limit_memory(monkeypatch)
    pin_model(store, "new")
    asyncio.run(watcher.refresh_model())
    [problem] = watcher.problems
    assert "GiB free" in problem and "restart the server" in problem

    shutil.rmtree(
        Run.from_name(store, "old").model_directory.path
    )  # It must answer without loading again.
    image, box = render_sign()
    response = TestClient(api, base_url="http://127.0.0.1").post(
        "/v1/edit", data={"text": "a", "box": str(box)}, files={"image": encode_png(image)}
    )
    assert (response.status_code, response.headers["x-stedit-model"]) == (200, "old")
