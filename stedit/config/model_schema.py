"""The schema of a recipe's `model` section: one config class per family and initialization."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, NonNegativeInt, PositiveInt, Tag

from stedit.storage.record import StrictModel

Family = Literal["flux", "diffste"]


class FromScratchConfig(StrictModel):
    """A randomly initialized network, with a fixed codec in place of a VAE."""

    luma_channels: int = Field(ge=1, le=64)
    chroma_channels: int = Field(ge=1, le=64)

    @property
    def base(self) -> None:
        """Return None, where a pretrained model's config has the name of its base model."""
        return None


class PretrainedConfig(StrictModel):
    base: str = Field(min_length=1)


class FluxScratchConfig(FromScratchConfig):
    family: ClassVar[Family] = "flux"

    double_blocks: NonNegativeInt
    single_blocks: NonNegativeInt
    heads: PositiveInt
    rope_axes: tuple[Annotated[int, Field(gt=0, multiple_of=2)], ...] = Field(
        min_length=3, max_length=3
    )
    prediction: Literal["velocity", "clean"]
    level_exposure: bool
    text_tokens: PositiveInt


class FluxFillConfig(PretrainedConfig):
    """A pretrained FLUX Fill model, with its own VAE, CLIP and T5."""

    family: ClassVar[Family] = "flux"

    text_tokens: int = Field(ge=2, le=512)
    task: str
    guidance: float = Field(ge=0)
    """The value of the guidance embedding in sampling."""
    training_guidance: float | None = Field(None, ge=0)
    """The value of the guidance embedding in training; None for the same as `guidance`."""
    lora_rank: PositiveInt | None

    def get_training_guidance(self) -> float:
        return self.guidance if self.training_guidance is None else self.training_guidance

    def with_sampling_guidance(self, guidance: float) -> Self:
        """Return a copy that samples at `guidance` and keeps its training guidance."""
        if guidance == self.guidance:
            return self
        update = {"guidance": guidance, "training_guidance": self.get_training_guidance()}
        return self.model_copy(update=update)


class DiffSteConfig(StrictModel):
    """The settings of DiffSTE's character encoder."""

    family: ClassVar[Family] = "diffste"

    alphabet: str = Field(min_length=1, max_length=30_000)
    longest: int = Field(ge=1, le=64)
    characters: bool
    """Whether the network has a character encoder."""
    character_width: int = Field(gt=0, multiple_of=8)
    character_heads: Literal[1, 2, 4, 8]


class DiffSteScratchConfig(DiffSteConfig, FromScratchConfig):
    widths: tuple[Annotated[int, Field(gt=0, multiple_of=16)], ...] = Field(
        min_length=1, max_length=4
    )
    layers: PositiveInt
    heads: Literal[1, 2, 4, 8, 16]
    instruction_width: int = Field(gt=0, multiple_of=16)
    text_tokens: int = Field(ge=24, le=256)


class DiffSteInpaintingConfig(DiffSteConfig, PretrainedConfig):
    """Stable Diffusion's inpainting model, with its own VAE and CLIP."""


def _get_model_tag(model: Any) -> str:
    """Return the union tag of a model config, inferred from its keys."""
    keys = dict(model if isinstance(model, dict | StrictModel) else ())
    family = "diffste" if "alphabet" in keys else "flux"
    return f"({family} base)" if "base" in keys else f"({family})"


type Model = Annotated[
    Annotated[FluxScratchConfig, Tag("(flux)")]
    | Annotated[FluxFillConfig, Tag("(flux base)")]
    | Annotated[DiffSteScratchConfig, Tag("(diffste)")]
    | Annotated[DiffSteInpaintingConfig, Tag("(diffste base)")],
    Discriminator(_get_model_tag),
]
