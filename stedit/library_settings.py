"""Keeping libraries off the network. They read these settings when they are imported.

Each package that imports such a library applies them first.
"""

import logging
import os


def configure_libraries() -> None:
    # ONNX Runtime and W&B would report to their makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # diffusers imports bitsandbytes, which would download and run a 4-bit kernel that we never use.
    kernel = f"kernels-community/quantization-bitsandbytes={os.devnull}"
    os.environ.setdefault("LOCAL_KERNELS", kernel)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
