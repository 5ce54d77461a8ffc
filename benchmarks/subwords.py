"""Learns byte-pair subwords from synthetic instructions, as `diffste-nano`'s were made.

python -m benchmarks.subwords FILE
"""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from string import ascii_uppercase

import typer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from stedit.config.loader import load_recipe
from stedit.data.synthetic.words import sample_string, sample_word
from stedit.imaging.instructions import format_instruction, load_xkcd_colors
from stedit.models.diffste.spec import SUBWORD_VOCAB_SIZE


def generate_instructions() -> Iterator[str]:
    rng = Random(0)
    colors = list(load_xkcd_colors())
    recipes = (load_recipe(name).data.words for name in ("diffste", "diffste-nano"))
    fonts = [font for words in recipes if words for font in words.looks.fonts]
    for _ in range(20_000):
        texts = sample_word(rng, "train", 12), sample_string(rng, "train", ascii_uppercase, 6)
        yield format_instruction(rng.choice(texts), rng.choice(colors), rng.choice(fonts))


def main(file: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Whitespace(), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=SUBWORD_VOCAB_SIZE,
        special_tokens=["<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(generate_instructions(), trainer)
    tokenizer.save(str(file), pretty=False)


if __name__ == "__main__":
    typer.run(main)
