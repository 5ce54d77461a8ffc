"""Run specifications, the step loop, the DeepSpeed engine and checkpoints. None imports Ray."""

from stedit.library_settings import configure_libraries

configure_libraries()
