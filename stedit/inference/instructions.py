"""Planning of one edit as one instruction, for a model that sees no glyph and no old text."""

from stedit.config.schema import PromptsConfig
from stedit.imaging.arrays import Pixels
from stedit.imaging.conditioning import Edit
from stedit.imaging.foreground import find_foreground
from stedit.imaging.instructions import format_instruction, get_color_name, parse_quoted_text
from stedit.imaging.region import Region
from stedit.inference.edit_spec import Change
from stedit.inference.pass_planning import PassPlan


def plan_instruction_pass(
    image: Pixels, region: Region, change: Change, prompts: PromptsConfig
) -> PassPlan:
    """Return a single pass whose prompt is `change.instruction` or a generated instruction.

    Without `change.color`, a generated one names the old text's color, which the mask hides.
    """
    text = change.text or ""
    instruction = " ".join((change.instruction or "").split())
    if not instruction:
        foreground = find_foreground(image, region)
        source_color = None if foreground.is_blank else foreground.color
        color = change.color or source_color
        color_name = (
            get_color_name(color)
            if color is not None and prompts.specifies_attribute("color")
            else None
        )
        instruction = format_instruction(text, color_name, change.font)
    elif not parse_quoted_text(instruction):
        instruction = f"{format_instruction(text)} {instruction}"
    return PassPlan(image, [Edit(region, text, instruction=instruction)], [(region, text)])
