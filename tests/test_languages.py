import pytest

from stedit.languages import detect_language, detect_script


@pytest.mark.parametrize(
    ("text", "stated", "beside", "language"),
    [
        ("Gare", "French", "", "fr"),
        ("Duka", "sw_KE", "", "sw"),
        ("Salida", "es", "", "es"),
        ("EXIT", "Arabic", "", "en"),
        ("EXIT", "Latin", "", "en"),
        ("2024", "ko", "", "ko"),
        ("مخرج", "en", "", "ar"),
        ("商店", None, "", "zh"),
        ("商店", "zh-TW", "", "zh-Hant"),
        ("商店", "ko", "以外の", "ja"),
        ("商店", "Chinese", "以外の", "zh"),
        ("தமிழ்", None, "", "und"),
    ],
)
def test_language_uses_label_unless_script_contradicts_it(text, stated, beside, language):
    assert detect_language(text, stated, beside) == language


def test_mixed_text_is_assigned_its_non_latin_script():
    texts = ["Café №5", "AB型", "서울 Station", "ТЦ Mall", "Αθήνα"]
    assert list(map(detect_script, texts)) == ["latin", "han", "hangul", "cyrillic", "other"]
