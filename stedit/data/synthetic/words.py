"""Words for synthetic scenes. A word's hash decides its split, so the splits cannot overlap."""

import functools
import string
import zlib
from collections.abc import Collection
from random import Random
from statistics import mode
from typing import Literal
from unicodedata import normalize

import regex
from babel import Locale, UnknownLocaleError

from stedit.languages import compute_display_width, detect_script, has_letters, split_graphemes

WordSplit = Literal["train", "validation", "test"]
UNSEEN = "zh-unseen"
"""The pseudo-language code of words whose characters occur in no training text."""
_PUNCTUATION = "-.,:!?&'()/%$#@+*[]"
_ATTEMPTS_PER_WIDTH = 2000
_MIN_VOCABULARY_SIZE = 200
_MAX_REPLACEMENT_WIDTH = 16
_ACCENTED = "àáâäçèéêëíîïñóôöùúüßøåÉÈÄÖÜÑÇ"


def get_word_split(word: str) -> WordSplit:
    bucket = zlib.crc32(word.casefold().encode()) % 8
    if bucket == 0:
        return "test"
    return "validation" if bucket == 1 else "train"


def sample_word(
    rng: Random, split: WordSplit, max_width: int, exclude: str = "", language: str = "en"
) -> str:
    """Return a word of `split`, other than `exclude`, with a display width of at most `max_width`.

    The limit grows by one after every `_ATTEMPTS_PER_WIDTH` failed attempts.
    """
    attempt = 0
    while True:
        word = _sample_candidate(rng, split, max_width, language)
        in_split = all(get_word_split(part) == split for part in word.split())
        fits = compute_display_width(word) <= max_width + attempt // _ATTEMPTS_PER_WIDTH
        if fits and in_split and word.lower() != exclude.lower():
            return word
        attempt += 1


def sample_string(rng: Random, split: WordSplit, alphabet: str, max_length: int) -> str:
    """Return a string of `split` with up to `max_length` random characters from `alphabet`.

    Held-out strings have at least four characters, and so do most training strings.
    """
    lengths = range(1 if split == "train" else 4, max_length + 1)
    while True:
        [length] = rng.choices(lengths, [n**2 for n in lengths])
        text = "".join(rng.choices(alphabet, k=length))
        if get_word_split(text) == split:
            return text


def sample_other_word(
    rng: Random, split: WordSplit, text: str, language: str, exclude: str = ""
) -> str:
    """Return a replacement for `text` in `language` and of similar width, avoiding `exclude`."""
    if not has_letters(text):
        digit_count = min(max(len(text), 2), 12)
        while True:
            number = "".join(rng.choices(string.digits, k=digit_count))
            if number not in (text, exclude) and get_word_split(number) == split:
                return number
    words = _load_vocabulary(language)
    if len(words) < _MIN_VOCABULARY_SIZE or detect_script(words[0]) != detect_script(text):
        letters = split_graphemes(text.replace(" ", ""))  # Fall back to shuffling `text`.
        shuffled = "".join(rng.sample(letters, len(letters)))
        return shuffled if shuffled not in (text, exclude) else shuffled + letters[0]
    target_width = min(max(compute_display_width(text), 3), _MAX_REPLACEMENT_WIDTH)
    words = [sample_word(rng, split, target_width + 1, text, language) for _ in range(6)]
    return min(
        words, key=lambda word: (word == exclude, abs(compute_display_width(word) - target_width))
    )


def get_held_out_characters(seen: Collection[str], count: int = 537) -> list[str]:
    """Return `count` Chinese characters that are not in `seen`. The default is the paper's count.

    GB 2312 characters come first, because OCR can read them.
    """
    unseen = [character for character in map(chr, range(0x4E00, 0x9FA6)) if character not in seen]
    Random(0).shuffle(unseen)
    return sorted(unseen, key=lambda character: not character.encode("gb2312", "ignore"))[:count]


def _sample_candidate(rng: Random, split: WordSplit, max_width: int, language: str) -> str:
    choice = rng.random()
    if choice < 0.1 and language == "en":
        return str(rng.randrange(10, 10 ** rng.randint(2, 6)))
    if split == "train" and choice < 0.45:
        # Random strings cover the letters and symbols that are rare in real words. They cannot be
        # read reliably (l or I, O or 0), so they are used only for training.
        if language != "en":
            length = rng.randint(2, max(2, max_width))
            return "".join(rng.choices(_load_alphabet(language), k=length))
        alphabet = rng.choice(
            [string.ascii_uppercase, string.ascii_lowercase, string.ascii_letters]
        )
        extra_characters = rng.choice(["", "", string.digits, _PUNCTUATION, _ACCENTED])
        tail = rng.choices(alphabet * 2 + extra_characters, k=rng.randrange(max_width))
        return rng.choice(alphabet) + "".join(tail)
    word = rng.choice(_load_vocabulary(language))
    if split == "train" and choice < 0.6:
        word += " " + rng.choice(_load_vocabulary(language))
    return rng.choice([str.lower, str.title, str.upper])(word)


@functools.cache
def _load_vocabulary(language: str) -> list[str]:
    """Return the words in Unicode CLDR's territory, language, currency, script and month names."""
    try:
        locale = Locale.parse(language, sep="-")
    except UnknownLocaleError, ValueError:
        return []
    tables = [locale.territories, locale.languages, locale.currencies, locale.scripts]
    names = [name for table in tables for name in table.values()]
    names += locale.months["format"]["wide"].values()
    words = set(regex.findall(r"[\p{L}\p{M}\d]+", normalize("NFC", " ".join(names).lower())))
    candidates = sorted(word for word in words if 3 <= compute_display_width(word) <= 12)
    if language == "en":
        pattern = "[a-z]+"
    elif candidates and mode(map(detect_script, candidates)) == "latin":
        pattern = "[a-zß-ÿœ]+"
    else:
        pattern = r"[^\p{Latin}\d]+"
    return [word for word in candidates if regex.fullmatch(pattern, word)]


@functools.cache
def _load_alphabet(language: str) -> list[str]:
    """Return the sorted graphemes of the vocabulary of `language`."""
    return sorted(
        {letter for word in _load_vocabulary(language) for letter in split_graphemes(word)}
    )
