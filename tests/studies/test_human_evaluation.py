"""Tests of the rating page in Chromium, and of vote counting."""

import json
import shutil
from base64 import b64encode

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from stedit.errors import InputError
from stedit.imaging.loading import encode_png
from stedit.runs.results import ExampleEdit
from stedit.studies.human_evaluation import count_votes, publish_rating

DARK, LIGHT = (encode_png(np.full((8, 24, 3), level, np.uint8)) for level in (0, 255))
PAIR = [
    ExampleEdit(before=DARK, after=x, truth=DARK, wanted="<b>", read=None) for x in (DARK, LIGHT)
]


@pytest.fixture
def rating(store):
    return publish_rating(store, ("night", "day"), {"replace": [PAIR] * 4, "restyle": [PAIR] * 4})


def test_blind_votes_are_attributed_to_correct_system(rating, store, tmp_path):
    (file := tmp_path / "page.html").write_bytes(rating[1])
    assert b"night" not in rating[1]
    # By question: always the first system, always the second, always the left, and undecided.
    choices = [DARK] * 4 + [LIGHT] * 4 + ["ArrowLeft"] * 4 + ["ArrowDown"] * 2
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        (page := browser.new_page()).goto(file.as_uri())
        assert page.locator("section:visible bdi").inner_text() == "<b>"
        page.keyboard.press("ArrowDown")
        page.click("#back")
        for index, choice in enumerate(choices):
            if index == 6:
                page.reload()
            if isinstance(choice, str):
                page.keyboard.press(choice)
            else:
                left = page.locator("section:visible [alt=left]").get_attribute("src")
                page.click(f"[value={'left' if b64encode(choice).decode() in left else 'right'}]")
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(votes := tmp_path / "votes.json")
    assert [row[:5] for row in count_votes(store, [votes, votes]).rows] == [
        ["correct", 4, 0, 0, 100],
        ["natural", 0, 4, 0, -100],
        ["font", 2, 2, 0, 0],
        ["colour", 0, 0, 2, 0],
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"votes": ["left"]}, "does not have the 16 entries"),
        ({"rating": "rating-00"}, "has no rating-00"),
        ({"rating": "../runs"}, "not a valid vote file"),
    ],
)
def test_invalid_vote_files_are_rejected(rating, store, tmp_path, change, cause):
    votes = {"rating": rating[0], "rater": "a", "votes": ["tie"] * 16} | change
    (file := tmp_path / "votes.json").write_text(json.dumps(votes))
    with pytest.raises(InputError, match=cause):
        count_votes(store, [file])
