import json
import subprocess
import sys

import pytest

from stedit.cli import main


@pytest.fixture
def plan(capsys):
    def run_plan(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["plan", "--json", *arguments])
        assert exit_info.value.code == 0
        return json.loads(capsys.readouterr().out)

    return run_plan


def test_paper_recipe_fits_on_eight_gpus_with_encoders(plan):
    paper = plan("--recipe=paper")
    # FLUX.1-Fill-dev's parameter count; 32×42 patches of the 512×672 canvas, and 512 text tokens.
    assert (paper["parameters"], paper["tokens"]) == (11_902_391_360, 32 * 42 + 512)
    assert paper["fits"] and paper["cluster"]["gpus"] == 8
    assert paper["gpu_memory_gib"] == pytest.approx(sum(paper["gpu_memory_parts"].values()))
    assert paper["gpu_memory_parts"]["encoders"] > 9
    # Samples / batch size: 1 epoch of 3,000,000 images, and 10 epochs of 4,000 pairs.
    assert [phase["steps"] for phase in paper["phases"].values()] == [3_000_000 / 64, 40_000 / 64]
    assert paper["storage_gib"] < 1000


def test_estimates_depend_on_recipe_and_cluster_size(plan):
    paper, fast, paper_16_gpus = (
        plan("--recipe=paper"),
        plan("--recipe=fast"),
        plan("--recipe=paper", "--gpus=16"),
    )
    # 256 patches of the 512×128 window, and 64 text tokens.
    assert fast["tokens"] == 256 + 64 and fast["hours"] < paper["hours"] / 5
    assert paper_16_gpus["hours"] == pytest.approx(paper["hours"] / 2)
    assert plan("--recipe=lora", "--gpu-memory=48")["fits"]
    assert "--recipe lora" in plan("--recipe=paper", "--gpus=1")["problems"][0]
    assert plan("--recipe=paper", "--gpus=1", "train.offload=optimizer")["fits"]
    assert plan("--recipe=paper", "--gpus=4", "train.workers=8")["problems"] == [
        "It needs 8 GPUs, not 4."
    ]


def test_estimates_use_prepared_dataset_sizes(plan, dataset):
    estimate = plan("--recipe=paper", f"--dataset={dataset.directory}")
    assert [phase["steps"] for phase in estimate["phases"].values()] == [1024 / 64, 20480 / 64]
    assert estimate["storage_parts"]["shards"] * 2**30 == dataset.directory.compute_total_size()


def test_plan_imports_neither_torch_nor_huggingface_hub():
    code = "import atexit, sys, stedit.cli; atexit.register(lambda: print(*sys.modules))"
    command = [sys.executable, "-c", f"{code}; stedit.cli.main(['plan', '--recipe=paper'])"]
    output_tokens = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.split()
    assert "stedit.estimation.memory" in output_tokens and not {"torch", "huggingface_hub"} & set(
        output_tokens
    )
