"""The `quickstart`, `pretrain` and `cooldown` commands."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from stedit.cli.evaluate import EXAMPLE_EDIT_COMMAND, dump_scores, format_scores
from stedit.cli.options import (
    Address,
    Dataset,
    InheritedRecipe,
    Json,
    Name,
    Overrides,
    Recipe,
    Store,
)
from stedit.cli.terminal import format_next_command, print_result

if TYPE_CHECKING:
    from stedit.workflows.train import QuickstartResult, TrainingResult

_FreshOptimizer = Annotated[
    bool,
    Option(
        "--fresh-optimizer",
        help="Reset the optimizer state, to branch or to resume with other workers.",
    ),
]


def train_quickstart_model(
    overrides: Overrides = None,
    recipe: Recipe = "nano",
    dataset: Dataset = None,
    name: Name = None,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Prepare data, then pretrain, cool down and evaluate a model, by default with `nano`."""
    from stedit.workflows.train import run_quickstart

    result = run_quickstart(
        recipe, dataset=dataset, overrides=overrides, name=name, store=store, address=address
    )
    _print_quickstart_result(result, store, as_json)


def _print_quickstart_result(result: QuickstartResult, store: str | None, as_json: bool) -> None:
    fields: dict[str, Any] = {
        "model": str(result.model),
        "report": str(result.report),
        "run": result.run,
    }
    if pretrain_scores := result.scores_before_cooldown:
        fields["before_cooldown"] = dump_scores(pretrain_scores)
        lines = [f"Before cooldown: {format_scores(pretrain_scores)}"]
        lines.append(f"After cooldown:  {format_scores(result.scores)}")
    else:
        lines = [f"Scores: {format_scores(result.scores)}"]
    lines += [
        f"Model:  {result.model}",
        f"Report: {result.report}",
        format_next_command(EXAMPLE_EDIT_COMMAND, store),
    ]
    print_result(fields | dump_scores(result.scores), as_json, *lines)


def pretrain_model(
    overrides: Overrides = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE", help="A named recipe or a YAML file. [default: nano, or MODEL's]"
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="RUN@STEP, to branch with its optimizer state; or a model, for its weights.",
        ),
    ] = None,
    dataset: Dataset = None,
    name: Name = None,
    fresh_optimizer: _FreshOptimizer = False,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Train a model to render text, on single images."""
    from stedit.workflows.train import run_pretraining

    result = run_pretraining(
        recipe,
        model=model,
        dataset=dataset,
        overrides=overrides,
        name=name,
        fresh_optimizer=fresh_optimizer,
        store=store,
        address=address,
    )
    _print_training_result(result, store, as_json)


def cool_down_model(
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A run, RUN@STEP, path or URI. [default: the latest pretraining]",
        ),
    ] = None,
    recipe: InheritedRecipe = None,
    dataset: Dataset = None,
    name: Name = None,
    fresh_optimizer: _FreshOptimizer = False,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Train a pretrained model on pairs to preserve text style."""
    from stedit.workflows.train import run_cooldown

    result = run_cooldown(
        model,
        recipe=recipe,
        dataset=dataset,
        overrides=overrides,
        name=name,
        fresh_optimizer=fresh_optimizer,
        store=store,
        address=address,
    )
    _print_training_result(result, store, as_json)


def _print_training_result(result: TrainingResult, store: str | None, as_json: bool) -> None:
    is_variant = result.model.parent.name != result.run
    model_option = shlex.quote(str(result.model)) if is_variant else result.run
    next_command = "evaluate" if result.is_last_phase else "cooldown"
    print_result(
        {"run": result.run, "model": str(result.model), "report": str(result.report)}
        | {"steps": result.steps, "resumed_from": result.resumed_from}
        | {"validation": dump_scores(result.validation)},
        as_json,
        f"Scores: {format_scores(result.validation)}",
        f"Model:  {result.model}",
        f"Report: {result.report}",
        format_next_command(f"{next_command} --model {model_option}", store),
    )
