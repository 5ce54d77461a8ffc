import pytest

from stedit.config.loader import load_recipe
from stedit.runs.results import Evaluation
from stedit.studies import ablation
from stedit.studies.graph import StudyOutcome
from tests.support import create_evaluation_result


def test_grid_has_four_pretrainings_eight_cooldowns_and_final_recipe():
    grid = ablation.design_study(load_recipe(), pair_count=100, seed_count=1)
    cells, study_runs = list(grid), [study_run for [study_run] in grid.values()]
    assert len({cell[:3] for cell in cells[:12]}) == 12
    assert [study_run.phase for study_run in study_runs[:12]].count("pretrain") == 4
    for cell, study_run in zip(cells, study_runs, strict=True):
        phase_config = study_run.recipe.get_phase_config(study_run.phase)
        assert (phase_config.prompts.glyph, phase_config.prompts.style) == (cell.glyph, cell.style)
        assert (
            phase_config.paired == (cell.cooldown == "paired")
            and phase_config.objective.kind == cell.objective
        )
        assert study_run.recipe.data == study_runs[0].recipe.data
        if study_run.parent:
            parent_prompts = study_run.parent.recipe.pretrain.prompts
            assert study_run.parent in study_runs[: study_runs.index(study_run)]
            assert (parent_prompts.glyph, parent_prompts.style) == (
                cell.glyph,
                cell.style and not cell.final,
            )


def test_unpaired_cooldown_has_paired_step_count_and_no_bridge_objective():
    grid = ablation.design_study(load_recipe("paper"), pair_count=4000, seed_count=1)
    cooldown_recipes = {
        cell: study_run.recipe for cell, [study_run] in grid.items() if study_run.parent
    }
    assert {recipe.get_step_count("cooldown") for recipe in cooldown_recipes.values()} == {625}
    assert {r.cooldown.objective.time for c, r in cooldown_recipes.items() if not c.final} == {
        "logit_normal"
    }
    assert [
        cell.final for cell, r in cooldown_recipes.items() if r.cooldown.objective.kind == "bridge"
    ] == [True]


def test_report_aggregates_seeds_and_has_no_value_for_failed_cell():
    grid = ablation.design_study(load_recipe(), pair_count=100, seed_count=3)
    outcomes = {
        study_run: StudyOutcome(
            evaluation=Evaluation(
                scores=create_evaluation_result(0.5 + study_run.recipe.seed / 10), examples=[]
            )
        )
        for study_runs in grid.values()
        for study_run in study_runs
    }
    outcomes |= dict.fromkeys(grid[ablation.CELLS[1]], StudyOutcome(error="diverged"))
    first, failed, *_ = ablation.list_cells(grid, outcomes)
    assert first["accuracy"] == pytest.approx(0.6) and first["seeds"] == 3
    assert first["intervals"]["accuracy"] == pytest.approx((0.352, 0.848), abs=0.001)
    assert (failed["accuracy"], failed["error"]) == (None, "diverged")
    findings = ablation.evaluate_claims(grid, outcomes)
    assert {finding.result for finding in findings} == {"untested"}
    table = ablation.build_report("grid", grid, outcomes, {}, findings).tables[0].format_rows()
    assert table[0][1] == "accuracy ↑"
    assert (table[1][1], table[2][1]) == ("0.600 [0.352, 0.848]", "-")
