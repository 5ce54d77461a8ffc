from dataclasses import replace

import pytest

from stedit.config.loader import load_recipe
from stedit.data.sampler import GlobalBatchSampler
from stedit.data.shards import Dataset, Manifest, serialize_sample
from stedit.errors import InputError
from stedit.evaluation.predictors import Baseline
from stedit.training.batches import read_examples
from stedit.training.loop import TrainingCallbacks, run_steps
from tests.datasets import WORDS, format_icdar_line, read_source, write_icdar_directory
from tests.support import (
    create_engine,
    evaluate_samples,
    generate_scenes,
    generate_training_batches,
)

OBJECT_REPLACEMENT = "\ufffc"
RECIPE = load_recipe("nano", ["train.batch_size=8", "train.steps=32"])


def create_samples(blank_count):
    """Return 32 samples, of which the first `blank_count` have text with no visible glyph."""
    samples = generate_scenes("singles", 32)
    for index, sample in enumerate(samples[:blank_count]):
        texts = dict.fromkeys(("source_text", "target_text"), OBJECT_REPLACEMENT)
        samples[index] = replace(sample, labels=(replace(sample.labels[0], **texts),))
    return samples


def write_rows(store, rows):
    dataset = Dataset.from_name(store, "faulty")
    splits = {"singles": [dataset.write_shard("singles", 0, rows)]}
    dataset.write_manifest(Manifest(origin={}, splits=splits))
    return dataset


def test_unusable_samples_are_replaced_counted_and_reported(process_group, store):
    rows = list(map(serialize_sample, create_samples(blank_count=1)))
    rows[1]["source"] = b"not an image"
    logs, replaced = [], []
    callbacks = TrainingCallbacks(log=logs.append, report_replaced=replaced.append)
    batches = generate_training_batches(write_rows(store, rows), RECIPE, "pretrain")
    run_steps(create_engine(RECIPE), batches, RECIPE, "pretrain", callbacks)
    epoch_count = 8
    assert sum(log.replaced_samples for log in logs) == len(replaced) == 2 * epoch_count
    reasons = dict(replaced)
    assert "no visible character" in reasons["singles/0"] and "decoded" in reasons["singles/1"]


def test_substitutes_are_independent_of_worker_count_and_resume(store):
    sampler = GlobalBatchSampler(
        write_rows(store, map(serialize_sample, create_samples(8))).list_row_groups("singles"),
        8,
        seed=0,
    )

    def read_texts(steps, batch_indices):
        batches = read_examples(sampler, steps, batch_indices, RECIPE, "pretrain")
        return [[example.conditioning.text_prompt.text for example in batch] for batch in batches]

    texts = read_texts(range(8), range(8))
    assert [batch[4:] for batch in texts[3:]] == read_texts(range(3, 8), range(4, 8))


@pytest.mark.parametrize(
    ("blank_count", "message"),
    [(12, "96 of 256 training samples"), (32, "neither can 32 randomly")],
)
def test_too_many_unusable_samples_stop_the_run(process_group, store, blank_count, message):
    dataset = write_rows(store, map(serialize_sample, create_samples(blank_count)))
    with pytest.raises(InputError, match=message):
        batches = generate_training_batches(dataset, RECIPE, "pretrain")
        run_steps(create_engine(RECIPE), batches, RECIPE, "pretrain", TrainingCallbacks())


def test_prepare_skips_label_without_visible_characters(tmp_path):
    labels = write_icdar_directory(tmp_path, 1) / "gt_img_0.txt"
    labels.write_text(format_icdar_line(OBJECT_REPLACEMENT, WORDS["Market"]))
    samples, statistics = read_source(tmp_path, "icdar15")
    assert not samples and "no visible character" in statistics.skipped[0].cause


def test_evaluation_continues_after_label_without_visible_characters():
    samples = create_samples(blank_count=1)[:2]
    assert (
        evaluate_samples(Baseline("overlay").predict, samples, protocol="reconstruct").samples == 2
    )
