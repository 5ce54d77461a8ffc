"""Evaluation settings and results, and their storage."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict, Field

from stedit.config.schema import NamedStylesConfig, Protocol, SamplingSettings, Split
from stedit.console import warn_once
from stedit.errors import InputError
from stedit.languages import Script
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel, compute_hash

BASELINE_NAMES = ("copy", "overlay")
METRICS = (
    "accuracy",
    "ceiling",
    "ned",
    "copy_rate",
    "ink_error",
    "style_match",
    "color_match",
    "font_match",
    "psnr",
    "ssim",
    "lpips",
    "fid",
)
_SAMPLING_FILE = "sampling.json"
METRICS_VERSION = 3
"""Incremented whenever a change to a metric or to editing changes the scores of the same model."""
Inception = Literal["torchvision", "pytorch-fid"]
PipelineName = Literal["full", "single-pass"]


class EvaluationConfig(StrictModel):
    """The settings of an evaluation."""

    split: Split = "test"
    protocol: Protocol = "replace"
    preset: Literal["anytext"] | None = None
    recognisers: dict[Script, str] = Field(default={})
    """The recognizers that override the defaults, by script."""
    inception: Inception | None = None
    """The backbone for FID. None disables FID and LPIPS."""
    looks: NamedStylesConfig | None = None
    """The colors and fonts that the `restyle` protocol samples from."""
    single_pass: bool = False
    """Whether to edit in the paper's single pass. `preset` implies it."""
    limit: int | None = Field(default=None, ge=1)
    """The number of images to sample from the split. None for all of them."""

    @property
    def pipeline(self) -> PipelineName:
        """Return how a model edits: `full` is the pipeline that users get."""
        return "single-pass" if self.single_pass or self.preset else "full"

    @property
    def title(self) -> str:
        """Return the preset or protocol, the pipeline and the limit, for a heading."""
        terms: list[str] = [self.preset or self.protocol]
        if self.single_pass and not self.preset:
            terms.append("single pass")
        if self.limit:
            terms.append(f"limit {self.limit}")
        return ", ".join(terms)

    def compute_key(self, fingerprint: str) -> str:
        """Return a key that identifies these settings and the samples with `fingerprint`."""
        changes = self.model_dump(exclude={"split", "protocol"}, exclude_defaults=True)
        suffix = f"-{compute_hash(changes)}" if changes else ""
        return f"{self.split}-{self.protocol}-{fingerprint}{suffix}"


VALIDATION = EvaluationConfig(split="validation")


class MetricValues(StrictModel):
    """Metrics averaged over a group of regions. None means not measured."""

    samples: int
    unmeasured: int
    """The number of regions whose script has no recognizer. Text metrics exclude them."""
    accuracy: float | None
    ceiling: float | None
    """The recognizer's accuracy on the ground-truth images."""
    ned: float | None
    copy_rate: float | None
    ink_error: float
    style_match: float | None = None
    """The fraction of regions with the ground truth's slant and font weight."""
    color_match: float | None = None
    """Under `restyle`, the fraction of regions in the requested color."""
    font_match: float | None = None
    psnr: float | None
    ssim: float | None
    lpips: float | None = None
    fid: float | None = None
    intervals: dict[str, tuple[float, float]]
    """The 95% confidence intervals, by metric name."""

    @property
    def score(self) -> float | None:
        """Return accuracy multiplied by a style score in [0, 1].

        Return None without accuracy: on style alone, copying the input would rank first.
        """
        if self.accuracy is None:
            return None
        color_score = max(0.0, 1 - self.ink_error / 255)
        if self.style_match is None:
            return self.accuracy * color_score
        style_score = (color_score + self.style_match) / 2
        return self.accuracy * style_score

    def get_metrics(self) -> dict[str, float | None]:
        """Return every metric in `METRICS`, and `score`, by name."""
        return {name: getattr(self, name) for name in METRICS} | {"score": self.score}

    def format_with_interval(self, name: str) -> str:
        """Format the metric `name` with its confidence interval."""
        text = format_metric(name, getattr(self, name))
        if interval := self.intervals.get(name):
            lower, upper = (format_metric(name, bound) for bound in interval)
            return f"{text} [{lower}, {upper}]"
        return "unmeasured" if name == "accuracy" and self.accuracy is None else text


def format_metric(name: str, value: float | None) -> str:
    """Format `value` with the precision of the metric `name`, or return "-" for None."""
    if value is None:
        return "-"
    decimals = 1 if name.startswith(("ink_error", "psnr", "fid", "gap")) else 3
    return f"{value:.{decimals}f}"


class EvaluationResult(MetricValues):
    """An evaluation's overall and per-group metrics, and how they were measured."""

    setup: EvaluationConfig
    dataset: str
    fingerprint: str
    """Equal for two results exactly when they were measured on the same split of the same data."""
    images: int
    missing: int
    """The number of images without a prediction. Their regions count as failures."""
    missing_images: list[str]
    """The names of the first 1,000 of them. The predictions file has all."""
    recognisers: dict[Script, str | None]
    backbones: dict[str, str]
    not_comparable: dict[str, str]
    """The reason that a metric is not comparable with published values, by metric name."""
    by_language: dict[str, MetricValues]
    by_length: dict[str, MetricValues]
    metrics_version: int = 1
    sampling: SamplingSettings | None = None
    """The model's sampling settings, and `seed` if it is not 0. None for other predictors, and in
    format version 1."""
    pipeline: PipelineName = "single-pass"
    """How a model edited. Scores that were stored without this key are from a single pass."""

    @property
    def comparison_key(self) -> str:
        """Return a key that is equal for two results exactly when they are comparable."""
        return f"{self.key}-{compute_hash([self.recognisers, self.metrics_version])}"

    @property
    def key(self) -> str:
        return self.setup.compute_key(self.fingerprint)


class ExampleEdit(StrictModel):
    """One example edit of an evaluation, as PNG crops of the region and its surroundings."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    before: bytes
    after: bytes
    truth: bytes | None
    wanted: str
    """The target text."""
    read: str | None
    """The text that OCR recognized in the edited region."""


class Evaluation(StrictModel):
    format_version: Literal[1, 2] = 2
    scores: EvaluationResult
    examples: list[ExampleEdit]
    worst_examples: list[ExampleEdit] = Field(default=[])
    """The edits with the lowest scores, worst first."""


class _DefaultSampling(StrictModel):
    sampling: SamplingSettings


@dataclass(frozen=True)
class ResultStore:
    """The directory that holds one predictor's evaluations and their report."""

    directory: StoragePath

    @classmethod
    def from_predictor_name(cls, store: StoragePath, name: str) -> ResultStore:
        """Return the result store of a predictor that is not a run of `store`."""
        return cls(store / "systems" / name)

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def report(self) -> StoragePath:
        return self.directory / "report.html"

    def list_evaluations(self) -> list[Evaluation]:
        files = (self.directory / "scores").list_children()
        evaluations = (_read_evaluation(file) for file in files if file.name.endswith(".json"))
        return list(filter(None, evaluations))

    def save_evaluation(self, evaluation: Evaluation) -> None:
        scores = evaluation.scores
        self._get_evaluation_file(scores.key, scores.sampling).write_record(evaluation)

    def read_evaluation(
        self, key: str, sampling: SamplingSettings | None = None
    ) -> Evaluation | None:
        """Return the evaluation under `key`; without `sampling`, with the default settings."""
        return _read_evaluation(self._get_evaluation_file(key, sampling))

    def get_predictions_file(self, scores: EvaluationResult) -> StoragePath:
        """Return the Parquet file with one row per region of `scores`. Format 1 has none."""
        return self.locate_predictions(scores.key, scores.sampling)

    def locate_predictions(self, key: str, sampling: SamplingSettings | None) -> StoragePath:
        """Return the predictions file of an evaluation that need not have scores yet."""
        return self.directory / "predictions" / f"{self._get_file_stem(key, sampling)}.parquet"

    def get_parts_directory(self, key: str, sampling: SamplingSettings | None) -> StoragePath:
        """Return the directory for the finished parts of an evaluation that is in progress."""
        return self.directory / "partial" / self._get_file_stem(key, sampling)

    def delete_parts(self, scores: EvaluationResult) -> None:
        """Delete the parts of the finished evaluation `scores`, and those of other weights."""
        with suppress(OSError):  # A concurrent evaluation may be writing or deleting them.
            self.get_parts_directory(scores.key, scores.sampling).delete()

    def read_scores(
        self, key: str, sampling: SamplingSettings | None = None
    ) -> EvaluationResult | None:
        evaluation = self.read_evaluation(key, sampling)
        return evaluation.scores if evaluation else None

    def get_label(self, scores: EvaluationResult) -> str:
        """Return the predictor's name, with the non-default sampling settings of `scores`."""
        default = self.get_default_sampling()
        settings = (scores.sampling or {}).items()
        changes = [f"{key}={value}" for key, value in settings if default.get(key) != value]
        return f"{self.name} ({', '.join(changes)})" if changes else self.name

    def get_default_sampling(self) -> SamplingSettings:
        """Return the settings that `save_default_sampling` stored, or none."""
        with suppress(FileNotFoundError, InputError):
            return (self.directory / _SAMPLING_FILE).read_record(_DefaultSampling).sampling
        return {}

    def save_default_sampling(self, sampling: SamplingSettings) -> None:
        """Store the settings of an outside model's card, unless some are stored."""
        record = _DefaultSampling(sampling=sampling)
        (self.directory / _SAMPLING_FILE).create_exclusively(record.model_dump_json().encode())

    def _get_evaluation_file(self, key: str, sampling: SamplingSettings | None) -> StoragePath:
        return self.directory / "scores" / f"{self._get_file_stem(key, sampling)}.json"

    def _get_file_stem(self, key: str, sampling: SamplingSettings | None) -> str:
        is_default = sampling is None or sampling == self.get_default_sampling()
        suffix = "" if is_default else f"-sampler-{compute_hash(sampling)}"
        return f"{key}{suffix}"


def _read_evaluation(file: StoragePath) -> Evaluation | None:
    """Return None if `file` is missing or unreadable: the scores can be measured again."""
    try:
        return file.read_record(Evaluation)
    except FileNotFoundError:
        return None
    except (InputError, PermissionError) as error:
        warn_once(f"Skipping unreadable scores: {error}")
        return None
