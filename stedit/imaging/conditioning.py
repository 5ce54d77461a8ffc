"""The model's conditioning images for an image and an edit (section 3.2 of the paper).

Training, evaluation and editing all call `build_conditioning_images`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stedit.config.schema import InputsConfig, PromptsConfig
from stedit.imaging.arrays import Mask, Pixels
from stedit.imaging.foreground import find_foreground, find_text_box
from stedit.imaging.glyphs import (
    NormalizedBox,
    fit_text_box,
    render_glyph_prompt,
    render_glyph_strip,
    warp_to_quad,
)
from stedit.imaging.instructions import format_instruction
from stedit.imaging.region import Region, get_box_corners
from stedit.imaging.text_rendering import RenderedText, render_text
from stedit.imaging.window import Window, get_image_size


@dataclass(frozen=True, eq=False)
class StyleReference:
    """A region of an image that holds text in the style that an edit should use."""

    image: Pixels
    region: Region
    has_same_background: bool = False
    """Whether the reference has the same background and scale as the edited region."""


@dataclass(frozen=True, eq=False)
class Edit:
    """A request to write one line of text in one region."""

    region: Region
    text: str
    """The target text; empty to erase."""
    text_box: NormalizedBox | None = None
    """The text box; by default that of the old text."""
    style: StyleReference | None = None
    """By default the region's own pixels."""
    font: str | None = None
    """The font of the glyph prompt; by default the model's `glyph_font`."""
    language: str | None = None
    """Selects the regional forms of Chinese characters; by default detected from the text."""

    glyph: RenderedText | None = None
    """A glyph image to use instead of rendering `text`. It fills `line` exactly."""
    instruction: str | None = None
    """The instruction for a model that takes one; by default it names only the text."""

    def render_glyphs(self, default_font: str, vertical: bool) -> RenderedText | None:
        """Return `glyph` if it is set; otherwise the rendered `text`, or None if that is empty."""
        if self.glyph:
            return self.glyph
        font = self.font or default_font
        return render_text(self.text, font, self.language, vertical) if self.text else None


class TextPrompt(NamedTuple):
    text: str = ""
    instruction: str = ""


@dataclass(frozen=True, eq=False)
class ConditioningImages:
    """The model's inputs for one edit. `inpaint_mask` marks the hidden pixels of `masked`."""

    window: Window
    source: Pixels
    """The unmasked view. Only the bridge objective shows it to the model."""
    masked: Pixels
    inpaint_mask: Mask
    glyph: Pixels | None
    style: Pixels | None
    text_prompt: TextPrompt


def build_conditioning_images(
    image: Pixels, edit: Edit, inputs: InputsConfig, prompts: PromptsConfig
) -> ConditioningImages:
    """Return the masked view of `image` for `edit`, and the prompts that `prompts` enables."""
    window = _create_window(image, edit.region, inputs)
    source = window.render_view(image)
    masked, inpaint_mask = window.render_masked_view(image, edit.region)
    glyph = _render_glyph_prompt(image, edit, window, inputs, prompts) if prompts.glyph else None
    style = _render_style_prompt(image, edit, source, inputs) if prompts.style else None
    instruction = ""
    if prompts.instruction:
        instruction = edit.instruction or format_instruction(edit.text)
    text_prompt = TextPrompt(edit.text, instruction)
    return ConditioningImages(window, source, masked, inpaint_mask, glyph, style, text_prompt)


def ensure_visible_style(image: Pixels, edit: Edit) -> Edit:
    """Return `edit`, with a plain style reference if it writes in a blank region and has none."""
    if edit.style or not edit.text:
        return edit
    foreground = find_foreground(image, edit.region)
    if not foreground.is_blank:
        return edit
    return replace(edit, style=create_plain_style(foreground.color))


def create_plain_style(background: Pixels) -> StyleReference:
    """Return a style reference of bold black or white letters on the RGB color `background`."""
    size = (192, 48)
    text_color = 0 if background.mean() > 110 else 255
    coverage = render_glyph_strip(render_text("Sample", "DejaVuSans-Bold"), size) / 255
    sample = (background + (text_color - background) * coverage).astype(np.uint8)
    return StyleReference(sample, Region.from_box((0, 0, *size), size))


def _create_window(image: Pixels, region: Region, inputs: InputsConfig) -> Window:
    if inputs.view == "whole":
        return Window.from_whole_image(get_image_size(image), inputs.size)
    if inputs.view == "crop":
        return Window.from_region_crop(region, get_image_size(image), inputs.size)
    return Window.from_region(region, inputs.size, inputs.margin)


def lay_out_text(
    image: Pixels, edit: Edit, inputs: InputsConfig, prompts: PromptsConfig
) -> tuple[RenderedText | None, NormalizedBox]:
    """Return the rendered text (None to erase) and its box in the region, for aligned inputs."""
    rendered_text = edit.render_glyphs(inputs.glyph_font, edit.region.is_vertical)
    if edit.text_box:
        text_box = edit.text_box
    elif prompts.style:
        text_box = find_text_box(image, edit.region)
    else:
        # Without the style prompt, not even the old text's position may leak to the model.
        text_box = NormalizedBox()
    if rendered_text and not edit.glyph:
        text_box = fit_text_box(rendered_text.aspect, text_box, edit.region.aspect)
    return rendered_text, text_box


def _render_glyph_prompt(
    image: Pixels, edit: Edit, window: Window, inputs: InputsConfig, prompts: PromptsConfig
) -> Pixels:
    """Return I_g: the text over the region if `inputs.aligned`, otherwise centered in a strip."""
    if not inputs.is_aligned:
        return render_glyph_strip(edit.render_glyphs(inputs.glyph_font, False), inputs.prompt_size)
    rendered_text, text_box = lay_out_text(image, edit, inputs, prompts)
    quad = window.map_points(edit.region.quad)
    return render_glyph_prompt(rendered_text, text_box, quad, inputs.prompt_size)


def _render_style_prompt(image: Pixels, edit: Edit, source: Pixels, inputs: InputsConfig) -> Pixels:
    """Return I_s: the reference's window, or its bounding box if `inputs.view` is not "window"."""
    reference = edit.style or StyleReference(image, edit.region)
    if inputs.view == "window":
        if edit.style is None:
            return source
        return _create_window(reference.image, reference.region, inputs).render_view(
            reference.image
        )
    crop = reference.image[reference.region.bounds.slices]
    if inputs.is_aligned:
        window = _create_window(image, edit.region, inputs)
        corners = window.map_points(get_box_corners(*edit.region.bounds))
        return warp_to_quad(crop, corners, inputs.prompt_size)
    prompt_size = np.array(inputs.prompt_size)
    extent = np.array(get_image_size(crop)) * (prompt_size / get_image_size(crop)).min()
    corners = get_box_corners(*(prompt_size - extent) / 2, *(prompt_size + extent) / 2)
    return warp_to_quad(crop, corners, inputs.prompt_size)
