from collections import Counter
from itertools import combinations
from statistics import fmean

import pytest
from shapely import Polygon

from stedit.config.loader import get_named_styles, load_recipe
from stedit.config.schema import PromptsConfig
from stedit.data.sampler import GlobalBatchSampler
from stedit.data.synthetic.generation import generate_split_sample
from stedit.imaging.foreground import find_foreground
from stedit.imaging.instructions import compute_color_distance
from stedit.metrics.color_font import find_nearest_font, matches_color
from stedit.training.batches import read_examples
from tests.support import read_samples

NANO = load_recipe("diffste-nano")


@pytest.fixture(scope="module")
def scenes(multi_word_dataset):
    return read_samples(multi_word_dataset, "singles")


def test_scenes_have_one_to_five_disjoint_words_and_four_instruction_kinds(scenes):
    assert {len(scene.labels) for scene in scenes} == {1, 2, 3, 4, 5}
    kinds = Counter((bool(s.labels[0].color), bool(s.labels[0].font)) for s in scenes)
    assert len(kinds) == 4 and min(kinds.values()) > 30
    for scene in scenes:
        pairs = combinations((Polygon(label.polygon) for label in scene.labels), 2)
        assert not any(first.intersects(second) for first, second in pairs)


def test_neighboring_words_share_attributes_that_instruction_omits(scenes):
    fonts, matches_by_attribute = get_named_styles(NANO).fonts, {}
    for scene in (scene for scene in scenes if len(scene.labels) > 1):
        words = [(scene.source, scene.get_region(x), x.source_text) for x in scene.labels[:2]]
        colors = [find_foreground(*word[:2]).color for word in words]
        is_same_by_attribute = {"color": compute_color_distance(*colors) < 10}
        is_same_by_attribute["font"] = len({find_nearest_font(*word, fonts) for word in words}) == 1
        for attribute, is_same in is_same_by_attribute.items():
            matches_by_attribute.setdefault(
                (attribute, bool(getattr(scene.labels[0], attribute))), []
            ).append(is_same)
    for (_, is_named), matches in matches_by_attribute.items():
        assert fmean(matches) < 0.4 if is_named else fmean(matches) > 0.85


def test_color_and_font_metrics_match_only_the_labeled_values(scenes):
    words = [(s.source, s.get_region(x), x) for s in scenes for x in s.labels if x.color and x.font]
    labels, fonts = [label for *_, label in words], get_named_styles(NANO).fonts
    assert fmean(matches_color(*word, label.color) for *word, label in words) > 0.85
    assert (
        fmean(find_nearest_font(*word, x.source_text, fonts) == x.font for *word, x in words) > 0.9
    )
    shifted = zip(words, labels[7:], strict=False)
    assert fmean(matches_color(*word[:2], other.color) for word, other in shifted) < 0.1


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("plain", ""),
        ("color", " in color: {0.color}"),
        ("font", " in font: {0.font}"),
        ("both", " in color: {0.color} and font: {0.font}"),
    ],
)
def test_instructions_follow_paper_template(scenes, kind, expected):
    scene = next(scene for scene in scenes if len(scene.labels) == 1)
    edit = scene.create_edit(
        label := scene.labels[0], PromptsConfig(glyph=False, style=False, instruction=kind)
    )
    assert edit.instruction == f'Write "{label.target_text}"' + expected.format(label)


def test_held_out_strings_are_unseen_and_not_short(scenes):
    held_out = {generate_split_sample(NANO, "test", n).labels[0].target_text for n in range(64)}
    assert min(map(len, held_out)) == 4
    assert not held_out & {label.source_text for scene in scenes for label in scene.labels}


def test_instruction_omits_style_without_style_labels_and_is_empty_without_text(dataset):
    sampler, recipe = (
        GlobalBatchSampler(dataset.list_row_groups("singles"), 64, 0),
        load_recipe("diffste"),
    )
    [batch] = read_examples(sampler, range(1), range(64), recipe, "pretrain")
    prompts = [example.conditioning.text_prompt for example in batch]
    assert all(instruction == (text and f'Write "{text}"') for text, instruction in prompts)
    assert 2 <= sum(not text for text, _ in prompts) <= 20
