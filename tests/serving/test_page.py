"""Tests of the web page in Chromium."""

import shutil
import socket
from threading import Thread

import numpy as np
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from stedit.imaging.loading import encode_png
from stedit.storage.path import open_store
from tests.support import create_finished_run, create_test_api, render_sign

IMAGE, BOX = render_sign()
FILE = {"name": "shop.png", "mimeType": "image/png", "buffer": encode_png(IMAGE)}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    store = open_store(tmp_path_factory.mktemp("page"))
    create_finished_run(store, "small", models["cooldown"], 0.9)
    server = uvicorn.Server(uvicorn.Config(create_test_api(store, "secret")[0], log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := Thread(target=server.run, args=([listener],))).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def page(url):
    chromium = shutil.which("chromium")
    assert chromium, "`make browser` installs Chromium"
    loopback_only_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[loopback_only_flag])
        page, request_urls, errors = browser.new_page(), [], []
        page.on("request", lambda request: request_urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        page.get_by_label("token").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("small")
        yield page
        assert all(address.startswith(url) for address in request_urls) and not errors


def download_image(page, trigger):
    with page.expect_download() as download:
        trigger()
    assert download.value.suggested_filename == "shop-edited.png"
    return np.asarray(Image.open(download.value.path()))


def test_word_is_edited_with_keyboard_only(page, editor):
    def tab_to(name):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return
        raise AssertionError(f"Tab never reaches {name}")

    page.get_by_label("Photo", exact=True).last.set_input_files(FILE)
    expect(page.get_by_role("button", name="Market")).to_be_visible()
    tab_to("Market")
    page.keyboard.press("Enter")
    page.keyboard.type("Harbor\n")
    expect(page.get_by_role("status")).to_contain_text("reads “Harbor”")
    page.get_by_role("slider").press("End")
    assert "100%" in page.locator("#after").evaluate("image => image.style.clipPath")
    tab_to("Download")
    saved = download_image(page, lambda: page.keyboard.press("Enter"))
    polygon = page.locator("#chosen").get_attribute("points")
    assert np.array_equal(saved, editor.edit(IMAGE, "Harbor", polygon=polygon))


def test_dropped_image_is_edited_in_dragged_box(page, editor):
    dropped = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "shop.png"));
            return transfer;
        }""",
        list(FILE["buffer"]),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.get_by_role("button", name="Market")).to_be_visible()
    image_bounds = page.locator("#before").bounding_box()
    start, end = np.reshape(BOX, (2, 2)) * image_bounds["width"] / IMAGE.shape[1] + [
        image_bounds["x"],
        image_bounds["y"],
    ]
    page.mouse.click(*(start + end) / 2)
    expect(page.get_by_label("New text")).to_have_value("Market")
    page.mouse.move(*end)
    page.mouse.down()
    page.mouse.move(*start, steps=3)
    page.mouse.up()
    page.get_by_label("New text").fill("<b>Hi</b>")
    page.get_by_role("button", name="Edit", exact=True).click()
    saved = download_image(page, page.get_by_role("link", name="Download").click)
    assert np.array_equal(saved, editor.edit(IMAGE, "<b>Hi</b>", box=BOX))
    assert page.locator("b").count() == 0

    page.get_by_label("Or type a box").fill("900, 0, 990, 30")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("covers no pixel")
