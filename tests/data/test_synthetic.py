import numpy as np

from stedit.imaging.region import Box
from stedit.imaging.window import get_image_size
from tests.support import generate_scenes


def collect_words(*splits):
    labels = [sample.labels[0] for split in splits for sample in generate_scenes(split, 400)]
    return {text.casefold() for x in labels for text in (x.source_text, x.target_text)} - {""}


def test_splits_share_no_word_even_within_phrases():
    train = {word for text in collect_words("singles", "pairs") for word in text.split()}
    validation, test = collect_words("validation"), collect_words("test")
    assert min(map(len, (train, validation, test))) > 100
    assert not (train & validation or train & test or validation & test)


def test_sample_depends_only_on_its_index():
    first, regenerated = generate_scenes("pairs", 3)[2], generate_scenes("pairs", 1, first=2)[0]
    assert np.array_equal(first.source, regenerated.source) and np.array_equal(
        first.target, regenerated.target
    )


def test_pairs_replace_insert_and_erase_inside_the_region_only():
    kinds = set()
    for pair in generate_scenes("pairs", 150):
        [label] = pair.labels
        inside = pair.create_edit(label).region.crop_mask(Box(0, 0, *get_image_size(pair.source)))
        changed = (pair.source != pair.target).any(2)
        assert changed.any() and not changed[~inside].any()
        kinds.add((bool(label.source_text), bool(label.target_text), pair.style is not None))
    replace, replace_with_reference = (True, True, False), (True, True, True)
    insert, erase = (False, True, True), (True, False, False)
    assert kinds >= {replace, replace_with_reference, insert, erase}
