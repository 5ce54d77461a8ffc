"""The records that a run writes while it trains: metrics, validations and progress."""

from datetime import datetime
from typing import NamedTuple

from pydantic import Field

from stedit.runs.results import ExampleEdit, MetricValues, format_metric
from stedit.storage.record import StrictModel


class StepLog(StrictModel):
    """Training metrics, averaged over the steps since the previous log entry."""

    step: int
    loss: float
    learning_rate: float
    samples_per_second: float
    data_wait: float
    """The fraction of time spent waiting for batches."""
    tflops: float | None = None
    """TFLOP/s per worker, counting the denoiser's passes without activation recomputation."""
    mfu: float | None = None
    """`tflops` as a fraction of the GPU's peak, if that is known."""
    replaced_samples: int = 0
    """The number of unusable samples that were replaced by other samples."""
    gradient_norm: float | None = None
    """The global L2 norm of the gradient, before clipping."""
    peak_memory_gib: float | None = None
    """The highest peak of any worker: allocated GPU memory, or on a CPU the resident set."""
    loss_terms: dict[str, float] = Field(default={})
    """The terms that sum to `loss`: `denoising`, and each loss plug-in by function name."""
    plugin_metrics: dict[str, float] = Field(default={})
    """The values that callback plug-ins returned on rank 0."""


class ValidationLog(StrictModel):
    """The result of one validation during training."""

    step: int
    loss: float
    """The mean of `loss_by_timestep`."""
    loss_by_timestep: dict[str, float]
    """The denoising loss at each fixed timestep, such as "0.5", with fixed noise."""
    scores: MetricValues | None
    """The scores of one single-pass edit per region; None if the output was not finite."""
    seconds: float
    """How long training paused."""

    def format_summary(self) -> str:
        """Return the step, the loss and the main scores on one line."""
        text = f"step {self.step}: loss {self.loss:.4f}"
        if self.scores:
            accuracy = format_metric("accuracy", self.scores.accuracy)
            text += f", accuracy {accuracy}, ink error {self.scores.ink_error:.1f}"
        return f"{text}  ({self.seconds:.0f} s)"


class ValidationResult(NamedTuple):
    log: ValidationLog
    examples: list[ExampleEdit]


class ValidationExamples(StrictModel):
    """The first edits of the validation at `step`."""

    step: int
    examples: list[ExampleEdit]


class History(StrictModel):
    logs: list[StepLog]
    validations: list[ValidationLog] = Field(default=[])
    unusable_samples: dict[str, str] = Field(default={})
    """The reason that each sample is unusable, by sample ID."""

    def truncate_to_step(self, step: int) -> History:
        """Return a copy without the logs and validations after `step`."""
        logs = [log for log in self.logs if log.step <= step]
        validations = [log for log in self.validations if log.step <= step]
        return self.model_copy(update={"logs": logs, "validations": validations})


class Progress(StrictModel):
    """The latest logged step of an unfinished run."""

    step: int
    seconds_left: float | None
    """The estimated time from `updated` to the last step; None before the first log entry."""
    updated: datetime
