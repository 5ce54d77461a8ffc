import json
import shutil

import huggingface_hub
import pytest

import stedit
from stedit import Editor, InputError
from stedit.config.loader import load_recipe
from stedit.imaging.fonts import resolve_font_path
from stedit.models.factory import create_initial_weights, load_denoiser
from stedit.models.model_card import ModelCard, copy_model, publish_model, read_card, read_files
from stedit.runs.registry import MODEL_CARD, RunStep
from stedit.runs.results import Evaluation
from stedit.storage.path import StoragePath
from tests.stores import add_run, read_tree
from tests.support import create_evaluation_result, load_small_recipe, render_sign, run_command
from tests.untrained import write_untrained_model

RECIPE = load_recipe("nano", ["sampler.steps=1", "extra.token=secret", "extra.path=/home/me"])


@pytest.fixture
def run(store):
    other_sampling = create_evaluation_result(0.1).model_copy(update={"sampling": {"steps": 9}})
    results = create_evaluation_result(0.9), create_evaluation_result(0.8, split="test")
    run = add_run(store, "run", *results, other_sampling, recipe=RECIPE, parent="/home/me/a/model")
    run.model_directory.delete()
    write_untrained_model(run.model_directory)
    return run


def get_edit_bytes(model, **options):
    image, box = render_sign()
    return Editor.load(model, **options).edit(image, "Quiet", box=box).tobytes()


def read_metadata(export):
    return huggingface_hub.ModelCard(export.card.read_bytes().decode()).data


def read_accuracies(export):
    results = read_metadata(export).eval_results
    return {
        entry.dataset_split: entry.metric_value
        for entry in results
        if entry.metric_type == "accuracy"
    }


def assert_no_file_contains(directory, *texts):
    for name, data in read_tree(directory).items():
        assert not [text for text in texts if str(text).encode() in data], name


@pytest.mark.parametrize("location", ["directory", "s3"])
def test_export_edits_like_its_run_and_has_its_scores(store, run, location, request, tmp_path):
    root = request.getfixturevalue("s3_bucket") if location == "s3" else tmp_path
    export = stedit.export_model("best", f"{root}/export", store=store)
    assert get_edit_bytes(str(export.model)) == get_edit_bytes("run", store=store)
    assert read_accuracies(export) == {"validation": 0.9, "test": 0.8}
    metadata = read_metadata(export)
    assert (metadata.model_name, metadata.base_model, metadata.license) == ("run", None, None)
    assert export.size_bytes == export.model.compute_total_size()
    assert_no_file_contains(export.model, tmp_path, "/home/me", "secret")


def test_step_is_exported_with_its_own_scores(store, run, tmp_path):
    run_step = RunStep.from_run(run, 5)
    write_untrained_model(run_step.model_directory, seed=1)
    run_step.save_evaluation(Evaluation(scores=create_evaluation_result(0.3), examples=[]))
    export = stedit.export_model("run@5", tmp_path / "export", store=store)
    assert export.name == "run@5" and read_accuracies(export) == {"validation": 0.3}
    assert read_card(export.model) == read_card(run_step.model_directory)
    assert b"| steps | 5 of 600 |" in export.card.read_bytes()


def test_interrupted_export_is_completed_beside_hidden_files(store, run, tmp_path, capfd):
    directory = StoragePath.parse(tmp_path / "export")
    (directory / ".git/HEAD").write_bytes(b"main")
    result = run_command(capfd, "export", "run", directory, f"--store={store}")
    files = read_tree(directory)
    assert run_command(capfd, "export", "run", directory, f"--store={store}") == result
    for name in (MODEL_CARD, "README.md", "transformer/config.json"):
        (directory / name).delete()
    run_command(capfd, "export", "run", directory, f"--store={store}")
    assert read_tree(directory) == files and files[".git/HEAD"] == b"main"


@pytest.mark.parametrize("name", ["README.md", "notes.txt", "transformer", "transformer/other"])
def test_other_content_is_never_overwritten(store, run, tmp_path, name):
    directory = StoragePath.parse(tmp_path / "export")
    (directory / name).write_bytes(b"mine")
    with pytest.raises(InputError, match=rf"has other content \({name}\)"):
        stedit.export_model("run", str(directory), store=store)
    with pytest.raises(InputError, match="is a file"):
        stedit.export_model("run", str(directory / name), store=store)
    assert read_tree(directory) == {name: b"mine"}


def test_corrupt_model_gives_no_loadable_export(store, run, tmp_path):
    (run.model_directory / "transformer/diffusion_pytorch_model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="checksum"):
        stedit.export_model("run", tmp_path / "export", store=store)
    assert not (tmp_path / "export" / MODEL_CARD).exists()
    with pytest.raises(InputError, match="expected s3://BUCKET"):
        stedit.export_model("run", "s3://", store=store)
    with pytest.raises(InputError, match="from scratch"):
        stedit.export_model("run", tmp_path / "export", base="owner/name", store=store)


def test_font_path_becomes_the_fonts_name(store, run, tmp_path):
    card = read_card(run.model_directory)
    font_file = str(resolve_font_path("DejaVuSans"))
    inputs = card.inputs.model_copy(update={"glyph_font": font_file})
    source = StoragePath.parse(tmp_path / "source")
    copy_model(run.model_directory, card.model_copy(update={"inputs": inputs}), source)
    export = stedit.export_model(source, tmp_path / "export", store=store)
    assert read_card(export.model) == card and b"`DejaVuSans`" in export.card.read_bytes()


def test_local_base_is_named_without_its_path_and_gives_its_license(store, base, tmp_path):
    local_base = shutil.copytree(base, tmp_path / "private/my-fill")
    (local_base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    recipe = load_small_recipe("fast", local_base, "sampler.steps=1", "inputs.view=window")
    card = ModelCard.from_recipe(recipe, "pretrain")
    weights = create_initial_weights(card.model_spec, 0)
    denoiser = load_denoiser(card.model_spec, weights, "cpu", card.precision)
    tensors = ((name, tensor.detach()) for name, tensor in denoiser.get_stored_parameters().items())
    source = StoragePath.parse(tmp_path / "source")
    publish_model(denoiser.serialize_files(tensors), card, source)

    export = stedit.export_model(source, tmp_path / "export", store=store)
    assert (export.base, export.license) == ("my-fill", "apache-2.0")
    assert read_metadata(export).base_model is None
    assert_no_file_contains(export.model, tmp_path)
    with pytest.raises(InputError, match=r"my-fill: no such directory.*--base"):
        Editor.load(export.model, device="cpu")
    assert get_edit_bytes(export.model, base=local_base, device="cpu") == get_edit_bytes(
        source, device="cpu"
    )

    (local_base / "README.md").unlink()
    hub_name = load_recipe("paper").model.base
    export = stedit.export_model(source, tmp_path / "public", base=hub_name, store=store)
    metadata = read_metadata(export)
    assert metadata.base_model == read_card(export.model).model.base == hub_name
    assert (metadata.license, metadata.license_name) == ("other", export.license)
    assert "non-commercial" in export.license
    with pytest.raises(InputError, match="must be a hub name"):
        stedit.export_model(source, tmp_path / "other", base=str(local_base), store=store)


def test_run_is_recognized_through_a_link_or_a_parent_directory(store, run, tmp_path):
    (tmp_path / "link").symlink_to(store.path)
    for index, root in enumerate([tmp_path / "link", f"{store}/runs/../../store"]):
        export = stedit.export_model(f"{root}/runs/run", tmp_path / str(index), store=store)
        assert export.name == "run"


def test_export_drops_the_path_that_diffusers_records(store, run, tmp_path):
    config_file = run.model_directory / "transformer/config.json"
    config = json.loads(config_file.read_bytes()) | {"_name_or_path": "/home/me/base"}
    files = dict(read_files(run.model_directory))
    files["transformer/config.json"] = json.dumps(config).encode()
    publish_model(files.items(), read_card(run.model_directory), run.model_directory)
    for _ in range(2):
        export = stedit.export_model("run", tmp_path / "export", store=store)
    assert_no_file_contains(export.model, "/home/me")
    assert get_edit_bytes(str(export.model)) == get_edit_bytes("run", store=store)
