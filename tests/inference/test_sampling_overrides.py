import numpy as np
import pytest
from PIL import Image

from stedit import Editor, InputError
from stedit.inference.sampling_overrides import override_sampling
from stedit.models.model_card import ModelCard
from tests.support import load_small_recipe, render_sign, run_command


@pytest.mark.parametrize("option", [{"steps": 1}, {"guidance": 3}])
def test_option_changes_the_image_equally_in_python_and_cli(
    models, editor, option, tmp_path, capfd
):
    image, box = render_sign()
    edited = Editor.load(models["cooldown"], **option).edit(image, "Harbor", box=box)
    assert not np.array_equal(edited, editor.edit(image, "Harbor", box=box))

    source, output = tmp_path / "source.png", tmp_path / "edited.png"
    Image.fromarray(image).save(source)
    arguments = [f"--{name}={value}" for name, value in option.items()]
    arguments += ["--text=Harbor", f"--box={','.join(map(str, box))}", f"--out={output}"]
    run_command(capfd, "edit", source, f"--model={models['cooldown']}", *arguments)
    assert np.array_equal(Image.open(output), edited)


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("guidance", 0.5), ("guidance", np.nan)])
def test_out_of_range_option_is_rejected(models, name, value):
    with pytest.raises(InputError, match=name):
        Editor.load(models["cooldown"], **{name: value})


def test_guidance_of_flux_fill_is_its_embedding(base):
    card = ModelCard.from_recipe(load_small_recipe("paper", base), "pretrain")
    changed = override_sampling(card, None, 3.5)
    assert changed.sampling_settings == card.sampling_settings | {"model.guidance": 3.5}
    assert changed.identity != card.identity == override_sampling(card, None, None).identity
