"""HTTP serving, and selection of the model that a store's servers run."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass

import requests

from stedit.console import logger
from stedit.errors import InputError
from stedit.models.model_card import verify_files
from stedit.models.model_lookup import find_model, get_model_name
from stedit.runs.registry import BEST
from stedit.serving.model_selection import ModelSelector, pin_model
from stedit.serving.settings import LOOPBACK_HOSTS, ServerConfig
from stedit.storage.hub import locate_base
from stedit.storage.path import open_store
from stedit.workflows.arguments import ModelLike, StoreLike, format_model
from stedit.workflows.defaults import SERVER_BATCH_SIZE, SERVER_HOST, SERVER_PORT, SERVER_QUEUE_SIZE
from stedit.workflows.session import open_ray_session

_MAX_CPU_REPLICAS = 8
_POLL_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class ServerSummary:
    model: str | None
    """The name of the last model served, or None if none was observed."""
    url: str


@dataclass(frozen=True)
class DeploymentChange:
    model: str
    pinned: bool
    """False if the servers follow `best`."""
    before: str
    """The previous selection. Pass it to `deploy_model` to undo the change."""


def serve_model(
    model: ModelLike = BEST,
    *,
    host: str = SERVER_HOST,
    port: int = SERVER_PORT,
    replicas: int | None = None,
    batch: int = SERVER_BATCH_SIZE,
    queue: int = SERVER_QUEUE_SIZE,
    base: str | None = None,
    store: StoreLike = None,
) -> ServerSummary:
    """Serve edit requests over HTTP, blocking until `KeyboardInterrupt`.

    Args:
        host: The address to bind. A non-loopback address requires STEDIT_TOKEN in the environment.
        replicas: The maximum replica count. Defaults to the GPU count if the model runs on GPUs,
            else the CPU count up to 8.
        batch: The maximum number of requests per batch.
        queue: The maximum number of in-flight requests. Further requests get HTTP 429.
        base: The location of the pretrained base, if it differs from the one in training.

    Returns:
        The name of the last model served, and the server's URL.

    Raises:
        InputError: `host` and `port` cannot be bound, a required STEDIT_TOKEN is unset, or the
            model cannot be loaded.
    """
    server_config = ServerConfig(public=host not in LOOPBACK_HOSTS, queue=queue, batch=batch)
    token = server_config.get_token()
    store = open_store(store)
    base_location = None if base is None else locate_base(base)
    selector = ModelSelector.from_model_name(store, format_model(model), base_location)
    card = selector.resolve_preferred_model().card.with_base(
        base
    )  # Raises if `base` is set but the model has none.
    card.verify_base()
    _check_port(host, port)
    with open_ray_session(store, None, "serve"):
        from stedit.distributed.cluster import get_cpu_count, get_gpu_count
        from stedit.serving.app import run_application

        uses_gpu = card.model.base is not None and get_gpu_count() > 0
        if not replicas:
            capacity = get_gpu_count() if uses_gpu else min(get_cpu_count(), _MAX_CPU_REPLICAS)
            replicas = int(capacity)
        gpus_per_replica = 1 if uses_gpu else 0
        with run_application(server_config, selector, host, port, replicas, gpus_per_replica):
            last_model = _watch_server(host, port, token)
    return ServerSummary(last_model, _format_url(host, port))


def deploy_model(model: ModelLike, *, store: StoreLike = None) -> DeploymentChange:
    """Pin the servers of `store` to `model`.

    Args:
        model: The model to serve. `best` removes the pin, so that servers follow the best model.

    Returns:
        The model's name, whether it is pinned, and the previous selection for a rollback.

    Raises:
        InputError: The model is missing or corrupt.
    """
    store = open_store(store)
    requested_model = format_model(model)
    directory = find_model(store, requested_model)
    verify_files(directory)
    model_name = get_model_name(store, directory)
    is_pinned = requested_model != BEST
    previous_model = pin_model(store, model_name if is_pinned else BEST)
    return DeploymentChange(model_name, is_pinned, previous_model)


def _check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def _format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _watch_server(host: str, port: int, token: str | None) -> str | None:
    """Log model swaps and load failures until Ctrl-C, then return the last model's name."""
    local_url = _format_url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    model_name = None
    problems = set[str]()
    session = requests.Session()
    session.trust_env = False  # A proxy must not see the token.
    session.headers["Authorization"] = f"Bearer {token}"
    with suppress(KeyboardInterrupt):
        while True:
            with suppress(requests.RequestException, KeyError):
                state = session.get(f"{local_url}/v1/model", timeout=10).json()
                for problem in set(state["problems"]) - problems:
                    logger.warning(problem)
                if state["name"] != model_name:
                    hint = "" if model_name else " Ctrl-C stops it."
                    logger.info(f"Serving {state['name']} at {_format_url(host, port)}.{hint}")
                model_name = state["name"]
                problems = set(state["problems"])
            time.sleep(_POLL_INTERVAL_SECONDS)
    return model_name
