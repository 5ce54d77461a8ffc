"""Tables of paired differences, for run comparisons and studies."""

from collections.abc import Mapping
from typing import Any

from stedit.metrics.directions import DIRECTIONS
from stedit.metrics.paired_differences import PairedDifference
from stedit.reporting.study_report import Difference, MetricValue, Table

DIFFERENCE_NOTE = (
    "Differences are paired on the same images. Brackets give 95% confidence intervals, resampled "
    "by image."
)
_COLUMNS = ("metric", "better if", "reference", "value", "difference", "result")


def describe_interval_basis(seed_count: int) -> str:
    """Return `DIFFERENCE_NOTE`, and whether the intervals cover the variation between seeds."""
    if seed_count > 1:
        return f"{DIFFERENCE_NOTE} They include the variation between {seed_count} seeds."
    return f"{DIFFERENCE_NOTE} They exclude the variation between training seeds."


def describe_verdict(difference: PairedDifference, reference: str, system: str) -> str:
    """Return which of `reference` and `system` is better, or why neither is."""
    match difference.verdict:
        case "better":
            return f"{system} is better"
        case "worse":
            return f"{reference} is better"
        case "inconclusive":
            return "interval includes zero"
        case None:
            return "no interval"


def create_difference_cell(difference: PairedDifference) -> Difference:
    return Difference(difference.metric, difference.difference, difference.interval)


def _build_row(difference: PairedDifference, reference: str, system: str) -> list[Any]:
    """Return the cells of `_COLUMNS`."""
    return [
        difference.metric,
        DIRECTIONS[difference.metric],
        MetricValue(difference.metric, difference.reference_value),
        MetricValue(difference.metric, difference.value),
        create_difference_cell(difference),
        describe_verdict(difference, reference, system),
    ]


def build_difference_table(
    name: str,
    title: str,
    reference: str,
    differences: Mapping[str, Mapping[str, PairedDifference]],
    note: str,
) -> Table:
    """Return one row per system and metric of `differences`, which are from `reference`."""
    rows = [
        [system, *_build_row(difference, reference, system)]
        for system, by_metric in differences.items()
        for difference in by_metric.values()
    ]
    return Table(name, title, ["system", *_COLUMNS], rows, note)


def dump_differences(differences: Mapping[str, PairedDifference]) -> dict[str, Any]:
    """Return `differences` for `--json`, by metric name."""
    return {metric: difference.to_dict() for metric, difference in differences.items()}
