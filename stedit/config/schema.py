"""The schema of a recipe. Values live in `stedit/config/recipes/*.yaml`."""

import math
import re
import sys
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from stedit.config.model_schema import (
    DiffSteConfig,
    DiffSteInpaintingConfig,
    FluxFillConfig,
    FromScratchConfig,
    Model,
)
from stedit.errors import InputError
from stedit.languages import LANGUAGES
from stedit.storage.record import StrictModel

TOKEN_PIXELS = 16
SYNTHETIC = "synthetic"

_RESERVED_DEEPSPEED_KEYS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "gradient_clipping": "train.gradient_clip",
    "optimizer": "train.optimizer",
    "scheduler": "train.schedule",
    "fp16": "train.precision",
    "bf16.enabled": "train.precision",
    "zero_optimization.stage": "train.zero_stage",
    "zero_optimization.offload_optimizer": "train.offload",
    "zero_optimization.offload_param": "train.offload",
}
"""The DeepSpeed settings that checkpoints or the step loop depend on, and their recipe keys."""

Phase = Literal["pretrain", "cooldown"]
Precision = Literal["fp32", "bf16"]
Device = Literal["cpu", "cuda"]
Protocol = Literal["replace", "reconstruct", "restyle"]
Split = Literal["singles", "pairs", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(gt=0, le=4096, multiple_of=TOKEN_PIXELS)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _parse_name_list(names: Any) -> Any:
    """Split a string such as `ar,en` into a list. Return any other value unchanged."""
    return re.findall(r"[^,\s]+", names) if isinstance(names, str) else names


def _parse_optional_list(names: Any) -> Any:
    return () if names is None else _parse_name_list(names)


def _check_plugin_spec(spec: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", spec):
        raise ValueError("must be MODULE:FUNCTION, such as my_losses:compute_edge_loss")
    return spec


PluginSpecs = Annotated[
    tuple[Annotated[str, AfterValidator(_check_plugin_spec)], ...],
    BeforeValidator(_parse_optional_list),
]


def _parse_languages(names: Any) -> Any:
    return list(LANGUAGES) if names == "all" else _parse_name_list(names)


class NamedStylesConfig(StrictModel):
    """The colors and fonts that an instruction may name."""

    colors: int = Field(ge=16, le=949)
    """The number of color names to use, most common first, from the XKCD color survey."""
    fonts: Annotated[tuple[str, ...], BeforeValidator(_parse_name_list), Field(min_length=1)]


class WordsConfig(StrictModel):
    """Settings for synthetic scenes of one to five words, each with a named color and font."""

    looks: NamedStylesConfig
    side: int = Field(ge=128, le=1024)
    alphabet: str | None = Field(min_length=2)
    """The characters of random strings; None for English words and numbers."""
    longest: int = Field(ge=4, le=16)
    spacing: Literal["own", "even"]
    """The letter spacing: each font's own, or the same width for every letter."""


class DataConfig(StrictModel):
    """The dataset: a prepared one, or synthetic scenes with these languages and split sizes."""

    dataset: str
    languages: Annotated[tuple[str, ...], BeforeValidator(_parse_languages), Field(min_length=1)]
    seed: Seed
    singles: PositiveInt
    pairs: NonNegativeInt
    validation: PositiveInt
    test: PositiveInt
    words: WordsConfig | None = None
    """None for scenes of one word."""
    mixed: bool = False
    """Whether training uses synthetic scenes in addition to a prepared dataset."""

    @property
    def uses_synthetic(self) -> bool:
        return self.mixed or self.dataset == SYNTHETIC

    @model_validator(mode="after")
    def _check_words_are_english(self) -> Self:
        if self.words and self.languages != ("en",):
            raise ValueError(
                "multi-word scenes (data.words) require data.languages=en, "
                f"got {','.join(self.languages)}"
            )
        return self

    @field_validator("languages")
    @classmethod
    def _check_known_languages(cls, languages: tuple[str, ...]) -> tuple[str, ...]:
        if not set(languages) <= set(LANGUAGES):
            raise ValueError(f"must be all, or a subset of {', '.join(LANGUAGES)}")
        return languages


class InputsConfig(StrictModel):
    """The size and layout of the model's input images."""

    view: Literal["window", "whole", "crop"]
    layout: Literal["channel", "canvas", "plain"]
    width: Side
    height: Side
    margin: tuple[NonNegativeInt, NonNegativeInt]
    glyph_font: str

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        if 4 * self.margin[0] > self.width or 4 * self.margin[1] > self.height:
            raise ValueError(
                f"margin={list(self.margin)} must be at most a quarter of "
                f"{self.width}×{self.height}"
            )
        return self

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def is_aligned(self) -> bool:
        """Return whether the glyph and style panels have the scene's geometry."""
        return self.view == "window" or self.layout != "canvas"

    @property
    def prompt_size(self) -> tuple[int, int]:
        """Return the (width, height) of the glyph or style panel, in pixels."""
        strip_height = TOKEN_PIXELS * max(1, round(self.height / 6 / TOKEN_PIXELS))
        return self.size if self.is_aligned else (self.width, strip_height)

    @property
    def image_size(self) -> tuple[int, int]:
        """Return the (width, height) in pixels of the scene plus any panels below it."""
        strips_height = 2 * self.prompt_size[1] if self.layout == "canvas" else 0
        return self.width, self.height + strips_height


class PromptsConfig(StrictModel):
    glyph: bool
    style: bool
    instruction: Literal["plain", "color", "font", "both"] | None = None
    """The style attributes that instructions specify; None for a model without instructions."""

    def specifies_attribute(self, aspect: Literal["color", "font"]) -> bool:
        """Return whether instructions specify `aspect`."""
        return self.instruction in (aspect, "both")


class ObjectiveConfig(StrictModel):
    kind: Literal["flow", "bridge"]
    loss: Literal["squared", "absolute"]
    time: Literal["uniform", "logit_normal"]
    time_mean: float
    time_std: float = Field(gt=0)
    path_noise: float = Field(ge=0)
    region_weight: float = Field(1, gt=0)
    """The weight in the loss of a token in the text region, relative to one outside it."""


class PhaseConfig(StrictModel):
    """The settings that differ between pretraining and cooldown."""

    steps: PositiveInt | None
    epochs: float | None = Field(gt=0)
    paired: bool
    prompts: PromptsConfig
    objective: ObjectiveConfig
    stretch: float = Field(0, ge=0, le=2)
    """The maximum extension of a mask along its word, as a fraction of its length."""
    dropout: Fraction = 0
    """The fraction of samples whose text conditioning is dropped, for classifier-free guidance."""

    @property
    def split(self) -> Split:
        return "pairs" if self.paired else "singles"

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(
                "set exactly one of steps and epochs, "
                f"got steps={self.steps} and epochs={self.epochs}"
            )
        return self

    @model_validator(mode="after")
    def _check_bridge_is_paired(self) -> Self:
        if self.objective.kind == "bridge" and not self.paired:
            raise ValueError(
                "the bridge objective needs paired=true: its path starts at a source image"
            )
        return self


class TrainConfig(StrictModel):
    steps: PositiveInt | None
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None
    optimizer: Literal["adamw", "adamw8bit", "muon"]
    learning_rate: float = Field(gt=0)
    warmup: Fraction
    decay: Fraction
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]]
    weight_decay: float = Field(ge=0)
    gradient_clip: float = Field(ge=0)
    precision: Precision
    device: Device
    workers: PositiveInt
    zero_stage: Literal[1, 2, 3]
    activation_checkpointing: bool
    offload: Literal["none", "optimizer", "all"]
    encoder_gpus: NonNegativeInt
    wait_minutes: float = Field(ge=0)
    checkpoint_every: PositiveInt
    log_every: PositiveInt
    schedule: Literal["linear", "cosine"] = "linear"
    """The shape of the learning rate's decay."""
    ema_decay: float | None = Field(None, gt=0, lt=1)
    """The decay of the weights' exponential moving average; None to keep no average."""
    keep_checkpoints: PositiveInt | Literal["all"] = 2
    validate_every: NonNegativeInt | None = 500
    """The number of steps between validations during training; 0 or None for none."""
    validation_samples: int = Field(64, ge=1, le=1024)
    """The maximum number of regions in a validation during training."""
    deepspeed: dict[str, JsonValue] = Field(default={})
    """Settings to merge into DeepSpeed's config."""

    @field_validator("deepspeed")
    @classmethod
    def _check_deepspeed_keys(cls, settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for key, recipe_key in _RESERVED_DEEPSPEED_KEYS.items():
            section, _, name = key.rpartition(".")
            values = settings.get(section, {}) if section else settings
            if not isinstance(values, dict):
                raise ValueError(f"{section} must be a mapping")
            if name in values:
                raise ValueError(f"{key} is derived from the recipe: set {recipe_key} instead")
        return settings

    @model_validator(mode="after")
    def _check_batch_divisibility(self) -> Self:
        if self.batch_size % self.workers:
            raise ValueError(
                f"batch_size={self.batch_size} must be a multiple of workers={self.workers}"
            )
        return self

    @model_validator(mode="after")
    def _check_schedule_has_decay(self) -> Self:
        if self.schedule == "cosine" and not self.decay:
            raise ValueError(
                "schedule=cosine has no effect with decay=0: set train.decay to the fraction of "
                "the steps that it spans, such as 1"
            )
        return self

    @model_validator(mode="after")
    def _check_offload_stage(self) -> Self:
        if self.offload == "all" and self.zero_stage != 3:
            raise ValueError(f"offload=all needs zero_stage=3, got zero_stage={self.zero_stage}")
        return self

    @model_validator(mode="after")
    def _check_muon_settings(self) -> Self:
        if self.optimizer == "muon" and (self.zero_stage == 3 or self.offload != "none"):
            raise ValueError(
                "zero_stage=3 and offload do not work with muon: add train.optimizer=adamw "
                f"(got zero_stage={self.zero_stage} and offload={self.offload})"
            )
        if self.optimizer == "muon" and self.gradient_clip:
            # DeepSpeed would clip Muon's final update, whose norm is already fixed.
            raise ValueError(
                f"optimizer=muon needs gradient_clip=0, got gradient_clip={self.gradient_clip}"
            )
        return self

    @property
    def keep_count(self) -> int:
        """Return `keep_checkpoints` as a number."""
        return sys.maxsize if self.keep_checkpoints == "all" else self.keep_checkpoints

    def is_validation_step(self, step: int, total_steps: int) -> bool:
        """Return whether training validates after `step`.

        The last step completes the curve. A run that is shorter than one interval has no curve.
        """
        if not self.validate_every or total_steps < self.validate_every:
            return False
        return step % self.validate_every == 0 or step == total_steps

    def count_stored_checkpoints(self, total_steps: int) -> int:
        """Return the most checkpoints that a run of `total_steps` keeps, with the best one."""
        best_count = int(self.is_validation_step(total_steps, total_steps))
        written_count = math.ceil(total_steps / self.checkpoint_every)
        if self.validate_every and self.validate_every % self.checkpoint_every:
            written_count += total_steps // self.validate_every
        return min(written_count, self.keep_count + best_count)

    @property
    def encoders_per_gpu(self) -> int:
        """Return how many workers' encoders share one GPU. Each worker has its own copy."""
        return math.ceil(self.workers / (self.encoder_gpus or self.workers))

    @property
    def local_batch_size(self) -> int:
        return self.batch_size // self.workers

    @property
    def effective_micro_batch_size(self) -> int:
        """Return the largest divisor of the local batch size that is at most `micro_batch_size`.

        All of a worker's micro-batches must have the same size.
        """
        limit = min(self.micro_batch_size or self.local_batch_size, self.local_batch_size)
        return next(size for size in range(limit, 0, -1) if self.local_batch_size % size == 0)


class SamplerConfig(StrictModel):
    steps: int = Field(ge=1, le=1000)
    shift: float | None = Field(gt=0)
    """The timestep shift; None uses the base model's scheduler."""
    guidance: float = Field(1, ge=1, le=30)
    """The classifier-free guidance scale. Above 1, each step takes two forward passes."""


type SamplingSettings = dict[str, int | float | None]


def get_sampling_settings(sampler: SamplerConfig, model: Model) -> SamplingSettings:
    """Return the recipe keys that change a model's images but not its weights."""
    settings = {f"sampler.{key}": value for key, value in sampler}
    if isinstance(model, FluxFillConfig):
        settings["model.guidance"] = model.guidance
    return settings


class WandbConfig(StrictModel):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None = None
    """The user or team that owns the project; None for the account's default."""
    tags: Annotated[tuple[str, ...], BeforeValidator(_parse_optional_list)] = ()


class AugmentConfig(StrictModel):
    """The strengths of the built-in augmentations of training images. 0 disables one."""

    color: Fraction = 0
    geometry: Fraction = 0


class PluginsConfig(StrictModel):
    """The user's functions, each as MODULE:FUNCTION. Only training imports them."""

    losses: PluginSpecs = ()
    augmentations: PluginSpecs = ()
    callbacks: PluginSpecs = ()

    @property
    def specs(self) -> tuple[str, ...]:
        return (*self.losses, *self.augmentations, *self.callbacks)


class Recipe(StrictModel):
    """The complete configuration of a model, its data, its training and its sampling."""

    name: str
    seed: Seed
    data: DataConfig
    inputs: InputsConfig
    model: Model
    pretrain: PhaseConfig
    cooldown: PhaseConfig | None
    train: TrainConfig
    sampler: SamplerConfig
    wandb: WandbConfig
    augment: AugmentConfig = AugmentConfig()
    plugins: PluginsConfig = PluginsConfig()
    extra: dict[str, JsonValue] = Field(default={})
    """The plug-ins' settings, which stedit does not interpret."""

    @model_validator(mode="after")
    def _check_from_scratch_settings(self) -> Self:
        if isinstance(self.model, FromScratchConfig) and self.sampler.shift is None:
            raise ValueError(
                "sampler.shift must be a number: a model from scratch has no base scheduler"
            )
        if isinstance(self.model, FromScratchConfig) and self.train.encoder_gpus:
            raise ValueError(
                f"train.encoder_gpus must be 0, got {self.train.encoder_gpus}: "
                "this model's encoders need no GPU"
            )
        return self

    @model_validator(mode="after")
    def _check_prompt_compatibility(self) -> Self:
        is_plain = self.inputs.layout == "plain"
        if is_plain != isinstance(self.model, DiffSteConfig):
            raise ValueError(
                "inputs.layout=plain is required for DiffSTE, and invalid for FLUX; "
                f"got inputs.layout={self.inputs.layout}"
            )
        for phase_config in map(self.get_phase_config, self.phases):
            prompts = phase_config.prompts
            if (
                isinstance(self.model, DiffSteInpaintingConfig)
                and phase_config.objective.kind == "bridge"
            ):
                raise ValueError(
                    "a base that predicts noise cannot learn the bridge objective: "
                    "set objective.kind=flow"
                )
            if is_plain and (prompts.glyph or prompts.style):
                raise ValueError(
                    "inputs.layout=plain does not support prompts.glyph or prompts.style"
                )
            if is_plain != bool(prompts.instruction):
                raise ValueError(
                    "prompts.instruction must be set if and only if inputs.layout=plain, "
                    f"got prompts.instruction={prompts.instruction} "
                    f"and inputs.layout={self.inputs.layout}"
                )
        return self

    @property
    def phases(self) -> tuple[Phase, ...]:
        return ("pretrain", "cooldown") if self.cooldown else ("pretrain",)

    @property
    def sampling_settings(self) -> SamplingSettings:
        return get_sampling_settings(self.sampler, self.model)

    def get_phase_config(self, phase: Phase) -> PhaseConfig:
        """Return the config of `phase`. Raise `InputError` if the recipe has no such phase."""
        phase_config = self.pretrain if phase == "pretrain" else self.cooldown
        if phase_config is None:
            raise InputError(
                f"recipe {self.name} has no cooldown phase: run only `stedit pretrain`"
            )
        return phase_config

    def with_phase_length(self, phase: Phase, sample_count: int) -> Self:
        """Return a copy with `phase`'s length in `train.steps`, for `sample_count` samples.

        An existing `train.steps` is kept.
        """
        phase_config = self.get_phase_config(phase)
        epochs = phase_config.epochs or 0
        steps = phase_config.steps or math.ceil(epochs * sample_count / self.train.batch_size)
        train = self.train.model_copy(update={"steps": self.train.steps or steps})
        return self.model_copy(update={"train": train})

    def get_step_count(self, phase: Phase) -> int:
        """Return the number of training steps in `phase`."""
        step_count = self.train.steps or self.get_phase_config(phase).steps
        assert step_count, "call `with_phase_length` first to convert epochs to steps"
        return step_count
