"""The paper's Tables 3 and 7: each prompt on or off, with no, unpaired or paired cooldown."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

from stedit.config.loader import load_recipe
from stedit.config.schema import ObjectiveConfig, PromptsConfig, Recipe
from stedit.metrics.paired_differences import PairedDifference
from stedit.reporting.difference_tables import create_difference_cell, describe_interval_basis
from stedit.reporting.plots import plot_bars
from stedit.reporting.run_report import get_caveats
from stedit.reporting.study_report import (
    Estimate,
    Gallery,
    MetricValue,
    StudyReport,
    Table,
    compute_estimates,
)
from stedit.runs.results import METRICS, EvaluationResult
from stedit.studies.graph import Outcomes, StudyRun, collect_scores, compare_study_runs, get_lineage

Cooldown = Literal["none", "unpaired", "paired"]
_PLOTTED_METRICS = ("accuracy", "copy_rate", "ink_error")


class Claim(NamedTuple):
    """A finding of the paper: `metric` changes in one direction between two cells, by title."""

    text: str
    metric: str
    from_cell: str
    to_cell: str
    expects_increase: bool


_CLAIMS = (
    Claim(
        "The glyph prompt teaches writing",
        "accuracy",
        "text, none",
        "text+glyph, none",
        expects_increase=True,
    ),
    Claim(
        "Style on unpaired data teaches copying",
        "copy_rate",
        "text+glyph, unpaired",
        "text+glyph+style, unpaired",
        expects_increase=True,
    ),
    Claim(
        "A paired cooldown repairs that",
        "copy_rate",
        "text+glyph+style, unpaired",
        "text+glyph+style, paired",
        expects_increase=False,
    ),
    Claim(
        "The style prompt keeps the colour",
        "ink_error",
        "text+glyph, paired",
        "text+glyph+style, paired",
        expects_increase=False,
    ),
)


class Finding(NamedTuple):
    """The paired test of one claim. `difference` is None if a cell lacks the claim's metric."""

    claim: Claim
    difference: PairedDifference | None

    @property
    def result(self) -> Literal["supported", "contradicted", "inconclusive", "untested"]:
        if self.difference is None or self.difference.verdict is None:
            return "untested"
        if self.difference.verdict == "inconclusive":
            return "inconclusive"
        has_increased = self.difference.difference > 0
        return "supported" if has_increased == self.claim.expects_increase else "contradicted"

    def to_dict(self) -> dict[str, Any]:
        """Return the finding for `--json`."""
        return {
            "claim": self.claim.text,
            "from": self.claim.from_cell,
            "to": self.claim.to_cell,
            "result": self.result,
            "difference": self.difference.to_dict() if self.difference else None,
        }


class Cell(NamedTuple):
    """One configuration in the ablation grid."""

    glyph: bool
    style: bool
    cooldown: Cooldown
    objective: str = "flow"
    final: bool = False
    """Whether this is the paper's final recipe, which pretrains without the style prompt."""

    @property
    def prompts(self) -> str:
        names = ["text"]
        if self.glyph:
            names.append("glyph")
        if self.style:
            names.append("style")
        return "+".join(names)

    @property
    def title(self) -> str:
        return f"final, {self.objective}" if self.final else f"{self.prompts}, {self.cooldown}"


CELLS = (
    *(
        Cell(glyph, style, cooldown)
        for style, glyph, cooldown in product((False, True), (False, True), get_args(Cooldown))
    ),
    *(Cell(True, True, "paired", objective, final=True) for objective in ("flow", "bridge")),
)
type Grid = dict[Cell, list[StudyRun]]
"""Each cell's runs, one per seed."""


def design_study(recipe: Recipe, pair_count: int, seed_count: int) -> Grid:
    """Return the runs of every cell for `seed_count` consecutive seeds.

    Every cooldown has the step count of `recipe`'s cooldown on `pair_count` paired samples.
    """
    cooldown_steps = recipe.with_phase_length("cooldown", pair_count).get_step_count("cooldown")
    grid: Grid = {cell: [] for cell in CELLS}
    for seed in range(recipe.seed, recipe.seed + seed_count):
        for cell in CELLS:
            phase = "pretrain" if cell.cooldown == "none" else "cooldown"
            prompts = PromptsConfig(glyph=cell.glyph, style=cell.style)
            overrides = [f"seed={seed}", f"{phase}.prompts={prompts.model_dump_json()}"]
            parent = None
            if phase == "cooldown":
                objective = _get_cooldown_objective(recipe, cell)
                overrides += [
                    f"cooldown.steps={cooldown_steps}",
                    f"cooldown.paired={cell.cooldown == 'paired'}",
                    f"cooldown.objective={objective.model_dump_json()}",
                ]
                parent = grid[Cell(cell.glyph, cell.style and not cell.final, "none")][-1]
            title = f"{cell.title}, seed {seed}" if seed_count > 1 else cell.title
            cell_recipe = load_recipe(parent.recipe if parent else recipe, overrides)
            grid[cell].append(StudyRun(title, cell_recipe, parent, cell._asdict() | {"seed": seed}))
    return grid


def _get_cooldown_objective(recipe: Recipe, cell: Cell) -> ObjectiveConfig:
    """Return the cooldown objective for `cell`.

    A bridge's timestep distribution does not suit a flow, which then uses the pretraining settings.
    """
    objective = recipe.get_phase_config("cooldown").objective
    if cell.objective == "flow" and objective.kind == "bridge":
        objective = recipe.pretrain.objective
    return objective.model_copy(update={"kind": cell.objective})


def list_cells(grid: Grid, outcomes: Outcomes) -> list[dict[str, Any]]:
    """Return one record per cell for `--json`. A failed cell's metrics are None."""
    cells = []
    for cell, study_runs in grid.items():
        scores = collect_scores(study_runs, outcomes)
        estimates = compute_estimates(scores)
        cell_outcomes = [outcomes[study_run] for study_run in study_runs]
        record = cell._asdict()
        for name in METRICS:
            record[name] = estimates[name].value if name in estimates else None
        record["intervals"] = {
            name: estimate.interval for name, estimate in estimates.items() if estimate.interval
        }
        record["seeds"] = len(scores)
        record["runs"] = [outcome.run.name for outcome in cell_outcomes if outcome.run]
        record["error"] = next((outcome.error for outcome in cell_outcomes if outcome.error), None)
        cells.append(record)
    return cells


def evaluate_claims(grid: Grid, outcomes: Outcomes) -> list[Finding]:
    """Test each of the paper's claims by the paired difference between its two cells."""
    runs_by_title = {cell.title: study_runs for cell, study_runs in grid.items()}
    findings = []
    for claim in _CLAIMS:
        differences = compare_study_runs(
            runs_by_title[claim.from_cell], runs_by_title[claim.to_cell], outcomes, [claim.metric]
        )
        findings.append(Finding(claim, differences.get(claim.metric)))
    return findings


def build_report(
    study: str,
    grid: Grid,
    outcomes: Outcomes,
    references: Mapping[str, EvaluationResult],
    findings: Sequence[Finding],
) -> StudyReport:
    """Return the study's tables, plot and gallery. `references` has the baselines' scores."""
    scores_by_cell = {
        cell: collect_scores(study_runs, outcomes) for cell, study_runs in grid.items()
    }
    estimates = {cell: compute_estimates(runs) for cell, runs in scores_by_cell.items()}
    rows = {cell.title: row for cell, row in estimates.items()}
    rows |= {name: compute_estimates([scores]) for name, scores in references.items()}
    columns = [
        name for name in METRICS if name != "ceiling" and any(name in row for row in rows.values())
    ]
    seed_count = len(grid[CELLS[0]])
    interval_basis = f"{seed_count} seeds" if seed_count > 1 else "the samples of one seed"
    notes = [f"Values in brackets are 95% confidence intervals over {interval_basis}."]
    notes += [
        f"{cell.title} has only {len(runs)}."
        for cell, runs in scores_by_cell.items()
        if 0 < len(runs) < seed_count
    ]
    if scores := next((runs[0] for runs in scores_by_cell.values() if runs), None):
        notes += [f"{scores.samples} test regions of {scores.dataset}, {scores.setup.title}."]
        notes += [f"The ceiling is {scores.format_with_interval('ceiling')}.", *get_caveats(scores)]
    table = Table(
        "cells",
        "Prompts and cooldown (the paper's Tables 3 and 7)",
        ["prompts, cooldown", *columns],
        [[title, *map(row.get, columns)] for title, row in rows.items()],
        " ".join(notes),
    )
    groups: dict[str, dict[str, dict[str, Estimate]]] = {}
    for cell, row in estimates.items():
        series = "paired, bridge" if cell.objective == "bridge" else cell.cooldown
        groups.setdefault("final recipe" if cell.final else cell.prompts, {})[series] = row
    evaluations = {
        cell.title: outcomes[study_runs[0]].evaluation for cell, study_runs in grid.items()
    }
    all_runs = [study_run for study_runs in grid.values() for study_run in study_runs]
    tables = [table, _build_findings_table(findings, seed_count), get_lineage(all_runs, outcomes)]
    plots = {"ablation": plot_bars(groups, _PLOTTED_METRICS, "Cooldown")}
    return StudyReport(study, tables, plots, Gallery.from_evaluations(evaluations))


def _build_findings_table(findings: Sequence[Finding], seed_count: int) -> Table:
    rows = []
    for finding in findings:
        claim, difference = finding
        before = after = change = None
        if difference:
            before = MetricValue(claim.metric, difference.reference_value)
            after = MetricValue(claim.metric, difference.value)
            change = create_difference_cell(difference)
        cells = [claim.from_cell, before, claim.to_cell, after]
        rows.append([claim.text, claim.metric, *cells, change, finding.result])
    return Table(
        "findings",
        "The paper's findings",
        ["claim", "figure", "from", "value", "to", "new value", "difference", "result"],
        rows,
        f"{describe_interval_basis(seed_count)} Inconclusive: the interval includes zero.",
    )
