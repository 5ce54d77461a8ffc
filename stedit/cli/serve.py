"""The `serve` and `deploy` commands."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from stedit.cli.options import Base, Json, Model, Store
from stedit.cli.terminal import print_result
from stedit.workflows.defaults import (
    SERVER_BATCH_SIZE,
    SERVER_HOST,
    SERVER_PORT,
    SERVER_QUEUE_SIZE,
)


def start_server(
    model: Model = "best",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = SERVER_PORT,
    host: Annotated[
        str, Option(help="Bind address; non-loopback requires STEDIT_TOKEN.")
    ] = SERVER_HOST,
    replicas: Annotated[
        int | None,
        Option(min=1, help="Maximum replicas. [default: one per GPU, or per core up to 8]"),
    ] = None,
    batch: Annotated[
        int, Option(min=1, max=32, help="Maximum requests per batch.")
    ] = SERVER_BATCH_SIZE,
    queue: Annotated[
        int, Option(min=1, help="Maximum in-flight requests; further ones get HTTP 429.")
    ] = SERVER_QUEUE_SIZE,
    base: Base = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Serve the HTTP editing API and a demo page until interrupted."""
    from stedit.workflows.serve import serve_model

    summary = serve_model(
        model,
        host=host,
        port=port,
        replicas=replicas,
        batch=batch,
        queue=queue,
        base=base,
        store=store,
    )
    print_result(asdict(summary), as_json, "Stopped.")


def switch_model(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A run's name, RUN@STEP, a model's path or URI, or best."),
    ],
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Pin the store's servers to MODEL, for example to roll back. `best` removes the pin."""
    from stedit.storage.path import open_store
    from stedit.workflows.serve import deploy_model

    change = deploy_model(model, store=store)
    action = f"follow best, which is {change.model}."
    if change.pinned:
        action = f"run {change.model}, even if it is not best."
    lines = [f"Servers of {open_store(store)} now {action}"]
    if change.before != model:
        lines.append(f"To undo it: stedit deploy {change.before}")
    print_result(asdict(change), as_json, *lines)
