"""Study plots, encoded as PNG."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from stedit.metrics.directions import DIRECTIONS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stedit.reporting.study_report import Estimate


def _create_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure  # Slow to import.

    return Figure(figsize=(width, height), layout="constrained")


def _encode_png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    png = BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def plot_bars(
    groups: Mapping[str, Mapping[str, Mapping[str, Estimate]]],
    metric_names: Sequence[str],
    legend_title: str,
) -> bytes:
    """Plot `groups[group][series][metric]` as bars with intervals, in one panel per metric."""
    from matplotlib.patches import Patch

    figure = _create_figure(11, 3.8)
    series_names = dict.fromkeys(series for group in groups.values() for series in group)
    colors = {series: f"C{index}" for index, series in enumerate(series_names)}
    subplots = figure.subplots(1, len(metric_names), sharey=True)
    for name, axes in zip(metric_names, subplots, strict=True):
        for row, group in enumerate(groups.values()):
            for bar_index, (series, estimates) in enumerate(group.items()):
                if name in estimates:
                    y = row + 0.26 * (bar_index - (len(group) - 1) / 2)
                    axes.barh(y, estimates[name].value, 0.24, color=colors[series])
                    interval = estimates[name].interval or (0, 0)
                    axes.plot(interval, (y, y), color="black", linewidth=1)
        title = f"{name.replace('_', ' ').capitalize()} ({DIRECTIONS[name]} is better)"
        axes.set(title=title, xlim=(0, None))
    subplots[0].set(yticks=range(len(groups)), yticklabels=list(groups))
    subplots[0].set_ylim(len(groups) - 0.5, -0.5)
    handles = [Patch(color=color, label=series) for series, color in colors.items()]
    figure.legend(handles=handles, title=legend_title, loc="outside right center", frameon=False)
    return _encode_png(figure)


def plot_lines(
    series: Mapping[str, Sequence[tuple[float, float | None]]], x_label: str, y_label: str
) -> bytes:
    """Plot one line per entry of `series`. A y value of None leaves a gap."""
    figure = _create_figure(8, 4.2)
    axes = figure.subplots()
    for index, (name, points) in enumerate(series.items()):
        marker = "os^Dv"[index // 10 % 5]  # The color cycle repeats after ten lines.
        x, y = np.array(points, float).reshape(-1, 2).T
        axes.plot(x, y, marker=marker, ms=4, label=name)
    axes.set(xlabel=x_label, ylabel=y_label)
    if 0 < len(series) <= 32:
        column_count = 2 if len(series) > 16 else 1
        figure.legend(loc="outside right center", frameon=False, ncols=column_count)
    return _encode_png(figure)


def plot_heat_map(
    rows: Mapping[str, Sequence[float | None]], columns: Sequence[str], title: str
) -> bytes:
    """Plot `rows` of fractions from 0 to 1 as an annotated heat map. None is left blank."""
    figure = _create_figure(2 + 0.55 * len(columns), 1.2 + 0.3 * len(rows))
    axes = figure.subplots()
    values = np.array(list(rows.values()), float)
    axes.imshow(values, vmin=0, vmax=1, cmap="Blues", aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        text = "" if np.isnan(value) else f"{value:.2f}"
        color = "white" if value > 0.6 else "black"
        axes.text(column, row, text, color=color, ha="center", va="center", size=8)
    axes.set(title=title, xticks=range(len(columns)), xticklabels=columns)
    axes.set(yticks=range(len(rows)), yticklabels=list(rows))
    return _encode_png(figure)
