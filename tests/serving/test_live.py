import asyncio
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from stedit.errors import InputError
from stedit.imaging.loading import encode_png
from stedit.models.model_card import read_card
from stedit.runs.best import BestRecord, write_best_record
from stedit.runs.registry import Run
from stedit.serving.model_selection import pin_model
from tests.support import create_finished_run, create_test_api, render_sign


@pytest.fixture
def answering(store, models):
    """Return a function that refreshes the model, then returns its name and any problems."""
    create_finished_run(store, "first", models["pretrain"], 0.5)
    api, watcher = create_test_api(store)
    client, (image, box) = TestClient(api, base_url="http://127.0.0.1"), render_sign()

    def get_served_model():
        asyncio.run(watcher.refresh_model())
        response = client.post(
            "/v1/edit", data={"text": "a", "box": str(box)}, files={"image": encode_png(image)}
        )
        return response.headers["x-stedit-model"], *client.get("/v1/model").json()["problems"]

    return get_served_model


def corrupt_weights(run):
    weights = max(read_card(run.model_directory).files, key=len)
    Path(run.model_directory.path, weights).write_bytes(b"cut")


def test_better_model_is_served_and_rollback_persists(store, models, answering):
    create_finished_run(store, "worse", models["cooldown"], 0.2, day=1)
    assert answering() == ("first",)
    create_finished_run(store, "better", models["cooldown"], 0.9, day=2)
    assert answering() == ("better",)
    assert pin_model(store, "first") == "best"
    create_finished_run(store, "best-yet", models["cooldown"], 0.99, day=3)
    assert answering() == ("first",)
    assert pin_model(store, "best") == "first"
    assert answering() == ("best-yet",)


def test_model_that_fails_to_load_does_not_replace_current(store, models, answering):
    corrupt_weights(create_finished_run(store, "broken", models["cooldown"], 0.9, day=1))
    name, problem = answering()
    assert name == "first" and "broken failed to load" in problem and "corrupt" in problem
    assert create_test_api(store)[1].current.name == "first"


def test_corrupt_pinned_model_falls_back_to_previous(store, models, answering):
    pinned = create_finished_run(store, "pinned", models["cooldown"], 0.1, day=1)
    pin_model(store, "pinned")
    corrupt_weights(pinned)
    assert answering()[0] == "first" == create_test_api(store)[1].current.name


def test_server_follows_the_stored_best_also_after_a_restart(store, models, answering):
    record = BestRecord(models=()).with_best(Run.from_name(store, "first"))
    write_best_record(store, record)
    trial = create_finished_run(
        store, "trial", models["cooldown"], 1.0, day=1, validation_set="tiny"
    )
    assert answering() == ("first",) and create_test_api(store)[1].current.name == "first"
    write_best_record(store, record.with_best(trial))
    assert answering() == ("trial",)


def test_corrupt_deployment_record_does_not_change_served_model(store, answering):
    (store / "deployed.json").write_bytes(b"{")
    name, problem = answering()
    assert name == "first" and "deployed.json" in problem


def test_an_empty_store_is_refused(store):
    with pytest.raises(InputError, match="quickstart"):
        create_test_api(store)
