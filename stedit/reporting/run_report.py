"""A self-contained HTML report on one system: progress, scores, curves and example edits."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from stedit.config.loader import flatten_settings
from stedit.metrics.directions import DIRECTION_LEGEND, format_with_direction
from stedit.ocr.recognizers import get_install_advice
from stedit.reporting.run_status import format_duration, read_run_status
from stedit.reporting.templates import render_template
from stedit.reporting.training_curves import (
    HistorySegment,
    plot_training_curves,
    plot_validation_curves,
)
from stedit.runs.history import History
from stedit.runs.outside_systems import read_label
from stedit.runs.registry import Run, RunStep, find_model_run, find_model_step, resolve_location
from stedit.runs.results import BASELINE_NAMES, METRICS, Evaluation, EvaluationResult, ResultStore
from stedit.storage.path import StoragePath

_SPLIT_ORDER = ("test", "validation")
_TRAINING_FIELDS = (
    "record",
    "settings",
    "status",
    "training_curves",
    "validation_curves",
    "latest_validation",
    "validation_examples",
)

type _LabeledEvaluations = list[tuple[str, Evaluation]]


def write_report(store: StoragePath, result_store: ResultStore) -> None:
    """Write the HTML report of `result_store`, which may be a run that is still training.

    Its own scores come first. The report of a run, or of a step, also covers the run's parent.
    """
    parent = None
    training_fields: dict[str, Any] = dict.fromkeys(_TRAINING_FIELDS)
    if isinstance(result_store, Run | RunStep):
        parent = _find_parent(store, _get_run(result_store))
        training_fields |= _describe_training(result_store, parent)
    evaluations = _list_evaluations(result_store)
    parent_evaluations = _list_evaluations(parent) if parent else []
    tables = _build_score_tables(store, [*evaluations, *parent_evaluations])
    own_table_count = len({evaluation.scores.comparison_key for _, evaluation in evaluations})
    page = render_template(
        "report.html.j2",
        name=read_label(result_store),
        now=datetime.now(UTC),
        tables=tables[:own_table_count],
        parent_tables=tables[own_table_count:],
        evaluations=evaluations,
        parent_evaluations=parent_evaluations,
        columns=("score", *METRICS),
        direction_legend=DIRECTION_LEGEND,
        format_with_direction=format_with_direction,
        format_duration=format_duration,
        notes_on=get_caveats,
        **training_fields,
    )
    result_store.report.write_bytes(page)


def _get_run(subject: Run | RunStep) -> Run:
    return subject.run if isinstance(subject, RunStep) else subject


def _find_parent(store: StoragePath, run: Run) -> Run | RunStep | None:
    """Return the run or step in `store` whose weights `run` had at its step 0.

    A branch shares step 0 with its source, and therefore its parent.
    """
    record = run.read_record()
    while record.branched_from and record.parent is None:
        source = Run.from_name(store, record.branched_from.run)
        # A source that started later has reused the name of a deleted run.
        if not source.exists() or source.read_record().started >= record.started:
            return None
        record = source.read_record()
    if record.parent is None:
        return None
    model = resolve_location(store, record.parent)
    return find_model_step(store, model) or find_model_run(store, model)


def _describe_training(subject: Run | RunStep, parent: Run | RunStep | None) -> dict[str, Any]:
    """Return the values of `_TRAINING_FIELDS` that apply to `subject`."""
    run = _get_run(subject)
    record = run.read_record()
    segments = []
    step_offset = 0
    if parent:
        segments.append(_read_segment(parent, 0))
        step_offset = _get_final_step(parent)
    segments.append(_read_segment(subject, step_offset))
    validations = segments[-1].history.validations
    fields: dict[str, Any] = {
        "record": record,
        "settings": flatten_settings(record.recipe.model_dump(mode="json")),
        "training_curves": plot_training_curves(segments),
        "validation_curves": plot_validation_curves(segments) if validations else None,
        "latest_validation": validations[-1] if validations else None,
    }
    examples = run.read_validation_examples()
    if isinstance(subject, Run) or (examples and examples.step == subject.step):
        fields["validation_examples"] = examples
    # A run's last report is written after its model, and before its record says that it finished.
    if isinstance(subject, Run) and not (record.finished or run.has_model()):
        fields["status"] = read_run_status(run, record)
    return fields


def _get_final_step(subject: Run | RunStep) -> int:
    if isinstance(subject, RunStep):
        return subject.step
    record = subject.read_record()
    return record.recipe.get_step_count(record.phase)


def _read_segment(subject: Run | RunStep, step_offset: int) -> HistorySegment:
    """Return the history that led to `subject`'s weights. A branch's includes its source's."""
    run = _get_run(subject)
    history = run.read_history()
    if isinstance(subject, RunStep):
        history = History(
            logs=[log for log in history.logs if log.step <= subject.step],
            validations=[log for log in history.validations if log.step <= subject.step],
        )
    return HistorySegment(subject.name, history, run.read_record().branched_from, step_offset)


def _list_evaluations(result_store: ResultStore) -> _LabeledEvaluations:
    """Return the labeled evaluations: the test split first, and default settings before others."""
    labeled = [
        (result_store.get_label(evaluation.scores), evaluation)
        for evaluation in result_store.list_evaluations()
    ]

    def get_sort_key(entry: tuple[str, Evaluation]) -> tuple[Any, ...]:
        label, evaluation = entry
        config = evaluation.scores.setup
        other_splits = [config.split != split for split in _SPLIT_ORDER]
        changed_count = len(config.model_dump(exclude_defaults=True))
        return other_splits, changed_count, evaluation.scores.comparison_key, label

    return sorted(labeled, key=get_sort_key)


def _build_score_tables(
    store: StoragePath, evaluations: _LabeledEvaluations
) -> list[dict[str, EvaluationResult]]:
    """Group `evaluations`, in order, into tables of comparable scores, and add the baselines."""
    tables: dict[str, dict[str, EvaluationResult]] = defaultdict(dict)
    for name, evaluation in evaluations:
        tables[evaluation.scores.comparison_key][name] = evaluation.scores
    for measurement, rows in tables.items():
        key = next(iter(rows.values())).key
        for name in BASELINE_NAMES:
            baseline = ResultStore.from_predictor_name(store, name).read_scores(key)
            if baseline and baseline.comparison_key == measurement:
                rows[name] = baseline
    return list(tables.values())


def get_caveats(scores: EvaluationResult) -> list[str]:
    """Return notes on how `scores` were measured, and on what is missing or not comparable."""
    recognizers = [f"{name} for {script}" for script, name in scores.recognisers.items() if name]
    notes = [f"Read by {'; '.join(recognizers)}."] if recognizers else []
    notes += [
        f"Unmeasured: {get_install_advice(script)}"
        for script, name in scores.recognisers.items()
        if not name
    ]
    if scores.pipeline == "single-pass":
        notes.append("Models edited each region in the paper's single pass, not as `edit` does.")
    if scores.setup.protocol == "reconstruct":
        notes.append("Correct edits read as the source text, so a lower copy rate is not better.")
    if scores.missing:
        listed_images = ", ".join(scores.missing_images[:10])
        if scores.missing > 10:
            listed_images += " and others"
        reason = "Missing, unreadable, or rejected by the editor"
        notes.append(f"{reason}, and counted as failures ({scores.missing}): {listed_images}.")
    if scores.backbones:
        notes.append(
            "LPIPS on {lpips}; FID on {fid}, against {fid_reference}.".format(**scores.backbones)
        )
    else:
        notes.append("FID and LPIPS are unmeasured: add --perceptual.")
    return notes + [
        f"Not comparable with the paper's {name}: {reason}."
        for name, reason in scores.not_comparable.items()
        if scores.setup.protocol == "reconstruct" or name == "fid"
    ]
