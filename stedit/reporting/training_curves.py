"""A run's training and validation curves, as SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

from stedit.metrics.directions import DIRECTIONS
from stedit.runs.history import History, StepLog, ValidationLog
from stedit.runs.registry import BranchPoint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_COLUMN_COUNT = 3
_MAX_MARKED_POINTS = 100
_VALIDATION_METRICS = ("score", "accuracy", "ink_error", "style_match")

type _Points = list[tuple[int, float]]
type _Panels = dict[str, dict[int, _Points]]
"""The points of each panel by its title, and then by segment index."""


class HistorySegment(NamedTuple):
    """One run's part of the curves."""

    name: str
    history: History
    branched_from: BranchPoint | None
    step_offset: int
    """The number of steps that precede the run's step 0 on the axis."""


def plot_training_curves(segments: Sequence[HistorySegment]) -> bytes | None:
    """Plot the loss and its terms, gradient norm, learning rate, speed and memory, if logged."""
    panels = _collect_panels(segments, lambda history: history.logs, _get_training_values)
    return _plot_panels(panels, segments)


def plot_validation_curves(segments: Sequence[HistorySegment]) -> bytes | None:
    """Plot the loss and the scores of the validations during training, if there were any."""
    panels = _collect_panels(segments, lambda history: history.validations, _get_validation_values)
    return _plot_panels(panels, segments)


def _get_training_values(log: StepLog) -> dict[str, float | None]:
    values: dict[str, float | None] = {"Loss (lower is better)": log.loss}
    if len(log.loss_terms) > 1:  # A single term equals the loss.
        values |= {f"Loss term: {name}": value for name, value in log.loss_terms.items()}
    values |= {f"Callback: {name}": value for name, value in log.plugin_metrics.items()}
    return values | {
        "Gradient norm": log.gradient_norm,
        "Learning rate": log.learning_rate,
        "Samples per second": log.samples_per_second,
        "Peak memory (GiB)": log.peak_memory_gib,
    }


def _get_validation_values(log: ValidationLog) -> dict[str, float | None]:
    values: dict[str, float | None] = {"Validation loss (lower is better)": log.loss}
    for name in _VALIDATION_METRICS:
        title = f"{name.replace('_', ' ').capitalize()} ({DIRECTIONS[name]} is better)"
        values[title] = getattr(log.scores, name, None)
    return values


def _collect_panels[Log: (StepLog, ValidationLog)](
    segments: Sequence[HistorySegment],
    get_logs: Callable[[History], Iterable[Log]],
    get_values: Callable[[Log], dict[str, float | None]],
) -> _Panels:
    """Return the panels that have any value. The last segment, the run's own, sets their order."""
    panels: _Panels = defaultdict(lambda: defaultdict(list))
    for index, segment in reversed(list(enumerate(segments))):
        for log in get_logs(segment.history):
            for title, value in get_values(log).items():
                if value is not None:
                    panels[title][index].append((segment.step_offset + log.step, value))
    return panels


def _plot_panels(panels: _Panels, segments: Sequence[HistorySegment]) -> bytes | None:
    if not panels:
        return None
    from matplotlib.figure import Figure  # Slow to import, and only runs have curves.

    row_count = math.ceil(len(panels) / _COLUMN_COUNT)
    height = 2.5 * row_count + 0.4
    figure = Figure(figsize=(11, height))
    # Fixed margins, because an automatic layout draws the figure twice.
    figure.subplots_adjust(0.06, 0.5 / height, 0.99, 1 - 0.7 / height, wspace=0.25, hspace=0.6)
    lines_by_label: dict[str, Line2D] = {}
    for panel_index, (title, points_by_segment) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, panel_index)
        _draw_panel(axes, points_by_segment, segments)
        axes.set_title(title, fontsize=11, y=1)
        lines_by_label |= {str(line.get_label()): line for line in axes.lines}
    figure.legend(
        list(lines_by_label.values()),
        list(lines_by_label),
        loc="upper left",
        ncols=4,
        frameon=False,
    )
    svg = BytesIO()
    figure.savefig(svg, format="svg")
    return svg.getvalue()


def _draw_panel(
    axes: Axes, points_by_segment: dict[int, _Points], segments: Sequence[HistorySegment]
) -> None:
    for index, points in sorted(points_by_segment.items()):
        name, _, branched_from, step_offset = segments[index]
        marker = "." if len(points) <= _MAX_MARKED_POINTS else ""
        color = "C0" if index == len(segments) - 1 else "0.6"
        steps, values = zip(*points, strict=True)
        axes.plot(steps, values, marker=marker, ms=4, color=color, label=name)
        if branched_from:
            label = f"{name} branches from {branched_from}"
            axes.axvline(step_offset + branched_from.step, color="C1", ls="--", lw=1, label=label)
    axes.set_xlabel("Step, including the parent's" if len(segments) > 1 else "Step")
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.locator_params(axis="y", nbins=5)
    axes.ticklabel_format(useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
