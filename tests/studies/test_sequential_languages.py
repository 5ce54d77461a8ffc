from functools import partial

import pytest

from stedit.config.loader import load_recipe
from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.data.synthetic.words import UNSEEN
from stedit.studies import sequential_languages
from stedit.studies.language_data import create_language_subset, group_by_language
from tests.support import generate_scenes, read_samples

ORDER = ["ar", "en", "zh"]


@pytest.fixture
def source(store):
    dataset = Dataset.from_name(store, "mixed")
    rows = {
        split: [
            serialize_sample(s)
            for n, code in enumerate(ORDER)
            for s in generate_scenes(split, 4, 4 * n, code)
        ]
        for split in ("singles", "pairs", "validation", "test")
    }
    rows["singles"][0]["labels"] += rows["singles"][4]["labels"]  # An image in two languages.
    dataset.write_manifest(
        Manifest(origin={}, splits={s: [dataset.write_shard(s, 0, r)] for s, r in rows.items()})
    )
    return dataset


@pytest.fixture
def get_language_subset(store, source):
    return partial(
        create_language_subset, group_by_language(store, source, source, load_recipe(), 6, map)
    )


def read_split_labels(dataset, split):
    return [label for sample in read_samples(dataset, split) for label in sample.labels]


def test_language_mix_trains_on_selected_languages_and_tests_on_all(source, get_language_subset):
    english, both = get_language_subset(["en"]), get_language_subset(["en", "ar"])
    assert [label.language for label in read_split_labels(english, "singles")] == ["en"] * 5
    assert {label.language for label in read_split_labels(both, "singles")} == {"ar", "en"}
    assert {label.language for label in read_split_labels(english, "test")} == {*ORDER, UNSEEN}
    assert english.compute_fingerprint("test") == both.compute_fingerprint("test")
    assert english.compute_fingerprint("validation") == source.compute_fingerprint("validation")
    assert english.directory.compute_total_size() < 5000  # Bytes: a manifest and no shards.


def test_unseen_characters_are_in_no_training_text(source, get_language_subset):
    texts = [
        x.source_text + x.target_text
        for s in ("singles", "pairs")
        for x in read_split_labels(source, s)
    ]
    unseen = [
        x.target_text
        for x in read_split_labels(get_language_subset(ORDER), "test")
        if x.language == UNSEEN
    ]
    assert len(unseen) == 6 and not set("".join(unseen)) & set("".join(texts))


@pytest.mark.parametrize(
    ("drop", "expected"),
    [(False, [["zh"], ["ar", "zh"], ORDER]), (True, [["zh"], ["ar"], ["en"]])],
)
def test_chain_rotates_language_order_and_joint_run_has_equal_steps(
    store, get_language_subset, drop, expected
):
    recipe = load_recipe("nano", ["pretrain.epochs=16"])
    study = sequential_languages.design_study(
        recipe, ORDER, get_language_subset, ["zh", "ar"], drop
    )
    chain = study.chains["zh"]
    datasets = [
        Dataset.find(store, study_run.recipe.data.dataset) for study_run in (*chain, study.joint)
    ]
    assert [dataset.manifest.origin["languages"] for dataset in datasets] == [*expected, ORDER]
    assert [study_run.parent for study_run in chain] == [None, *chain[:-1]]
    assert all(
        study_run.recipe.get_phase_config(study_run.phase) == recipe.pretrain for study_run in chain
    )
    lengths = [study_run.recipe.get_step_count(study_run.phase) for study_run in chain]
    assert lengths == [dataset.count_rows("singles") for dataset in datasets[:-1]]
    assert study.joint.recipe.get_step_count("pretrain") == sum(lengths)


def test_transfer_metrics_match_expected_values():
    accuracy = [[0.8, 0.1, 0.2], [0.9, 0.7, 0.5], [0.6, 0.75, 0.9]]
    metrics = sequential_languages.compute_transfer_metrics(accuracy, joint=[1, 1, None])
    assert metrics["forgetting"] == pytest.approx([0.3, -0.05, None])
    assert metrics["backward_transfer"] == pytest.approx([-0.2, 0.05, None])
    assert metrics["forward_transfer"] == pytest.approx([None, None, 0.3])
    assert metrics["before"] == [None, 0.1, 0.5]
