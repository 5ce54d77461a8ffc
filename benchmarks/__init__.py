"""Measurements that the docs quote. Each runs as `python -m benchmarks.NAME`."""

from stedit.library_settings import configure_libraries

configure_libraries()  # Some benchmarks import diffusers before any of stedit's packages.
