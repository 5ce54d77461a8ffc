"""stedit's speed as a ratio to a baseline, measured side by side. See docs/benchmarks.md."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import torch
import typer

from benchmarks.speed.timing import Row, Spread
from stedit.cli import options
from stedit.cli.terminal import align_columns
from stedit.config.schema import Device
from stedit.models.cuda_graphs import is_compile_enabled

_ROWS = {
    "edit": ["fast_512", "fast_1024", "few_step", "same_work"],
    "train": ["fast", "paper", "overhead"],
    "serve": ["throughput"],
}
# Two trainers must fit on one GPU together.
_BLOCKS = {("edit", "cuda"): "19,38", ("train", "cuda"): "4,8"}
_DEFAULT_HEADS = {"cpu": 12, "cuda": 24}
# On a CPU, use one worker's local batch: the recipes' global batch would take hours.
_BATCH_OVERRIDES = {"cpu": ["train.workers=1", "train.batch_size=8"], "cuda": []}


def main(
    name: Literal["edit", "train", "serve"],
    overrides: options.Overrides = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Measure only this row. Repeatable.")
    ] = None,
    blocks: Annotated[str | None, typer.Option(help="Block counts, as DOUBLE,SINGLE.")] = None,
    heads: Annotated[int | None, typer.Option(help="Attention heads; FLUX has 24.")] = None,
    turns: Annotated[int, typer.Option(min=1, help="Repetitions of each measurement.")] = 3,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    names = only or _ROWS[name]
    if not set(names) <= set(_ROWS[name]):
        raise typer.BadParameter(f"the rows of {name} are {', '.join(_ROWS[name])}")
    device: Device = "cuda" if torch.cuda.is_available() else "cpu"
    double, single = map(int, (blocks or _BLOCKS.get((name, device), "1,1")).split(","))
    heads = heads or _DEFAULT_HEADS[device]

    def measure_rows(directory: Path) -> Iterator[tuple[str, Row]]:
        if flux_rows := [row for row in names if row not in ("overhead", "throughput")]:
            from benchmarks.speed import editing, training
            from benchmarks.speed.bench import Bench, create_reduced_config

            recipe_overrides = [*_BATCH_OVERRIDES[device], *(overrides or ())]
            config = create_reduced_config(double, single, heads)
            bench = Bench(config, device, directory, turns, recipe_overrides)
            benchmark = editing if name == "edit" else training
            yield from benchmark.measure_rows(bench, flux_rows)
        if "overhead" in names:
            from benchmarks.speed import overhead

            yield "overhead", overhead.measure_row(directory, turns)
        if "throughput" in names:
            from benchmarks.speed import throughput

            yield "throughput", throughput.measure_row(directory, turns)

    rows = {}
    # DeepSpeed logs to whatever is stdout when it is imported.
    with TemporaryDirectory(prefix="stedit-speed-") as directory, redirect_stdout(sys.stderr):
        for row_name, row in measure_rows(Path(directory)):
            rows[row_name] = row
            print(f"{row_name}: {row.ratio}")
    hardware = (
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPUs"
    )
    setting = (
        f"{hardware}, torch {torch.__version__}, FLUX of {double}+{single} blocks and {heads} heads"
    )
    if is_compile_enabled():
        setting += ", compiled"
    if as_json:
        ratios = {name: row.ratio.median for name, row in rows.items()}
        details = {name: row._asdict() for name, row in rows.items()}
        print(json.dumps({"ratios": ratios, "rows": details, "setting": setting}))
    else:
        print(setting, *align_columns(_format_table(rows)), sep="\n")


def _format_table(rows: dict[str, Row]) -> list[list[str]]:
    table = [["", "ratio [range]", "12 B FLOP ratio", "baseline s", "stedit s", "stedit TFLOP/s"]]
    for name, row in rows.items():
        stedit_seconds = Spread.from_values(row.ours)
        flop_ratio = f"{row.flop_ratio:.3g}" if row.flop_ratio else ""
        tflops = f"{row.our_flops / stedit_seconds.median / 1e12:.3g}" if row.our_flops else ""
        seconds = [str(Spread.from_values(row.baseline)), str(stedit_seconds)]
        table.append([name, str(row.ratio), flop_ratio, *seconds, tflops])
    return table


if __name__ == "__main__":
    typer.run(main)
