"""The `sweep` command, for hyperparameter search."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from stedit.cli.options import Address, Dataset, Json, Overrides, Parallel, Store, Study
from stedit.cli.terminal import align_columns, format_next_command, format_tables, print_result

if TYPE_CHECKING:
    from stedit.studies.search_space import Trial
    from stedit.workflows.sweep import SweepResult


def sweep_hyperparameters(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A search space, such as those in sweeps/.")
    ],
    overrides: Overrides = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="The base recipe. [default: the file's, else the model's, else nano]",
        ),
    ] = None,
    dataset: Dataset = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="The run to sample from [default: best], or the model to cool down "
            "[default: the recipe's pretraining]",
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, max=10_000, help="Number of trials. [default: the sweep file's]")
    ] = None,
    name: Study = None,
    parallel: Parallel = None,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Search a recipe's keys with Ray Tune, and save the best trial as a recipe file."""
    from stedit.workflows.sweep import run_sweep

    result = run_sweep(
        file,
        recipe=recipe,
        dataset=dataset,
        overrides=overrides,
        model=model,
        trials=trials,
        name=name,
        parallel=parallel,
        store=store,
        address=address,
    )
    _print_sweep(result, store, as_json)


def _print_sweep(result: SweepResult, store: str | None, as_json: bool) -> None:
    from stedit.reporting.difference_tables import dump_differences

    comparison = result.comparison
    difference_tables = [comparison.build_table()] if comparison.differences else []
    best = _dump_trial(result.best_trial)
    best["differences"] = dump_differences(comparison.differences)
    best |= {"run": result.run, "model": str(result.model), "recipe": str(result.recipe)}
    trials = list(map(_dump_trial, result.trials))
    print_result(
        {"study": result.study, "best": best, "trials": trials, "report": str(result.report)},
        as_json,
        *align_columns(result.table.format_rows()),
        "",
        *format_tables(difference_tables),
        comparison.note,
        f"Recipe: {result.recipe}",
        f"Report: {result.report}",
        format_next_command(f"evaluate --model {result.run}", store),
    )


def _dump_trial(trial: Trial) -> dict[str, Any]:
    rungs = [scores.get_metrics() for scores in trial.scores]
    return trial.model_dump(exclude={"scores"}) | {"score": trial.score, "rungs": rungs}
