from shutil import copytree

import pytest

from benchmarks import miniature
from stedit.config.loader import load_recipe
from stedit.data.sampler import derive_data_seed
from stedit.errors import InputError
from stedit.models.model_card import ModelCard, publish_model, read_card, read_files
from stedit.runs.checkpoints import Checkpoint, RankManifest, Sharding
from stedit.training.data_checks import find_unused_data_keys
from stedit.training.resolution import resolve_cooldown_spec, resolve_pretrain_spec
from stedit.training.run_identity import get_study_settings
from tests.support import load_small_recipe, write_dataset


@pytest.fixture
def pretrained(store, dataset):
    def create_run(name, *overrides):
        spec = resolve_pretrain_spec(store, load_recipe("nano", overrides), name)
        spec.run.save_record(spec.build_record(dataset, dataset))
        files = [("weights", name.encode())]
        publish_model(
            files, ModelCard.from_recipe(spec.recipe, "pretrain"), spec.run.model_directory
        )
        return spec.run

    return create_run


def test_default_name_depends_only_on_settings_that_affect_weights(store):
    def get_run_name(*overrides):
        return resolve_pretrain_spec(store, load_recipe("nano", overrides), None).run.name

    assert get_run_name() == get_run_name(
        "train.workers=2", "train.zero_stage=3", "cooldown.steps=9"
    )
    assert (
        len(
            {
                get_run_name(),
                get_run_name("seed=1"),
                get_run_name("train.steps=9"),
                get_run_name("data.singles=9"),
            }
        )
        == 4
    )


@pytest.mark.parametrize(
    "override",
    [
        *("sampler.steps=4", "data.test=7", "data.validation=7", "data.pairs=7"),
        *("train.device=cuda", "pretrain.objective.path_noise=0.5"),
    ],
)
def test_setting_that_does_not_affect_weights_resolves_to_same_run(store, pretrained, override):
    changed = load_recipe("nano", [override])
    default_run = resolve_pretrain_spec(store, load_recipe(), None).run
    assert resolve_pretrain_spec(store, changed, None).run == default_run
    assert pretrained("mine") == resolve_pretrain_spec(store, changed, "mine").run


def test_sampler_override_creates_variant_without_modifying_model(store, pretrained):
    run = pretrained("mine")
    variant = resolve_pretrain_spec(
        store, load_recipe("nano", ["sampler.steps=4"]), "mine"
    ).get_model()
    assert [read_card(model).sampler.steps for model in (run.model_directory, variant)] == [2, 4]
    assert dict(read_files(variant)) == dict(read_files(run.model_directory))
    assert resolve_cooldown_spec(store, None, [], None, str(variant)).recipe.sampler.steps == 4


def test_only_the_training_guidance_identifies_a_run(store, base):
    def get_run(name, *overrides):
        return resolve_pretrain_spec(store, load_small_recipe(name, base, *overrides), None).run

    assert get_run("lora") == get_run("lora", "model.guidance=5")
    assert get_run("lora") != get_run("lora", "model.training_guidance=30")
    assert get_run("paper") == get_run("paper", "model.training_guidance=30")
    assert get_run("paper") != get_run("paper", "model.guidance=5")


def test_each_run_in_lineage_has_distinct_data_seed(store, pretrained, dataset):
    parent, seeds = pretrained("root"), {0}
    for name in ("child", "grandchild"):
        spec = resolve_cooldown_spec(store, None, [], name, parent.name)
        spec.run.save_record(record := spec.build_record(dataset, dataset))
        publish_model(
            [("weights", name.encode())], spec.get_or_create_card(), spec.run.model_directory
        )
        seeds.add(derive_data_seed(record.recipe.seed, record.generation))
        parent = spec.run
    assert len(seeds) == 3


def test_cooldown_refuses_an_unfinished_latest_pretraining(store, pretrained):
    pretrained("old")
    pretrained("new", "seed=1").model_directory.delete()
    with pytest.raises(InputError, match=r"new, has not finished.*--model old"):
        resolve_cooldown_spec(store, None, [], None, None)


def test_unreadable_run_does_not_block_cooldown(store, pretrained):
    intact = pretrained("intact")
    (store / "runs/broken/run.json").write_bytes(b"")
    assert resolve_cooldown_spec(store, None, [], None, None).parent == intact.model_directory


def test_changed_training_data_under_same_name_creates_new_run(store, monkeypatch):
    def get_run_name(dataset):
        return resolve_pretrain_spec(
            store, load_recipe("nano", [f"data.dataset={dataset}"]), None
        ).run.name

    names = {get_run_name("synthetic")}
    monkeypatch.setattr("stedit.training.run_identity.GENERATOR_VERSION", -1)
    names.add(get_run_name("synthetic"))
    for singles, others in ((1, 1), (2, 1), (2, 2)):
        write_dataset(store, singles=singles, pairs=others, validation=others, test=others)
        names.add(get_run_name("small"))
    assert len(names) == 4


def test_reused_name_lists_the_differences(store, pretrained):
    pretrained("mine")
    with pytest.raises(InputError, match="seed: 0 → 1"):
        resolve_pretrain_spec(store, load_recipe("nano", ["seed=1"]), "mine")
    with pytest.raises(InputError, match="is a pretrain run"):
        resolve_cooldown_spec(store, None, [], "mine", None)


def test_8_bit_optimizer_rejects_worker_count_change_and_suggests_fresh_optimizer(store, dataset):
    recipe = load_recipe("nano", ["train.optimizer=adamw8bit"])
    spec = resolve_pretrain_spec(store, recipe, "mine")
    spec.run.save_record(spec.build_record(dataset, dataset))
    manifest = RankManifest(sharding=Sharding.from_config(recipe.train), group_size=1, files={})
    Checkpoint.from_step(spec.run.checkpoint_directory, 5, "a").write_manifest(manifest, 0)
    spec.check_resumable()
    two_worker_recipe = load_recipe(recipe, ["train.workers=2"])
    with pytest.raises(InputError, match=r"workers: 1 → 2.*--fresh-optimizer"):
        resolve_pretrain_spec(store, two_worker_recipe, "mine")
    assert (
        resolve_pretrain_spec(store, two_worker_recipe, "mine", fresh_optimizer=True).run
        == spec.run
    )


def test_a_run_does_not_resume_on_other_base_weights(store, base, tmp_path):
    spec = resolve_pretrain_spec(
        store, load_small_recipe("lora", copytree(base, tmp_path / "base")), None
    )
    assert spec.get_or_create_card() == spec.get_or_create_card()
    miniature.create_random_pipeline(seed=1).save_pretrained(
        tmp_path / "base", max_shard_size="100KB"
    )
    with pytest.raises(InputError, match="different weights"):
        spec.get_or_create_card()


def test_cooldown_continues_the_latest_pretraining_with_its_recipe(store, pretrained):
    pretrained("old")
    new = pretrained("new", "model.heads=2", "train.steps=5")
    spec = resolve_cooldown_spec(store, None, [], None, None)
    assert (spec.parent, spec.recipe.model.heads) == (new.model_directory, 2)
    assert spec.recipe.get_step_count("cooldown") == load_recipe().cooldown.steps


def test_resumed_cooldown_uses_its_original_parent(store, pretrained, dataset):
    old = pretrained("old")
    spec = resolve_cooldown_spec(store, None, [], "cool", None)
    spec.run.save_record(spec.build_record(dataset, dataset))
    pretrained("new")
    assert resolve_cooldown_spec(store, None, [], "cool", None).parent == old.model_directory


def test_cooldown_requires_compatible_pretrained_model(store, pretrained):
    with pytest.raises(InputError, match="stedit pretrain"):
        resolve_cooldown_spec(store, None, [], None, None)
    pretrained("mine")
    with pytest.raises(InputError, match="layout: channel → canvas"):
        resolve_cooldown_spec(store, None, ["inputs.layout=canvas"], None, None)


def test_cooldown_does_not_start_from_a_sampling_sweeps_copy(store, pretrained):
    old, latest = pretrained("old"), pretrained("latest", "seed=1")
    copy = pretrained("sampling-copy")
    copy.save_record(
        copy.read_record().model_copy(update={"sampled_from": old.model_directory.uri})
    )
    assert resolve_cooldown_spec(store, None, [], None, None).parent == latest.model_directory


def test_study_settings_omit_a_training_guidance_equal_to_the_sampling_guidance(store, base):
    recipe = load_small_recipe("lora", base)
    assert get_study_settings(store, recipe)["model"]["training_guidance"] == 1
    recipe = load_small_recipe("lora", base, "model.training_guidance=30")
    assert "training_guidance" not in get_study_settings(store, recipe)["model"]


def test_restyle_colors_can_be_overridden_on_a_prepared_dataset():
    keys = ["data.words.looks.colors", "data.words.longest"]
    assert find_unused_data_keys(load_recipe("diffste-nano"), keys, is_training=False) == keys[1:]
