"""End-to-end test of the `deploy` command against a `stedit serve` process."""

import pytest

from benchmarks.server import start_server
from stedit.imaging.loading import encode_png
from tests.support import create_finished_run, render_sign, run_command

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_deploy_pins_and_unpins_the_model_of_a_running_server(store, models, capfd):
    create_finished_run(store, "first", models["pretrain"], 0.5)
    create_finished_run(store, "better", models["cooldown"], 0.9, day=1)
    image, box = render_sign()
    with start_server(store, "--replicas=1") as server:

        def wait_for_edit(model_name):
            server.wait_until(lambda: server.get_route("/v1/model").json()["name"] == model_name)
            response = server.post_edit(encode_png(image), text="Quiet", box=str(box))
            assert response.ok and response.headers["X-Stedit-Model"] == model_name
            return response.content

        original_edit = wait_for_edit("better")
        change = run_command(capfd, "deploy", "first", f"--store={store}")
        assert change == {"model": "first", "pinned": True, "before": "best"}
        assert wait_for_edit("first") != original_edit

        change = run_command(capfd, "deploy", change["before"], f"--store={store}")
        assert change == {"model": "better", "pinned": False, "before": "first"}
        assert wait_for_edit("better") == original_edit
