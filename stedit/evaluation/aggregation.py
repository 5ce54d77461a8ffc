"""Aggregation of per-region outcomes into metrics: overall, by language and by text length."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from stedit.evaluation import anytext
from stedit.languages import Script
from stedit.metrics.cluster_statistics import ClusterStatistics
from stedit.metrics.image_quality import (
    MAX_PSNR,
    REGION_METRICS,
    ImageOutcome,
    PerceptualOutcome,
    RegionOutcome,
)
from stedit.ocr.recognizers import Recognizers
from stedit.runs.results import METRICS_VERSION, EvaluationConfig, EvaluationResult, MetricValues

if TYPE_CHECKING:
    from stedit.metrics.perceptual import FrechetAccumulator

_MAX_MISSING_NAMES = 1000
_LENGTH_BUCKETS = {"1-3": 1, "4-6": 4, "7-10": 7, "11-16": 11, "17+": 17}
_PROPORTION_METRICS = (
    "accuracy",
    "ceiling",
    "copy_rate",
    "style_match",
    "color_match",
    "font_match",
)
_METRIC_BOUNDS = {"ned": (0.0, 1.0), "ssim": (-1.0, 1.0), "psnr": (0.0, MAX_PSNR)}


class _GroupAggregator:
    """The running statistics of one group of regions, such as those of one language."""

    def __init__(self) -> None:
        self._region_count = 0
        self._statistics = {name: ClusterStatistics() for name in (*REGION_METRICS, "lpips")}
        self._frechet: FrechetAccumulator | None = None

    def add_regions(self, regions: Sequence[RegionOutcome]) -> None:
        """Add all of one image's regions that belong to this group."""
        self._region_count += len(regions)
        rows = [region.metrics for region in regions]
        for name in REGION_METRICS:
            self._statistics[name].add_cluster([row[name] for row in rows if name in row])

    def add_perceptual_outcome(self, outcome: PerceptualOutcome) -> None:
        from stedit.metrics.perceptual import FrechetAccumulator  # Imports torchvision.

        self._frechet = self._frechet or FrechetAccumulator()
        self._frechet.add_outcome(outcome)
        self._statistics["lpips"].add_cluster([outcome.lpips])

    def compute_metrics(self) -> MetricValues:
        """Return the means and their confidence intervals."""
        means: dict[str, Any] = dict.fromkeys(self._statistics)
        intervals = {}
        for name, statistics in self._statistics.items():
            if not statistics.value_count:
                continue
            means[name] = statistics.mean
            if name in _PROPORTION_METRICS:
                intervals[name] = statistics.compute_proportion_interval()
            elif interval := statistics.compute_mean_interval():
                lower_bound, upper_bound = _METRIC_BOUNDS.get(name, (0.0, interval[1]))
                intervals[name] = max(interval[0], lower_bound), min(interval[1], upper_bound)
        if self._frechet and self._statistics["lpips"].value_count > 1:
            means["fid"] = self._frechet.compute_distance()
        return MetricValues(
            samples=self._region_count,
            unmeasured=self._region_count - self._statistics["accuracy"].value_count,
            intervals=intervals,
            **means,
        )


class OutcomeAggregator:
    """Aggregates a stream of outcomes, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self.image_count = 0
        self._missing_count = 0
        self._missing_names: list[str] = []
        self._scripts: set[Script] = set()
        self._overall = _GroupAggregator()
        self._by_language = defaultdict[str, _GroupAggregator](_GroupAggregator)
        self._by_length = defaultdict[str, _GroupAggregator](_GroupAggregator)

    def add_images(self, images: Iterable[ImageOutcome]) -> None:
        for image in images:
            self.image_count += 1
            if image.is_missing:
                self._missing_count += 1
                if self._missing_count <= _MAX_MISSING_NAMES:
                    self._missing_names.append(image.name)
            self._scripts.update(region.script for region in image.regions)
            self._overall.add_regions(image.regions)
            _add_to_groups(self._by_language, image.regions, lambda region: region.language)
            _add_to_groups(self._by_length, image.regions, _get_length_bucket)
            if image.perceptual:
                self._overall.add_perceptual_outcome(image.perceptual)
                self._by_language[image.language].add_perceptual_outcome(image.perceptual)

    def compute_result(
        self, config: EvaluationConfig, dataset: str, fingerprint: str
    ) -> EvaluationResult:
        """Return the metrics, and why any of them are not comparable with the paper's."""
        recognizers = Recognizers(config.recognisers)
        names = {script: recognizers.get_name(script) for script in sorted(self._scripts)}
        backbones = _describe_backbones(config, dataset, self.image_count)
        by_language = {
            language: self._by_language[language].compute_metrics()
            for language in sorted(self._by_language)
        }
        by_length = {
            bucket: self._by_length[bucket].compute_metrics()
            for bucket in _LENGTH_BUCKETS
            if bucket in self._by_length
        }
        if len(by_language) == 1:
            [overall] = by_language.values()
        else:
            overall = self._overall.compute_metrics()
        return EvaluationResult(
            **dict(overall),
            setup=config,
            dataset=dataset,
            fingerprint=fingerprint,
            images=self.image_count,
            missing=self._missing_count,
            missing_images=self._missing_names,
            recognisers=names,
            backbones=backbones,
            not_comparable=_find_incomparable_metrics(config, names.values(), backbones),
            by_language=by_language,
            by_length=by_length,
            metrics_version=METRICS_VERSION,
            pipeline=config.pipeline,
        )


def aggregate_outcomes(
    images: Iterable[ImageOutcome], config: EvaluationConfig, dataset: str, fingerprint: str
) -> EvaluationResult:
    """Return the metrics of `images`, and why any of them are not comparable with the paper's."""
    aggregator = OutcomeAggregator()
    aggregator.add_images(images)
    return aggregator.compute_result(config, dataset, fingerprint)


def is_current(result: EvaluationResult) -> bool:
    """Return whether `result` used the current metrics version and this machine's recognizers."""
    recognizers = Recognizers(result.setup.recognisers)
    return result.metrics_version == METRICS_VERSION and all(
        recognizers.get_name(script) == name for script, name in result.recognisers.items()
    )


def _describe_backbones(config: EvaluationConfig, dataset: str, image_count: int) -> dict[str, str]:
    """Return the networks and reference images of LPIPS and FID, if those are enabled."""
    if not config.inception:
        return {}
    from stedit.metrics.perceptual import INCEPTIONS, VGG  # Imports torchvision.

    return {
        "lpips": VGG,
        "fid": INCEPTIONS[config.inception],
        "fid_reference": f"the {image_count} true images of {dataset}, {config.split}",
    }


def _find_incomparable_metrics(
    config: EvaluationConfig, recognizer_names: Iterable[str | None], backbones: dict[str, str]
) -> dict[str, str]:
    """Return the reason that a metric is not comparable with the paper's, by metric name."""
    reasons: dict[str, str] = {}
    published = ["accuracy", "ned"]
    if config.inception:
        published += ["lpips", "fid"]
    if config.limit:
        reasons |= dict.fromkeys(published, f"measured on a subset (--limit {config.limit})")
    if config.preset != "anytext":
        reasons |= dict.fromkeys(published, "not under --preset anytext")
    other_recognizers = sorted(set(filter(None, recognizer_names)) - {anytext.RECOGNIZER})
    if other_recognizers:
        reason = f"read by {', '.join(other_recognizers)}, not by {anytext.RECOGNIZER}"
        reasons |= dict.fromkeys(("accuracy", "ned"), reason)
    if config.inception and config.inception != "pytorch-fid":
        reasons["fid"] = f"on {backbones['fid']}; add --inception pytorch-fid"
    return reasons


def _get_length_bucket(outcome: RegionOutcome) -> str:
    index = bisect_right(list(_LENGTH_BUCKETS.values()), outcome.length) - 1
    return list(_LENGTH_BUCKETS)[index]


def _add_to_groups(
    groups: defaultdict[str, _GroupAggregator],
    regions: Sequence[RegionOutcome],
    get_group_name: Callable[[RegionOutcome], str],
) -> None:
    """Add each of one image's `regions` to its group."""
    for name in set(map(get_group_name, regions)):
        groups[name].add_regions([region for region in regions if get_group_name(region) == name])
