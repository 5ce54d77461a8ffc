import shutil

import pytest
from diffusers import FluxTransformer2DModel

from stedit import Editor, InputError
from stedit.models.model_card import read_card
from stedit.runs.registry import MODEL_CARD
from stedit.storage.path import StoragePath


@pytest.fixture
def copy(models, tmp_path):
    return shutil.copytree(models["cooldown"].path, tmp_path / "moved")


def test_copied_model_loads_in_stedit_and_diffusers(copy, editor):
    assert Editor.load(copy).card == editor.card
    transformer = FluxTransformer2DModel.from_pretrained(copy, subfolder="transformer")
    assert transformer.proj_out.weight.any()


def test_corrupt_weights_are_rejected(copy):
    [weights] = copy.rglob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match="safetensors: missing or corrupt"):
        Editor.load(copy)


def test_card_path_outside_model_directory_is_rejected(copy):
    directory = StoragePath.parse(copy)
    (directory / MODEL_CARD).write_record(
        read_card(directory).model_copy(update={"files": {"../x": ""}})
    )
    with pytest.raises(InputError, match="outside the model directory"):
        Editor.load(copy)
