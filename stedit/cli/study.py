"""The `ablation` and `languages` commands, which train and compare multiple runs."""

from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from typer import Option

from stedit.cli.options import Address, Dataset, Json, Overrides, Parallel, Recipe, Store, Study
from stedit.cli.terminal import format_tables, print_result
from stedit.errors import RunError
from stedit.workflows.defaults import LANGUAGE_TEST_SAMPLES

if TYPE_CHECKING:
    from stedit.workflows.study import StudyResult

_UNPRINTED_TABLES = ("first-language", "lineage")
_Protocol = Annotated[
    Literal["replace", "reconstruct"],
    Option(help="replace writes a new word; reconstruct, the existing one."),
]
_Perceptual = Annotated[bool, Option("--perceptual", help="Add FID and LPIPS.")]


def run_ablation_study(
    overrides: Overrides = None,
    recipe: Recipe = "nano",
    dataset: Dataset = None,
    seeds: Annotated[
        int, Option(min=1, max=100, help="Number of seeds, for confidence intervals.")
    ] = 1,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="'KEY=VALUE ...'",
            help="One variant's overrides; replaces the paper's ablation.",
        ),
    ] = None,
    protocol: _Protocol = "replace",
    perceptual: _Perceptual = False,
    name: Study = None,
    parallel: Parallel = None,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Run the ablations of the recipe's paper, or custom variants."""
    from stedit.workflows.ablation import run_ablation

    result = run_ablation(
        recipe,
        dataset=dataset,
        overrides=overrides,
        seeds=seeds,
        vary=vary or (),
        protocol=protocol,
        perceptual=perceptual,
        name=name,
        parallel=parallel,
        store=store,
        address=address,
    )
    _print_study(result, as_json)


def study_languages(
    overrides: Overrides = None,
    recipe: Recipe = "nano",
    dataset: Dataset = None,
    order: Annotated[
        str | None,
        Option(
            metavar="CODE,...",
            help="Training order. [default: those of the paper's 13 in the dataset]",
        ),
    ] = None,
    start: Annotated[
        str | None,
        Option(
            metavar="CODE,...|all",
            help="Start languages; each rotates --order. [default: first in --order]",
        ),
    ] = None,
    drop: Annotated[
        bool, Option("--drop", help="Train each stage on its new language alone.")
    ] = False,
    paired: Annotated[
        bool | None,
        Option(
            "--paired/--unpaired",
            help="Train on pairs with the style prompt, or as the recipe pretrains. "
            "[default: paired for synthetic scenes]",
        ),
    ] = None,
    samples: Annotated[
        int, Option(min=1, max=10_000, help="Synthetic test scenes for each language.")
    ] = LANGUAGE_TEST_SAMPLES,
    protocol: _Protocol = "replace",
    perceptual: _Perceptual = False,
    name: Study = None,
    parallel: Parallel = None,
    store: Store = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Add languages one at a time, and score all of them after every stage."""
    from stedit.workflows.languages import run_language_study

    result = run_language_study(
        recipe,
        dataset=dataset,
        overrides=overrides,
        order=order,
        start=start,
        drop=drop,
        paired=paired,
        samples=samples,
        protocol=protocol,
        perceptual=perceptual,
        name=name,
        parallel=parallel,
        store=store,
        address=address,
    )
    _print_study(result, as_json)


def _print_study(result: StudyResult, as_json: bool) -> None:
    """Print `result`, then raise `RunError` if any run of the study failed."""
    fields = {
        "study": result.study,
        "report": str(result.report),
        "trained": result.trained_count,
        "failed": result.failed,
    }
    print_result(
        result.metrics | fields,
        as_json,
        *format_tables([table for table in result.tables if table.name not in _UNPRINTED_TABLES]),
        f"Trained {result.trained_count} of {result.run_count} runs.",
        f"Report: {result.report}",
    )
    if result.failed:
        _raise_step_failure(result)


def _raise_step_failure(result: StudyResult) -> NoReturn:
    title, error = next(iter(result.failed.items()))
    raise RunError(
        f"{len(result.failed)} of {result.run_count} runs failed; repeat the command to retry "
        f"them. The first was {title}: {error}"
    )
