"""Weights & Biases logging: online if the user is logged in, else offline without a prompt."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from threading import Lock
from typing import Any, Literal

import wandb
from PIL import Image, ImageOps

from stedit.config.schema import Recipe, WandbConfig
from stedit.console import logger
from stedit.errors import InputError
from stedit.reporting.background import BackgroundCall
from stedit.reporting.study_report import StudyReport
from stedit.runs.history import Progress, StepLog, ValidationLog
from stedit.runs.registry import Run, read_run_records, resolve_location
from stedit.runs.results import METRICS, Evaluation, EvaluationResult, ExampleEdit
from stedit.storage.path import StoragePath, get_local_directory
from stedit.storage.record import compute_hash

Mode = Literal["online", "offline", "disabled"]
TIMEOUT_SECONDS = 20
_GRACE_SECONDS = 10
"""Added to W&B's own timeouts, which depend on a responsive service process."""
_MAX_TAG_LENGTH = 64
_VALIDATION_KEYS = ("loss", "loss_by_timestep/*", "seconds", "before", "after", "score", *METRICS)
"""Listed one by one, because `validation/*` would also match an evaluation, which has no step."""
_STEP_KEYS = ("train/*", "progress/*", *(f"validation/{key}" for key in _VALIDATION_KEYS))
"""The keys that W&B plots against `step`."""


class Tracker:
    """A logger for one W&B run. W&B calls have timeouts, and their failures become warnings."""

    def __init__(self, session: wandb.Run) -> None:
        self._session = session
        self._log_lock = Lock()
        self._last_log: BackgroundCall[None] | None = None
        self._artifact_calls: list[BackgroundCall[None]] = []

    def log_step(self, log: StepLog) -> None:
        """Log the training metrics under `train/`, with one curve for each loss term."""
        values = log.model_dump(exclude={"step"})
        self._log_values({"step": log.step} | _prefix_keys("train", values))

    def log_validation(self, log: ValidationLog, examples: Sequence[ExampleEdit]) -> None:
        """Log a validation during training under `validation/`, with its example images."""
        values = log.model_dump(exclude={"step", "scores"})
        if log.scores:
            values |= log.scores.get_metrics()
        values |= _create_example_images(examples)
        self._log_values({"step": log.step} | _prefix_keys("validation", values))

    def log_progress(self, progress: Progress) -> None:
        """Log the step and the time left under `progress/`. The run's summary has the latest."""
        values = progress.model_dump(include={"step", "seconds_left"})
        self._log_values({"step": progress.step} | _prefix_keys("progress", values))

    def log_system_metrics(self, node_address: str, values: Mapping[str, float]) -> None:
        """Log one node's resource usage under `system/`, against the run's wall time."""
        node_name = re.sub(r"\W", "-", node_address)  # A dot would denote a nested key.
        self._log_values(_prefix_keys(f"system/{node_name}", values))

    def log_evaluation(self, evaluation: Evaluation) -> None:
        scores = evaluation.scores
        prefix = f"{scores.setup.split}/{scores.setup.preset or scores.setup.protocol}"
        values: dict[str, Any] = scores.get_metrics() | _create_example_images(evaluation.examples)
        values |= {code: group.get_metrics() for code, group in scores.by_language.items()}
        self._log_values(_prefix_keys(prefix, values))

    def log_model(self, run: Run) -> None:
        """Log an artifact that points to `run`'s model in the store."""
        self._send_artifact(self._session.log_artifact, "model", run.name, str(run.model_directory))

    def log_input(self, kind: str, name: str, location: str) -> None:
        """Add a dataset or a parent model to the run's lineage."""
        self._send_artifact(self._session.use_artifact, kind, name, location)

    def wait_for_artifacts(self) -> None:
        """Wait for the artifact calls for `TIMEOUT_SECONDS` in total."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for call in self._artifact_calls:
            with _suppress_wandb_errors():
                call.get_result(max(0, deadline - time.monotonic()))

    def _send_artifact(
        self, send: Callable[[wandb.Artifact], object], kind: str, name: str, location: str
    ) -> None:
        """Call `send` in the background: it waits for the server without a timeout."""

        def send_pointer() -> None:
            send(_create_pointer_artifact(kind, name, location))

        self._artifact_calls.append(BackgroundCall(f"sending {kind} {name}", send_pointer))

    def _log_values(self, values: dict[str, Any]) -> None:
        with self._log_lock, _suppress_wandb_errors():
            if self._last_log and self._last_log.is_running():
                return  # It timed out. Drop the values, or every step would wait for the timeout.
            self._last_log = BackgroundCall("wandb.log", partial(self._session.log, values))
            self._last_log.get_result(TIMEOUT_SECONDS)


@contextmanager
def _suppress_wandb_errors() -> Iterator[None]:
    """Log any exception as a warning. The store has all the data, so W&B must not fail a run."""
    try:
        yield
    except Exception as error:
        logger.warning(f"W&B failed: {error}")


def _prefix_keys(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` that are not None as `prefix`/key, with nested dicts flattened."""
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat_values |= _prefix_keys(f"{prefix}/{key}", value)
        elif value is not None:
            flat_values[f"{prefix}/{key}"] = value
    return flat_values


def _create_example_images(examples: Sequence[ExampleEdit]) -> dict[str, Any]:
    """Return the `before` and `after` images of `examples`, captioned with the target text."""
    if not examples:
        return {}
    return {
        side: [
            wandb.Image(_create_thumbnail(getattr(example, side)), caption=example.wanted)
            for example in examples
        ]
        for side in ("before", "after")
    }


def _define_axes(session: wandb.Run) -> None:
    for key in _STEP_KEYS:
        session.define_metric(key, step_metric="step")
    session.define_metric("system/*", step_metric="_runtime", step_sync=False)


def _create_pointer_artifact(kind: str, name: str, location: str) -> wandb.Artifact:
    """Return an artifact without files, which adds the object at `location` to W&B's lineage."""
    sanitized_name = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return wandb.Artifact(f"{kind}-{sanitized_name}", kind, metadata={"location": location})


def _create_thumbnail(png: bytes) -> Image.Image:
    """Resize and pad `png` to a fixed size, which W&B needs to display a list of images."""
    return ImageOps.pad(Image.open(BytesIO(png)), (288, 96), color="white")


@contextmanager
def track_run(
    store: StoragePath,
    run: Run,
    job_type: str,
    tracking: WandbConfig,
    scores: EvaluationResult | None = None,
) -> Iterator[Tracker]:
    """Yield a tracker for the W&B run of one job on `run`. Repeating the job resumes that run.

    An evaluation passes its `scores`, and gets a separate W&B run per dataset, setup and sampler.
    """
    record = run.read_record()
    membership = record.member
    phase_config = record.recipe.get_phase_config(record.phase)
    parent_name = record.parent_name
    # Top-level config fields can group, color and filter any W&B view.
    fields: dict[str, Any] = {
        "run": run.name,
        "phase": record.phase,
        "dataset": record.dataset,
        "parent": parent_name,
        "total_steps": record.recipe.get_step_count(record.phase),
    }
    fields |= phase_config.prompts.model_dump() | {"objective": phase_config.objective.kind}
    if membership:
        fields |= {"study": membership.study, "cell": membership.title, "labels": membership.labels}
    # The ID includes no path, so that it is unchanged if the store is moved.
    identity: list[Any] = [run.name, record.started.isoformat(), job_type]
    name = run.name
    if scores:
        identity += [scores.comparison_key, scores.sampling]
        evaluation = scores.model_dump(mode="json", include={"dataset", "setup", "sampling"})
        fields["evaluation"] = evaluation
        name = f"{run.get_label(scores)}-{job_type}-{scores.dataset}-{scores.setup.split}"
        if scores.setup.limit:
            name += f"-limit-{scores.setup.limit}"
    with _open_session(
        store,
        tracking,
        id=compute_hash(identity),
        name=name,
        group=membership.study if membership else record.dataset,
        job_type=job_type,
        config=record.recipe.model_dump(mode="json") | fields,
    ) as session:
        tracker = Tracker(session)
        define_axes = partial(_define_axes, session)
        with _suppress_wandb_errors():
            BackgroundCall("wandb.define_metric", define_axes).get_result(TIMEOUT_SECONDS)
        if job_type == record.phase and session.settings.mode == "online":  # A W&B restriction.
            tracker.log_input("dataset", record.dataset, record.recipe.data.dataset)
            if parent_name and record.parent:
                tracker.log_input("model", parent_name, str(resolve_location(store, record.parent)))
        yield tracker
        tracker.wait_for_artifacts()


def track_study_report(store: StoragePath, report: StudyReport, recipe: Recipe) -> None:
    """Log `report`'s tables, plots and examples as a summary run in the study's W&B group."""
    values: dict[str, Any] = {}
    for table in report.tables:
        columns, rows = table.get_raw_data()
        values[f"tables/{table.name}"] = wandb.Table([*columns], rows, allow_mixed_types=True)
    for plot_name, png in report.plots.items():
        values[f"plots/{plot_name}"] = wandb.Image(Image.open(BytesIO(png)))
    if edits := report.gallery.list_edits():
        example_rows = [_build_example_row(examples) for examples in edits]
        values["examples"] = wandb.Table(
            ["wanted", "source", *report.gallery.examples_by_model], example_rows
        )
    name = report.study
    config = recipe.model_dump(mode="json") | {"study": name}
    run_id = compute_hash([name, _find_study_start(store, name)])
    with (
        _open_session(
            store,
            recipe.wandb,
            id=run_id,
            name=name,
            group=name,
            job_type="summary",
            config=config,
        ) as session,
        _suppress_wandb_errors(),
    ):
        BackgroundCall("wandb.log", partial(session.log, values)).get_result(4 * TIMEOUT_SECONDS)


def _find_study_start(store: StoragePath, study: str) -> str | None:
    """Return the start time of the first run of `study`, or else of the first run in `store`.

    It distinguishes studies of one name in different stores, independently of the stores' paths.
    """
    records, _ = read_run_records(store)
    members = [entry for entry in records.values() if entry.member and entry.member.study == study]
    return next((entry.started.isoformat() for entry in members or records.values()), None)


def _build_example_row(examples: Sequence[ExampleEdit]) -> list[Any]:
    """Return one edit's target text, its source image and each model's output."""
    pngs = [examples[0].before, *(example.after for example in examples)]
    return [examples[0].wanted, *(wandb.Image(_create_thumbnail(png)) for png in pngs)]


@contextmanager
def _open_session(
    store: StoragePath, tracking: WandbConfig, **init_arguments: Any
) -> Iterator[wandb.Run]:
    """Yield a W&B run, and finish it on exit.

    If it does not start, fall back from online to offline, or from offline to disabled.
    """

    def start_run(mode: Mode) -> wandb.Run:
        directory = get_local_directory(store)
        directory.mkdir(parents=True, exist_ok=True)
        return wandb.init(
            project=tracking.project,
            entity=tracking.entity,
            tags=tracking.tags or None,  # None leaves WANDB_TAGS in effect.
            dir=directory,
            mode=mode,
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(
                x_disable_stats=True,  # W&B's system monitor queries cloud metadata endpoints.
                x_disable_meta=True,
                console="off",
                silent=True,
                init_timeout=TIMEOUT_SECONDS,
                finish_timeout=4 * TIMEOUT_SECONDS,
                finish_timeout_raises=True,
            ),
            **init_arguments,
        )

    def start_with_timeout(mode: Mode) -> wandb.Run:
        call = BackgroundCall("wandb.init", partial(start_run, mode))
        return call.get_result(TIMEOUT_SECONDS + _GRACE_SECONDS)

    for tag in tracking.tags:
        if not 1 <= len(tag) <= _MAX_TAG_LENGTH:
            raise InputError(f"wandb.tags: {tag!r} must have 1 to {_MAX_TAG_LENGTH} characters")
    mode = choose_mode(tracking)
    try:
        session = start_with_timeout(mode)
    except (wandb.Error, TimeoutError) as error:
        mode = "offline" if mode == "online" else "disabled"
        outcome = "kept offline for `wandb sync`" if mode == "offline" else "not tracked"
        logger.warning(f"W&B did not start, so this run is {outcome}: {error}")
        _stop_service()  # The service would still hold the run ID.
        session = start_with_timeout(mode)
    failed = True
    try:
        yield session
        failed = False
    finally:
        finish = BackgroundCall("wandb.finish", partial(session.finish, exit_code=int(failed)))
        try:
            finish.get_result(4 * TIMEOUT_SECONDS + _GRACE_SECONDS)
        except Exception as error:
            logger.warning(f"W&B upload is incomplete; run `wandb sync` to finish it: {error}")
        _stop_service()


def _stop_service() -> None:
    """Stop W&B's service process. Its exit handler would otherwise do so without a timeout."""
    with _suppress_wandb_errors():
        BackgroundCall("wandb.teardown", wandb.teardown).get_result(_GRACE_SECONDS)


def choose_mode(tracking: WandbConfig) -> Mode:
    """Return `tracking.mode`, or for `auto` that of W&B's settings. Online needs credentials."""
    if tracking.mode in ("offline", "disabled"):
        return tracking.mode
    call = BackgroundCall("wandb.login", partial(_resolve_mode, tracking))
    try:
        return call.get_result(TIMEOUT_SECONDS + _GRACE_SECONDS)
    except Exception as error:
        logger.warning(f"W&B login failed, so this run is kept offline for `wandb sync`: {error}")
        return "offline"


def _resolve_mode(tracking: WandbConfig) -> Mode:
    overrides = wandb.Settings(silent=True)
    if tracking.mode == "online":
        overrides.mode = "online"
    settings = wandb.setup(overrides).settings
    if settings.mode == "disabled":
        return "disabled"
    if settings.mode in ("offline", "dryrun"):
        return "offline"
    if wandb.login(prompt=False, verify=False):
        return "online"
    has_custom_server = settings.base_url != wandb.Settings().base_url
    if has_custom_server or "online" in (tracking.mode, os.environ.get("WANDB_MODE")):
        logger.warning(
            f"W&B has no credentials for {settings.base_url}, so this run is kept offline for "
            "`wandb sync`. Run `wandb login`, or set WANDB_API_KEY"
        )
    return "offline"
