import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from stedit import InputError
from stedit.imaging.fonts import resolve_font_path
from stedit.inference.text_search import TextLocator
from tests.datasets import SAMPLES, needs_samples


def render_page(*lines, font="DejaVuSans"):
    image, loaded_font = (
        Image.new("RGB", (700, 300), "white"),
        ImageFont.truetype(resolve_font_path(font), 40),
    )
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((30, 30 + 90 * index), line, "black", loaded_font)
    return image, loaded_font


@pytest.fixture(scope="module")
def locator():
    return TextLocator(
        render_page("Sale today, only 4.99", "Café SALE of the year", "Wholesale Sale")[0]
    )


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("Sale", ["Sale", "Sale"]),
        ("sale", ["Sale", "SALE", "Sale"]),
        ("cafe", ["Café"]),
        ("today", ["today"]),
        ("of  the", ["of the"]),
        ("4.99", ["4.99"]),
    ],
)
def test_whole_words_match(locator, query, expected):
    assert [word.text for word in locator.find_matches(query)] == expected


@pytest.mark.parametrize("query", ["Whole", "99", "4.98", "Wholesome", "Wholesaler"])
def test_partial_and_near_matches_raise_with_detected_words(locator, query):
    with pytest.raises(InputError, match=r"Detected words.*'Wholesale'"):
        locator.find_matches(query)


@pytest.mark.parametrize(
    ("words", "font"),
    [
        (["quick ", "brown", " fox"], "DejaVuSans"),
        (["欢迎", "光临", "本店"], "NotoSansCJK-Regular"),
        (["Свежий ", "хлеб", " сегодня"], "DejaVuSans"),
    ],
)
def test_word_bounds_within_line_are_accurate(words, font):
    image, loaded_font = render_page("".join(words), font=font)
    [word] = TextLocator(image).find_matches(words[1])
    expected_edges = [30 + loaded_font.getlength("".join(words[:count])) for count in (1, 2)]
    assert np.abs(np.subtract(word.oriented.region.bounds[::2], expected_edges)).max() < 12


@needs_samples
def test_word_in_real_image_is_found_and_edited(editor):
    result = editor.edit(SAMPLES / "icdar15/img_8.jpg", "ASK", find="pay", read=True)
    assert [(edit["found"], edit["read"]) for edit in result.edits] == [("PAY", "ASK")]
