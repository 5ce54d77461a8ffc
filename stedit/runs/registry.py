"""The runs of a store, and their records."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from stedit.config.schema import Phase, Recipe, SamplingSettings
from stedit.console import warn_once
from stedit.errors import CorruptFileError, InputError
from stedit.runs.checkpoints import Checkpoint, list_complete_checkpoints
from stedit.runs.history import History, Progress, StepLog, ValidationExamples
from stedit.runs.results import BASELINE_NAMES, VALIDATION, EvaluationResult, ResultStore
from stedit.storage.path import StoragePath, check_name
from stedit.storage.record import StrictModel, compute_hash

MODEL_CARD = "stedit.json"
BEST = "best"
_VARIANTS_DIRECTORY = "samplers"
_STEPS_DIRECTORY = "steps"
_RUN_LOCATION = re.compile(
    rf"(?:^|/)(?P<relative>runs/(?P<run>[^/]+)"
    rf"/(?:model|{_VARIANTS_DIRECTORY}/\w+|{_STEPS_DIRECTORY}/(?P<step>\d+)/model))$"
)
"""The end of the path of a run's model, of a variant of it, or of the model of one step."""
_PARALLEL_READS = 16
type Labels = dict[str, JsonValue]


class _ModelFiles(BaseModel):
    """The part of a model card that lists its files."""

    files: dict[str, str]


class StudyMembership(StrictModel):
    """A run's title and labels in the study that first requested it."""

    study: str
    title: str
    labels: Labels


class BranchPoint(StrictModel):
    """The checkpoint that a run continues from, with its optimizer state and data position."""

    run: str
    step: int
    fresh_optimizer: bool = False
    """Whether the branch discarded the checkpoint's optimizer state."""

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


class DataPosition(StrictModel):
    """The sampler's settings with which a branch continues its source's sequence of samples."""

    offset: int
    slicing_batch_size: int


class RunRecord(StrictModel):
    """The contents of a run's `run.json`."""

    format_version: Literal[1, 2] = 2
    phase: Phase
    recipe: Recipe
    dataset: str
    data_digest: str
    data_version: Literal[1, 2] = 1
    """Fixed per run, so that it resumes with the same batches. In version 1, only row groups are
    shuffled, pairs are used as stored, and `data_digest` covers more than the trained split."""
    generation: int = 0
    """The number of ancestor runs. It is mixed into the seed of the batches and the noise."""
    validation_set: str
    parent: str | None
    """The model whose weights the run starts from, as `Run.format_location` gives it."""
    parent_digest: str | None
    """A hash of `parent`'s weights, or of the settings that led to `branched_from`."""
    branched_from: BranchPoint | None = None
    data_position: DataPosition | None = None
    """Set for a branch."""
    plugin_digests: dict[str, str] = Field(default={})
    """A hash of each plug-in's source, by spec."""
    member: StudyMembership | None = None
    competes: bool = True
    """Whether the run is eligible for `best`. A study's run becomes eligible once it wins a sweep,
    or a command outside any study requests the same run."""
    sampled_from: str | None = None
    """The model whose weights this run copied, to use with other sampling settings."""
    started: datetime
    finished: datetime | None = None

    @property
    def parent_name(self) -> str | None:
        """Return what the run started from: RUN, RUN@STEP, or the name of a directory."""
        if self.branched_from:
            return str(self.branched_from)
        if self.parent is None:
            return None
        if match := _RUN_LOCATION.search(self.parent):
            return f"{match['run']}@{match['step']}" if match["step"] else match["run"]
        return self.parent.removesuffix("/model").rpartition("/")[2]


@dataclass(frozen=True)
class Run(ResultStore):
    """A run's directory in the store: its record, checkpoints, model and evaluations."""

    @classmethod
    def from_name(cls, store: StoragePath, name: str) -> Run:
        check_name(name, "run", (BEST, *BASELINE_NAMES))
        return cls(store / "runs" / name)

    @property
    def store(self) -> StoragePath:
        return self.directory.parent.parent

    @property
    def model_directory(self) -> StoragePath:
        return self.directory / "model"

    @property
    def checkpoint_directory(self) -> StoragePath:
        return self.directory / "checkpoints"

    @property
    def initial_card_file(self) -> StoragePath:
        """Return the path of the model card from step 0, which pins the base for later attempts."""
        return self.directory / "start.json"

    def get_checkpoint_step(self) -> int:
        """Return the step of the latest complete checkpoint, or 0."""
        checkpoints = list_complete_checkpoints(self.checkpoint_directory)
        return max((checkpoint.step for checkpoint in checkpoints), default=0)

    def exists(self) -> bool:
        return (self.directory / "run.json").exists()

    def has_model(self) -> bool:
        return (self.model_directory / MODEL_CARD).exists()

    def is_finished(self) -> bool:
        return self.exists() and self.read_record().finished is not None and self.has_model()

    def get_step_directory(self, step: int) -> StoragePath:
        return self.directory / _STEPS_DIRECTORY / str(step)

    def format_location(self, path: StoragePath) -> str:
        """Return `path` for a record: relative to the store if it is in it, else absolute."""
        return str(path).removeprefix(f"{self.store}/")

    def get_variant_directory(self, sampling: SamplingSettings) -> StoragePath:
        """Return the directory for a copy of the model with other sampling settings."""
        return self.directory / _VARIANTS_DIRECTORY / compute_hash(sampling)

    def get_default_sampling(self) -> SamplingSettings:
        return self.read_record().recipe.sampling_settings

    def read_model_digest(self) -> str:
        return compute_hash((self.model_directory / MODEL_CARD).read_record(_ModelFiles).files)

    def check_usable(self) -> bool:
        """Return whether the record and the model's files are present, and warn if not."""
        try:
            self.read_record()
            file_names = (self.model_directory / MODEL_CARD).read_record(_ModelFiles).files
            stored_files = set(self.model_directory.list_files(recursive=True))
        except FileNotFoundError:
            reason = "it was deleted" if not self.exists() else "its model was deleted"
        except (InputError, PermissionError) as error:
            reason = str(error)
        else:
            missing = [
                name for name in file_names if self.model_directory / name not in stored_files
            ]
            if not missing:
                return True
            reason = f"its model file {missing[0]} is missing"
        warn_once(f"Skipping run {self.name}: {reason}")
        return False

    def read_record(self) -> RunRecord:
        return (self.directory / "run.json").read_record(RunRecord)

    def save_record(self, record: RunRecord) -> None:
        (self.directory / "run.json").write_record(record.model_copy(update={"format_version": 2}))

    def mark_eligible_for_best(self) -> None:
        """Mark the run as eligible for `best`."""
        record = self.read_record()
        if not record.competes:
            self.save_record(record.model_copy(update={"competes": True}))

    def read_step_logs(self) -> list[StepLog]:
        return self.read_history().logs

    def read_history(self) -> History:
        """Return an empty history if the file is missing or corrupt: no weights depend on it."""
        try:
            return (self.directory / "history.json").read_record(History)
        except FileNotFoundError:
            pass
        except CorruptFileError as error:
            warn_once(f"Ignoring the training history: {error}")
        return History(logs=[])

    def save_history(self, history: History) -> None:
        (self.directory / "history.json").write_record(history)

    def read_progress(self) -> Progress | None:
        """Return the last stored progress, or None if there is none."""
        return self._read_optional_record("progress.json", Progress)

    def save_progress(self, progress: Progress) -> None:
        (self.directory / "progress.json").write_record(progress)

    def read_validation_examples(self) -> ValidationExamples | None:
        """Return the example edits of the latest validation during training, if any."""
        return self._read_optional_record("examples.json", ValidationExamples)

    def save_validation_examples(self, examples: ValidationExamples) -> None:
        (self.directory / "examples.json").write_record(examples)

    def read_validation_result(self) -> EvaluationResult | None:
        """Return the stored scores on the run's own validation set, if any."""
        return self.read_scores(VALIDATION.compute_key(self.read_record().validation_set))

    def _read_optional_record[Record: BaseModel](
        self, file_name: str, record_type: type[Record]
    ) -> Record | None:
        with suppress(FileNotFoundError, CorruptFileError):
            return (self.directory / file_name).read_record(record_type)
        return None


@dataclass(frozen=True)
class RunStep(ResultStore):
    """The directory of RUN@STEP: the model of one step of a run, and its evaluations."""

    @classmethod
    def from_run(cls, run: Run, step: int) -> RunStep:
        return cls(run.get_step_directory(step))

    @property
    def run(self) -> Run:
        return Run(self.directory.parent.parent)

    @property
    def step(self) -> int:
        return int(self.directory.name)

    @property
    def name(self) -> str:
        return f"{self.run.name}@{self.step}"

    @property
    def model_directory(self) -> StoragePath:
        return self.directory / "model"

    def has_model(self) -> bool:
        return (self.model_directory / MODEL_CARD).exists()

    def is_final_model(self) -> bool:
        """Return whether this is the last step of a run that has its model."""
        record = self.run.read_record()
        return self.run.has_model() and self.step == record.recipe.get_step_count(record.phase)

    def find_checkpoint(self) -> Checkpoint:
        """Return the step's complete checkpoint. Raise `InputError` if there is none."""
        checkpoints = list_complete_checkpoints(self.run.checkpoint_directory)
        for checkpoint in checkpoints:
            if checkpoint.step == self.step:
                return checkpoint
        steps = ", ".join(str(checkpoint.step) for checkpoint in reversed(checkpoints)) or "none"
        raise InputError(
            f"run {self.run.name!r} has no checkpoint of step {self.step} (steps: {steps}). "
            "train.checkpoint_every and train.keep_checkpoints set which steps a run keeps"
        )

    def get_default_sampling(self) -> SamplingSettings:
        return self.run.get_default_sampling()


def resolve_location(store: StoragePath, location: str) -> StoragePath:
    """Return the model directory that a record's `parent` or `sampled_from` names.

    Format 1 has absolute paths. If the store has moved since, look for the model in `store`.
    """
    if not (location.startswith("/") or "://" in location):
        return store / location
    match = _RUN_LOCATION.search(location)
    path = StoragePath.parse(location)
    with suppress(OSError):  # The old bucket may be unreachable.
        if (path / MODEL_CARD).exists():
            return path
    return store / match["relative"] if match else path


def read_run_records(store: StoragePath) -> tuple[dict[Run, RunRecord], dict[str, str]]:
    """Return each run's record, oldest first, and the reason for each that cannot be read."""
    records = {}
    errors = {}
    runs = list(map(Run, (store / "runs").list_children()))
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        futures = {run: pool.submit(run.read_record) for run in runs}
    for run, future in futures.items():
        try:
            records[run] = future.result()
        except FileNotFoundError, NotADirectoryError:
            continue
        except (InputError, PermissionError) as error:
            errors[run.name] = str(error)
            warn_once(f"Skipping run {run.name}: {error}")
    return dict(sorted(records.items(), key=lambda entry: entry[1].started)), errors


def list_runs(store: StoragePath) -> list[Run]:
    """Return the runs whose records can be read, oldest first."""
    records, _ = read_run_records(store)
    return list(records)


def find_model_run(store: StoragePath, model: StoragePath) -> Run | None:
    """Return the run in `store` that produced `model`, or None if it is missing or unusable."""
    is_variant = model.parent.name == _VARIANTS_DIRECTORY
    run = Run(model.parent.parent if is_variant else model.parent)
    if run.directory.parent != store / "runs" or not (is_variant or model == run.model_directory):
        return None
    return run if run.exists() and run.check_usable() else None


def find_model_step(store: StoragePath, model: StoragePath) -> RunStep | None:
    """Return the RUN@STEP in `store` whose model directory is `model`, or None."""
    match = _RUN_LOCATION.search(str(model))
    if not (match and match["step"] and model == store / match["relative"]):
        return None
    run_step = RunStep(model.parent)
    return run_step if run_step.run.exists() else None
