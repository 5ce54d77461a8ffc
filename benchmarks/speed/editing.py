"""End-to-end latency of one edit, including the encoders and the decoder."""

from functools import partial

from benchmarks.speed import baseline
from benchmarks.speed.bench import Bench, create_job
from benchmarks.speed.timing import Row, Rows, measure_interleaved
from stedit.config.loader import load_recipe
from stedit.config.schema import Recipe
from stedit.inference.editor import Editor
from stedit.models.flux.component_configs import FILL_DEV, FILL_DEV_CONFIG
from stedit.models.model_card import ModelCard
from stedit.models.registry import get_model_spec

_FEW_STEPS = ("cooldown.objective.kind=bridge", "sampler.steps=4")


def measure_rows(bench: Bench, names: list[str]) -> Rows:
    fast, paper = bench.load_recipe("fast"), bench.load_recipe("paper")
    for recipe, sides, strip in (
        (fast, {"fast_512": 512, "fast_1024": 1024}, None),
        (bench.load_recipe("fast", *_FEW_STEPS), {"few_step": 512}, None),
        (paper, {"same_work": 512}, paper.inputs.image_size[1] - 512),
    ):
        selected = {name: side for name, side in sides.items() if name in names}
        if not selected:
            continue
        card = ModelCard.from_recipe(recipe, "cooldown")
        editor = Editor(card, bench.get_weights(recipe), bench.device)
        for name, side in selected.items():
            strip_height = strip or baseline.get_strip_height(side)
            yield name, _compare_with_baseline(bench, editor, recipe, side, strip_height)
        del editor
        bench.release_memory()


def _compare_with_baseline(
    bench: Bench, editor: Editor, recipe: Recipe, side: int, strip: int
) -> Row:
    job = create_job(side)
    seconds = measure_interleaved(
        {
            "baseline": partial(baseline.edit_image, bench.pipeline, job, strip),
            "ours": partial(editor.edit, job.image, job.text, box=job.box),
        },
        bench.repetition_count,
    )
    baseline_flops = baseline.estimate_flops(FILL_DEV_CONFIG, side, strip, baseline.STEP_COUNT)
    full_size_flops = _estimate_flops(load_recipe(recipe, [f"model.base={FILL_DEV}"]))
    return Row(
        seconds["baseline"],
        seconds["ours"],
        baseline_flops / full_size_flops,
        _estimate_flops(recipe),
    )


def _estimate_flops(recipe: Recipe) -> int:
    """Return one edit's FLOPs. The decoder counts as two encodes and replaces the target encode."""
    architecture = get_model_spec(recipe.inputs, recipe.model)
    encoding = architecture.estimate_encoder_flops(recipe.get_phase_config("cooldown"))
    decoding = architecture.estimate_encoder_size(1).image_flops
    return recipe.sampler.steps * architecture.size.flops + encoding + decoding
