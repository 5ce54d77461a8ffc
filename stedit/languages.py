"""The paper's 13 languages, and detection of a text's script and language."""

from typing import Literal, NamedTuple, get_args

import regex

from stedit.errors import InputError

Script = Literal[
    "arabic", "bengali", "devanagari", "thai", "hangul", "han", "cyrillic", "other", "latin"
]
"""In order of precedence: a mixed text belongs to the first of its scripts."""
SCRIPTS: tuple[Script, ...] = get_args(Script)


class Language(NamedTuple):
    name: str
    script: Script


LANGUAGES = {
    "ar": Language("Arabic", "arabic"),
    "en": Language("English", "latin"),
    "fr": Language("French", "latin"),
    "zh": Language("Chinese", "han"),
    "de": Language("German", "latin"),
    "ko": Language("Korean", "hangul"),
    "ja": Language("Japanese", "han"),
    "it": Language("Italian", "latin"),
    "bn": Language("Bengali", "bengali"),
    "hi": Language("Hindi", "devanagari"),
    "ru": Language("Russian", "cyrillic"),
    "th": Language("Thai", "thai"),
    "sw": Language("Swahili", "latin"),
}
"""In the order of the paper's sequential study."""
TRADITIONAL_CHINESE = "zh-Hant"
UNDETERMINED = "und"

_CODE_BY_NAME = {language.name.lower(): code for code, language in LANGUAGES.items()}
_CODE_BY_NAME["bangla"] = "bn"
_DEFAULT_LANGUAGE_BY_SCRIPT = {
    language.script: code for code, language in reversed(LANGUAGES.items())
}
_KANA = r"\p{Hiragana}\p{Katakana}"
_WIDE_CHARACTER = regex.compile(rf"[\p{{Han}}\p{{Hangul}}{_KANA}]")
_SCRIPT_PATTERN_OVERRIDES = {
    "han": rf"[\p{{Han}}{_KANA}]",
    "other": r"[\p{L}--\p{Latin}--\p{Common}]",
}
_SCRIPT_REGEXES = {
    script: regex.compile(_SCRIPT_PATTERN_OVERRIDES.get(script, rf"\p{{{script}}}"), regex.VERSION1)
    for script in SCRIPTS
}


def detect_script(text: str) -> Script:
    """Return the first of `SCRIPTS` in `text`.

    Digits and symbols count as Latin, and `han` includes Japanese kana.
    """
    if text.isascii():
        return "latin"
    return next((script for script in SCRIPTS if _SCRIPT_REGEXES[script].search(text)), "latin")


def get_language_code(name: str | None) -> str | None:
    """Return the code for a `name` such as 'French', 'fr' or 'fr_CA'.

    Return None if `name` is not a language, such as 'Latin'.
    """
    base, *subtags = regex.split("[-_]", (name or "").strip().lower())
    code = _CODE_BY_NAME.get(base)
    if code is None and regex.fullmatch("[a-z]{2,3}", base):
        code = base
    if code == "zh" and {"hant", "tw", "hk"} & set(subtags):
        return TRADITIONAL_CHINESE
    return code


def parse_language(name: str | None) -> str | None:
    """Return the code for a user-supplied `name`. Raise `InputError` if it is not a language."""
    if name and get_language_code(name) is None:
        raise InputError(f"language {name!r} is not a code such as {', '.join(LANGUAGES)}")
    return get_language_code(name)


def detect_language(text: str, declared_language: str | None = None, context_text: str = "") -> str:
    """Return `declared_language` if the script of `text` allows it, else the script's default.

    `context_text` is the other text in the same image. Its kana distinguish Japanese from Chinese.
    """
    script = detect_script(text)
    code = get_language_code(declared_language)
    if code and (code not in LANGUAGES or not has_letters(text)):
        return code
    searched_text = text if code == "zh" else text + context_text
    if script == "han" and regex.search(f"[{_KANA}]", searched_text):
        return "ja"
    if code and LANGUAGES[code].script == script:
        return code
    return _DEFAULT_LANGUAGE_BY_SCRIPT.get(script, UNDETERMINED)


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def split_graphemes(text: str) -> list[str]:
    """Split `text` into grapheme clusters: characters with their accents and vowel signs."""
    return list(text) if text.isascii() else regex.findall(r"\X", text)


def compute_display_width(text: str) -> int:
    """Return the width of `text` in Latin letters, counting a CJK character as two."""
    return len(split_graphemes(text)) + len(_WIDE_CHARACTER.findall(text))


def is_stackable(text: str) -> bool:
    """Return whether `text` has CJK characters, which stay upright in a vertical line."""
    return bool(_WIDE_CHARACTER.search(text))
