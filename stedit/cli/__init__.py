"""The `stedit` CLI. Each command imports its workflow lazily, to keep `--help` fast."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from stedit.cli import (
    batch,
    data,
    datasets,
    delete,
    edit,
    evaluate,
    export,
    plan,
    rate,
    runs,
    serve,
    show,
    study,
    sweep,
    train,
)
from stedit.console import log_to_console, logger
from stedit.errors import InputError, RunError
from stedit.workflows.session import owns_process

_INVALID_PATH_ERRORS = (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "quickstart": train.train_quickstart_model,
    "inspect": data.inspect_source,
    "prepare": data.prepare_sources,
    "plan": plan.show_plan,
    "pretrain": train.pretrain_model,
    "cooldown": train.cool_down_model,
    "evaluate": evaluate.run_evaluation,
    "ablation": study.run_ablation_study,
    "languages": study.study_languages,
    "sweep": sweep.sweep_hyperparameters,
    "rate": rate.create_rating_page,
    "tally": rate.count_votes,
    "runs": runs.show_runs,
    "show": show.show_run,
    "datasets": datasets.show_datasets,
    "delete": delete.delete_from_store,
    "prune": delete.prune_store,
    "export": export.write_export,
    "edit": edit.edit_image,
    "batch": batch.edit_table,
    "glyph": edit.write_glyph,
    "serve": serve.start_server,
    "deploy": serve.switch_model,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train models that replace text in an image and preserve its style, and edit with them.

    Start with `stedit quickstart`.
    """
    if show_version:
        print(version("stedit"))
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the CLI. Exit with code 2 for invalid input, and 1 for a run or I/O failure."""
    log_to_console()
    try:
        copy_context().run(_run_command, arguments)
    except (InputError, *_INVALID_PATH_ERRORS) as error:
        _exit_with_error(error, 2)
    except (RunError, OSError) as error:
        _exit_with_error(error, 1)


def _run_command(arguments: Sequence[str] | None) -> None:
    owns_process.set(True)
    app(arguments, prog_name="stedit")


def _exit_with_error(error: Exception, exit_code: int) -> NoReturn:
    logger.error(f"stedit: {error}")
    raise SystemExit(exit_code)
