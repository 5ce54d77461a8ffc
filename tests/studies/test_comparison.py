"""Tests of `stedit runs A B` on stored scores and predictions."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from stedit import InputError, compare_runs
from stedit.cli import main
from stedit.config.loader import get_named_styles, load_recipe
from stedit.config.schema import NamedStylesConfig
from stedit.models.model_card import read_card
from stedit.runs.outside_systems import get_image_results, get_model_results, save_label
from stedit.runs.registry import RunStep
from stedit.runs.results import EvaluationConfig, ResultStore
from stedit.storage.path import StoragePath
from stedit.studies.systems import System
from tests.predictions import (
    create_predictions_table,
    store_accuracy,
    store_predictions,
    summarize_table,
)
from tests.support import create_evaluation_result, record_run, run_command


def list_commands(store, *names):
    """Return the suggested commands, without their common prefix and `--store`."""
    missing = compare_runs(*names, store=store).missing
    commands = [shlex.split(command) for entry in missing for command in entry.commands]
    for command in commands:
        assert command[:2] + command[-2:] == ["stedit", "evaluate", "--store", str(store)]
    return [shlex.join(command[2:-2]) for command in commands]


def test_terminal_json_and_report_show_differences_on_every_shared_evaluation(store, capfd):
    first, second = record_run(store, "one"), record_run(store, "two")
    store_accuracy(first, 50, split="test")
    store_accuracy(second, 60, split="test")
    store_accuracy(first, 50)
    store_accuracy(second, 49)
    store_accuracy(second, 90, split="test", fingerprint="other")

    result = run_command(capfd, "runs", "one", "two", f"--store={store}")
    test, validation = result["differences"]
    assert (test["split"], test["reference"], test["system"]) == ("test", "one", "two")
    accuracy = test["metrics"]["accuracy"]
    assert (accuracy["difference"], accuracy["verdict"]) == (pytest.approx(0.1), "better")
    assert validation["metrics"]["score"]["verdict"] == "inconclusive" and not result["missing"]
    assert run_command(capfd, "runs", "one", "two", f"--store={store}") == result

    with pytest.raises(SystemExit, match="0"):
        main(["runs", "two", "one", f"--store={store}"])
    terminal = capfd.readouterr().out
    assert "-0.100 [-0.162, -0.038]  two is better" in terminal
    assert "interval includes zero" in terminal and "ink_error ↓" in terminal
    page = Path(result["report"]).read_text()
    assert "+0.100 [+0.038, +0.162]<td>two is better" in page and "lower is better" in page


def test_names_resolve_to_steps_baselines_and_outside_systems(store, models, tmp_path, monkeypatch):
    run = record_run(store, "one")
    shutil.copytree(models["cooldown"].path, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    labeled = get_image_results(store, StoragePath.parse("/deleted/<b>other"))
    save_label(labeled, "<b>other")
    systems = {
        "one@5": RunStep.from_run(run, 5),
        "overlay": ResultStore.from_predictor_name(store, "overlay"),
        "outputs": get_image_results(store, StoragePath.parse(tmp_path / "outputs")),
        "<b>other": labeled,
        "model": get_model_results(store, read_card(models["cooldown"]).digest),
    }
    for index, results in enumerate([run, *systems.values()]):
        store_accuracy(results, 50 + index)
    comparison = compare_runs("best", *systems, "one", store=store)
    assert [summary.name for summary in comparison.runs] == ["one"]
    assert {
        entry.system: round(100 * entry.metrics["accuracy"].difference)
        for entry in comparison.differences
    } == dict(zip(systems, range(1, 6), strict=True))
    assert "<b>" not in comparison.report.read_bytes().decode()
    assert compare_runs("overlay", "outputs", store=store).differences[0].reference == "overlay"


def test_unknown_or_ambiguous_name_is_an_input_error(store, tmp_path):
    record_run(store, "one")
    for directory in ("/a/outputs", "/b/outputs"):
        save_label(get_image_results(store, StoragePath.parse(directory)), "outputs")
    for name, message in [
        ("typo", "runs: one.*copy, overlay, outputs"),
        ("one@7", "no scores and no checkpoint"),
        ("outputs", "2 systems have the label"),
        (tmp_path, f"stedit evaluate --images {tmp_path}"),
    ]:
        with pytest.raises(InputError, match=message):
            compare_runs("one", name, store=store)


def test_reference_uses_its_default_sampling_settings(store):
    run = record_run(store, "one")
    store_accuracy(run, 50)
    table = create_predictions_table(np.arange(100), accuracy=0)
    sampling = run.get_default_sampling() | {"sampler.steps": 77}
    scores = summarize_table(table).model_copy(update={"sampling": sampling})
    store_predictions(run, table, scores)
    [entry] = compare_runs("one", store=store).differences
    assert (entry.reference, entry.system) == ("one", "one (sampler.steps=77)")

    run.get_predictions_file(scores).delete()
    assert list_commands(store, "one") == [
        "--model one --dataset small --split validation sampler.steps=77"
    ]


def test_command_repeats_every_setting_of_the_evaluation_that_is_not_shared(store):
    first, _ = record_run(store, "one"), record_run(store, "two")
    assert list_commands(store, "one", "copy") == [
        "--model one --dataset small",
        "--model copy --dataset small",
    ]
    table = create_predictions_table([0, 1], accuracy=1)
    config = EvaluationConfig(
        split="singles",
        protocol="reconstruct",
        single_pass=True,
        recognisers={"thai": "my ocr:read"},
    )
    store_predictions(first, table, summarize_table(table).model_copy(update={"setup": config}))
    expected = (
        "--model two --dataset small --split train --protocol reconstruct "
        "--recogniser 'thai=my ocr:read' --single-pass"
    )
    assert list_commands(store, "one", "two") == list_commands(store, "two", "one") == [expected]


def test_run_is_evaluated_on_the_tasks_of_an_image_directory(store):
    store_accuracy(record_run(store, "one"), 50, split="test")
    store_accuracy(get_image_results(store, StoragePath.parse("/outputs")), 50, fingerprint="b")
    assert list_commands(store, "one", "/outputs") == [
        "--model one --dataset small --split validation"
    ]


def test_scores_without_predictions_keep_their_table_and_give_commands(store):
    for name in ("one", "two"):
        record_run(store, name, create_evaluation_result(split="test"))
    comparison = compare_runs("one", "two", store=store)
    assert not comparison.differences and len(comparison.tables[0].rows) == 2
    assert list_commands(store, "one", "two") == [
        "--model one --dataset small",
        "--model two --dataset small",
    ]
    assert "stedit evaluate --model two" in comparison.report.read_bytes().decode()


def test_unfinished_run_gets_no_command_that_would_fail(store):
    store_accuracy(record_run(store, "one"), 50)
    record_run(store, "two", finished=False)
    [missing] = compare_runs("one", "two", store=store).missing
    assert not missing.commands and "two has no model and no checkpoint" in missing.reason


def test_listing_and_comparing_import_no_plugins(store, tmp_path, monkeypatch, capfd):
    (tmp_path / "stored_plugin.py").write_text("def run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    recipe = load_recipe("nano", ["plugins.losses=[stored_plugin:run]"])
    table = create_predictions_table([0, 1], accuracy=1)
    config = EvaluationConfig(recognisers={"latin": "stored_plugin:run"})
    for name in ("one", "two"):
        run = record_run(store, name)
        run.save_record(run.read_record().model_copy(update={"recipe": recipe}))
        store_predictions(run, table, summarize_table(table).model_copy(update={"setup": config}))
    assert len(run_command(capfd, "runs", f"--store={store}")["runs"]) == 2
    assert run_command(capfd, "runs", "one", "two", "copy", f"--store={store}")["differences"]
    assert "stored_plugin" not in sys.modules


def test_unknown_name_is_an_input_error_in_a_store_without_systems(store):
    record_run(store, "one")
    with pytest.raises(InputError, match="runs: one"):
        compare_runs("one", "typo", store=store)


def test_outside_model_is_the_reference_with_its_default_sampling(store):
    results = get_model_results(store, "outside")
    results.save_default_sampling({"sampler.steps": 2})
    table = create_predictions_table(np.arange(100), accuracy=0)
    for steps in (2, 16):
        scores = summarize_table(table).model_copy(update={"sampling": {"sampler.steps": steps}})
        store_predictions(results, table, scores)
    [entry] = compare_runs(results.name, store=store).differences
    assert (entry.reference, entry.system) == (results.name, f"{results.name} (sampler.steps=16)")


def test_restyle_command_gives_the_same_styles():
    styles = NamedStylesConfig(colors=17, fonts=("DejaVuSans", "DejaVuSerif"))
    config = EvaluationConfig(protocol="restyle", looks=styles)
    system = System.from_results(ResultStore(StoragePath.parse("overlay")))
    arguments = shlex.split(system.format_evaluate_command("small", config))
    recipe_name = arguments[arguments.index("--recipe") + 1]
    recipe = load_recipe(recipe_name, [entry for entry in arguments if "=" in entry])
    assert get_named_styles(recipe) == styles
