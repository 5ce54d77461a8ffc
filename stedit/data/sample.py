"""The in-memory form of a dataset sample."""

from dataclasses import dataclass

from stedit.config.schema import PromptsConfig
from stedit.imaging.arrays import Pixels, Points
from stedit.imaging.conditioning import Edit, StyleReference
from stedit.imaging.glyphs import NormalizedBox
from stedit.imaging.instructions import format_instruction
from stedit.imaging.region import Region
from stedit.imaging.window import get_image_size


@dataclass(frozen=True, eq=False)
class Label:
    """A text region, with its text in the source image and in the target image."""

    polygon: Points
    source_text: str
    target_text: str
    language: str
    line: NormalizedBox | None = None
    """The box of the target text within the region, if it is known exactly."""
    color: str | None = None
    """The XKCD name of the target text's color, if an instruction should specify it."""
    font: str | None = None
    """The target text's font, if an instruction should specify it."""


@dataclass(frozen=True, eq=False)
class StyleImage:
    """A style reference: an image and the polygon of another word in the target's style."""

    image: Pixels
    polygon: Points


@dataclass(frozen=True, eq=False)
class Sample:
    """A single image or a source-target pair, with its labelled regions."""

    id: str
    source: Pixels
    labels: tuple[Label, ...]
    target: Pixels | None = None
    """The edited image. None for a single image, which is its own target."""
    style: StyleImage | None = None
    encoded_source: bytes | None = None
    """The JPEG or PNG bytes of `source`, which a shard stores without re-encoding."""

    def create_edit(self, label: Label, prompts: PromptsConfig | None = None) -> Edit:
        """Return the `Edit` that turns the source into the target in the region of `label`.

        Its instruction includes the label's color and font only if `prompts` enables them.
        """
        style = None
        if self.style is not None:
            style_region = Region.from_polygon(self.style.polygon, get_image_size(self.style.image))
            style = StyleReference(self.style.image, style_region)
        color = label.color if prompts and prompts.specifies_attribute("color") else None
        font = label.font if prompts and prompts.specifies_attribute("font") else None
        return Edit(
            self.get_region(label),
            label.target_text,
            label.line,
            style,
            language=label.language,
            instruction=format_instruction(label.target_text, color, font),
        )

    def get_region(self, label: Label) -> Region:
        """Return the region of `label`, oriented along the reading direction of its text."""
        region = Region.from_polygon(label.polygon, get_image_size(self.source))
        return region.orient_for_text(label.source_text or label.target_text)
