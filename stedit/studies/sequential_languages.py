"""The paper's Figure 5 and Table 6: languages added one at a time, versus joint training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from stedit.config.loader import load_recipe
from stedit.config.schema import Recipe
from stedit.data.shards import Dataset
from stedit.data.synthetic.words import UNSEEN
from stedit.metrics.confidence_intervals import JackknifeStatistic, compute_difference_interval
from stedit.reporting.difference_tables import describe_interval_basis
from stedit.reporting.plots import plot_heat_map, plot_lines
from stedit.reporting.run_report import get_caveats
from stedit.reporting.study_report import Difference, Gallery, StudyReport, Table
from stedit.studies.graph import Outcomes, StudyRun, collect_scores, get_lineage

_TRANSFER_METRICS = ("forgetting", "backward_transfer", "forward_transfer", "final_minus_joint")
_MEAN = "mean"

type Row = list[float | None]


class Sequences(NamedTuple):
    """The study's runs: one sequential chain per start language, and one joint run."""

    order: list[str]
    chains: dict[str, list[StudyRun]]
    """Keyed by start language. Each chain cycles through `order` from that language."""
    joint: StudyRun

    @property
    def study_runs(self) -> list[StudyRun]:
        return [*(study_run for chain in self.chains.values() for study_run in chain), self.joint]


def _rotate_order(start: str, order: Sequence[str]) -> list[str]:
    first = order.index(start)
    return [*order[first:], *order[:first]]


def design_study(
    recipe: Recipe,
    order: Sequence[str],
    get_language_subset: Callable[[Sequence[str]], Dataset],
    starts: Sequence[str],
    drop: bool,
) -> Sequences:
    """Return one chain of runs per language in `starts`, and a joint run as long as the first.

    Each run repeats `recipe`'s pretraining from the previous run's weights. It trains on
    `get_language_subset` of the languages added so far, or with `drop` on the newest language only.
    """
    # Only a cooldown can start from a trained model, so give it the pretraining settings.
    continued_recipe = recipe.model_copy(update={"cooldown": recipe.pretrain})

    def build_recipe(languages: Sequence[str], *overrides: str) -> Recipe:
        dataset = get_language_subset(languages)
        run_recipe = load_recipe(continued_recipe, [f"data.dataset={dataset.name}", *overrides])
        return run_recipe.with_phase_length("pretrain", dataset.count_rows(recipe.pretrain.split))

    chains: dict[str, list[StudyRun]] = {start: [] for start in starts}
    for start, chain in chains.items():
        rotated_order = _rotate_order(start, order)
        for count, added in enumerate(rotated_order, 1):
            title = f"{count}: {added}"
            if len(starts) > 1:
                title += f", from {start}"
            labels: dict[str, Any] = {"start": start, "languages_seen": count, "added": added}
            run_recipe = build_recipe([added] if drop else rotated_order[:count])
            chain.append(StudyRun(title, run_recipe, chain[-1] if chain else None, labels))
    total_steps = sum(
        study_run.recipe.get_step_count(study_run.phase) for study_run in chains[starts[0]]
    )
    joint_recipe = build_recipe(order, f"train.steps={total_steps}")
    joint = StudyRun("joint", joint_recipe, None, {"start": "joint"})
    return Sequences(list(order), chains, joint)


def _get_language_metrics(
    study_run: StudyRun, outcomes: Outcomes, codes: Sequence[str], metric: str = "accuracy"
) -> Row:
    """Return `metric` for each language in `codes`, or None where it was not evaluated."""
    evaluation = outcomes[study_run].evaluation
    groups = evaluation.scores.by_language if evaluation else {}
    return [getattr(groups[code], metric) if code in groups else None for code in codes]


def _compute_optional_mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _subtract_optional(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def _select_transfer_stages(column: Row, added_stage: int) -> dict[str, tuple[int, int]]:
    """Return the two stages (from, to) whose difference is each transfer metric of one language.

    `column` has the language's accuracy after each stage, and then that of the joint run.
    """
    joint_stage = len(column) - 1
    final_stage = joint_stage - 1
    stages = {"final_minus_joint": (joint_stage, final_stage)}
    if added_stage < final_stage:
        best_stage = max(range(added_stage, final_stage), key=lambda stage: column[stage] or 0)
        stages["forgetting"] = final_stage, best_stage
        stages["backward_transfer"] = added_stage, final_stage
    if added_stage > 1:
        # The zero-shot gain from the languages added after the first and before this one.
        stages["forward_transfer"] = 0, added_stage - 1
    return {
        name: pair
        for name, pair in stages.items()
        if all(column[stage] is not None for stage in pair)
    }


def compute_transfer_metrics(accuracy: Sequence[Row], joint: Row) -> dict[str, Row]:
    """Return each forgetting and transfer metric as a list with one value per language.

    Row n of `accuracy` is from the run that added language n. `joint` is from the joint run.
    """
    metrics: dict[str, Row] = {}
    for n in range(len(joint)):
        column = [row[n] for row in (*accuracy, joint)]
        language_metrics = {
            "before": column[n - 1] if n else None,
            "added": column[n],
            "final": accuracy[-1][n],
            "joint": joint[n],
        }
        language_metrics |= dict.fromkeys(_TRANSFER_METRICS)
        for name, (from_stage, to_stage) in _select_transfer_stages(column, n).items():
            language_metrics[name] = _subtract_optional(column[to_stage], column[from_stage])
        for name, value in language_metrics.items():
            metrics.setdefault(name, []).append(value)
    return metrics


def _compute_transfer_intervals(
    stage_runs: Sequence[StudyRun], outcomes: Outcomes, order: Sequence[str]
) -> dict[str, dict[str, tuple[float, float] | None]]:
    """Return the paired interval of each transfer metric, by language code and for the `mean`.

    `stage_runs` is the chain that adds the languages in `order`, followed by the joint run.
    """
    accuracy = [_get_language_metrics(study_run, outcomes, order) for study_run in stage_runs]
    predictions = [outcomes[study_run].read_predictions() for study_run in stage_runs]

    def compute_accuracy(stage: int, code: str) -> JackknifeStatistic | None:
        entry = predictions[stage]
        return entry.compute_statistic("accuracy", code) if entry else None

    differences = defaultdict[str, dict[str, JackknifeStatistic | None]](dict)
    for n, code in enumerate(order):
        column = [row[n] for row in accuracy]
        for name, (from_stage, to_stage) in _select_transfer_stages(column, n).items():
            before = compute_accuracy(from_stage, code)
            after = compute_accuracy(to_stage, code)
            differences[name][code] = after - before if before and after else None
    intervals = {}
    for name, by_code in differences.items():
        measured = {code: difference for code, difference in by_code.items() if difference}
        if len(measured) == len(by_code):
            measured[_MEAN] = JackknifeStatistic.from_mean(list(measured.values()))
        intervals[name] = {
            code: compute_difference_interval([difference], is_fraction=True)
            for code, difference in measured.items()
        }
    return intervals


def summarize_outcomes(study: Sequences, outcomes: Outcomes) -> dict[str, Any]:
    """Return the results for `--json`, with the first start language's at the top level."""
    starts: dict[str, dict[str, Any]] = {}
    for start, chain in study.chains.items():
        order = _rotate_order(start, study.order)
        accuracy = [_get_language_metrics(study_run, outcomes, order) for study_run in chain]
        joint_accuracy = _get_language_metrics(study.joint, outcomes, order)
        by_language = compute_transfer_metrics(accuracy, joint_accuracy)
        starts[start] = {
            "order": order,
            "accuracy": accuracy,
            "unseen_characters": [
                _get_language_metrics(study_run, outcomes, [UNSEEN])[0] for study_run in chain
            ],
            "by_language": by_language,
            "means": {name: _compute_optional_mean(values) for name, values in by_language.items()},
            "intervals": _compute_transfer_intervals([*chain, study.joint], outcomes, order),
        }
    first_summary: dict[str, Any] = next(iter(starts.values()))
    evaluated_run = next(
        (study_run for study_run in study.study_runs if outcomes[study_run].evaluation), study.joint
    )
    codes = [*first_summary["order"], UNSEEN]
    *ceiling, unseen_ceiling = _get_language_metrics(evaluated_run, outcomes, codes, "ceiling")
    *joint, unseen_joint = _get_language_metrics(study.joint, outcomes, codes)
    return first_summary | {
        "ceiling": ceiling,
        "joint": joint,
        "unseen_ceiling": unseen_ceiling,
        "unseen_joint": unseen_joint,
        "starts": starts,
    }


def build_report(
    name: str, study: Sequences, outcomes: Outcomes, summary: dict[str, Any]
) -> StudyReport:
    """Return the study's accuracy and transfer tables, plots and gallery.

    `summary` is the result of `summarize_outcomes`.
    """
    chain = next(iter(study.chains.values()))
    order = summary["order"]
    notes = [
        "Right of the diagonal, a language has not been trained on yet.",
        f"{UNSEEN} is Chinese characters that are in no training text.",
    ]
    if all_scores := collect_scores(study.study_runs, outcomes):
        scores = all_scores[0]
        counts = [group.samples for code, group in scores.by_language.items() if code in order]
        min_count = min(counts, default=0)
        notes.append(f"At least {min_count} test regions for each language, and one seed.")
        notes += get_caveats(scores)
    rows = {
        study_run.title: [*row, unseen]
        for study_run, row, unseen in zip(
            chain, summary["accuracy"], summary["unseen_characters"], strict=True
        )
    }
    rows["joint"] = [*summary["joint"], summary["unseen_joint"]]
    rows["ceiling"] = [*summary["ceiling"], summary["unseen_ceiling"]]
    accuracy_table = Table(
        "accuracy",
        "Accuracy after each stage (higher is better)",
        ["step", *order, UNSEEN],
        [[title, *row] for title, row in rows.items()],
        " ".join(notes),
    )

    curves = {
        start: [row[0] for row in start_summary["accuracy"]]
        for start, start_summary in summary["starts"].items()
    }
    first_language_table = Table(
        "first-language",
        "Accuracy in the first language as others are added (the paper's Table 6)",
        ["start", *map(str, range(1, len(order) + 1))],
        [[start, *curve] for start, curve in curves.items()],
    )
    if len(curves) == 1:  # With one chain, plot each language from the stage that added it.
        curves = {
            code: [
                row[n] if run_index >= n else None
                for run_index, row in enumerate(summary["accuracy"])
            ]
            for n, code in enumerate(order)
        }
    gallery_evaluations = {
        study_run.title: outcomes[study_run].evaluation
        for study_run in (chain[0], chain[len(chain) // 2], chain[-1], study.joint)
    }
    tables = [
        accuracy_table,
        _build_transfer_table(summary),
        first_language_table,
        get_lineage(study.study_runs, outcomes),
    ]
    points = {code: list(enumerate(curve, 1)) for code, curve in curves.items()}
    plots = {
        "matrix": plot_heat_map(rows, [*order, UNSEEN], "Accuracy"),
        "curves": plot_lines(points, "Languages seen", "Accuracy"),
    }
    gallery = Gallery.from_evaluations(gallery_evaluations, limit=min(len(order), 8))
    return StudyReport(name, tables, plots, gallery)


def _build_transfer_table(summary: dict[str, Any]) -> Table:
    labels = [*summary["order"], _MEAN]
    columns: dict[str, list[Any]] = {"language": labels}
    for name, values in summary["by_language"].items():
        columns[name] = [*values, summary["means"][name]]
    for name in _TRANSFER_METRICS:
        intervals = summary["intervals"].get(name, {})
        columns[name] = [
            None if value is None else Difference(name, value, intervals.get(label))
            for label, value in zip(labels, columns[name], strict=True)
        ]
    return Table(
        "transfer",
        "Forgetting and transfer",
        list(columns),
        list(zip(*columns.values(), strict=True)),
        "Before and added: a language's accuracy one stage before it is added, and at that stage. "
        "Forgetting: its best accuracy since then minus its final accuracy; choosing the best "
        "stage biases it upward. Backward transfer: final minus added. Forward transfer: before "
        f"minus its accuracy after the first stage. {describe_interval_basis(seed_count=1)}",
    )
