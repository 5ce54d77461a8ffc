"""Test accuracy and ink error of stored runs as the number of sampling steps decreases."""

import typer

from stedit.cli.terminal import align_columns
from stedit.distributed.dataset_writer import prepare_recipe_dataset
from stedit.distributed.evaluator import score_split
from stedit.evaluation.predictors import ModelPredictor
from stedit.models.model_card import read_card
from stedit.models.model_lookup import find_model
from stedit.runs.results import EvaluationConfig
from stedit.storage.path import open_store
from stedit.training.resolution import read_model_recipe
from stedit.workflows.session import open_ray_session

_STEPS = (30, 4, 2, 1)


def main(models: list[str], store: str | None = None) -> None:
    store_path = open_store(store)
    rows = [["model", "objective", "steps", "accuracy", "ink error"]]
    with open_ray_session(store_path, None, "few-steps"):
        for name in models:
            directory = find_model(store_path, name)
            card = read_card(directory)
            dataset = prepare_recipe_dataset(store_path, read_model_recipe(store_path, directory))
            for steps in _STEPS:
                sampler = card.sampler.model_copy(update={"steps": steps})
                model = ModelPredictor(directory, card.model_copy(update={"sampler": sampler}))
                scores = score_split(model, dataset, EvaluationConfig(), 0, 1).scores
                metrics = f"{scores.accuracy:.3f}", f"{scores.ink_error:.1f}"
                rows.append([name, card.objective, str(steps), *metrics])
    print(*align_columns(rows), sep="\n")


if __name__ == "__main__":
    typer.run(main)
