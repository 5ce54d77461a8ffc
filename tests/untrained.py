"""A model with random weights, for tests that do not check edit quality."""

from stedit.config.loader import load_recipe
from stedit.models.factory import create_initial_weights, load_denoiser
from stedit.models.model_card import ModelCard, publish_model


def write_untrained_model(directory, seed=0):
    card = ModelCard.from_recipe(load_recipe("nano", ["sampler.steps=1"]), "pretrain")
    weights = create_initial_weights(card.model_spec, seed)
    denoiser = load_denoiser(card.model_spec, weights, "cpu", card.precision)
    tensors = ((name, tensor.detach()) for name, tensor in denoiser.get_stored_parameters().items())
    publish_model(denoiser.serialize_files(tensors), card, directory)
    return directory
