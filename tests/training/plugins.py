"""Plug-ins for the tests."""

recorded_inputs = []


def record_inputs(inputs):
    recorded_inputs.append(inputs)
    return (inputs.predicted_pixels - inputs.target_pixels).abs().mean()


def offset_output(event):
    """Add an offset to the model's output, except in the step and validation `extra.step`."""
    event.model._forward_hooks.clear()
    if event.step + 1 != event.extra["step"]:
        event.model.register_forward_hook(lambda module, arguments, output: output + 3)


def return_pixels(inputs):
    return inputs.predicted_pixels


def return_text(event):
    return "done"


def read_missing_setting(inputs):
    return inputs.extra["missing"]
