"""Selection of the scene generator that a recipe uses."""

from stedit.config.schema import Recipe, Split
from stedit.data.sample import Sample
from stedit.data.synthetic.multi_word_scenes import generate_multi_word_scene
from stedit.data.synthetic.scenes import generate_sample


def generate_split_sample(recipe: Recipe, split: Split, index: int) -> Sample:
    """Generate sample `index` of `split`, as a multi-word scene if `recipe.data.words` is set."""
    data_config = recipe.data
    if data_config.words:
        return generate_multi_word_scene(split, index, data_config.seed, data_config.words)
    language = data_config.languages[index % len(data_config.languages)]
    return generate_sample(split, index, data_config.seed, recipe.inputs.glyph_font, language)
