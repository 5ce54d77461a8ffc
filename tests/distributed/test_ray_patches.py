"""Tests that only `ray_patches` uses Ray's private API, and that it is cheap to import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("benchmarks", "cluster", "jobs", "serve", "stedit", "tests")


def find_private_ray_names(source):
    """Return the private Ray names that `source` imports, or reads from a name that it imports."""
    nodes = list(ast.walk(ast.parse(source)))
    dotted_names = set()
    bindings = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                dotted_names.add(alias.name)
                package = alias.name.partition(".")[0]
                bindings[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                dotted_name = f"{node.module}.{alias.name}"
                dotted_names.add(dotted_name)
                bindings[alias.asname or alias.name] = dotted_name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            if root in bindings:
                dotted_names.add(f"{bindings[root]}.{attributes}")
    return {name for name in dotted_names if is_private_ray_name(name)}


def is_private_ray_name(dotted_name):
    package, *parts = dotted_name.split(".")
    return package == "ray" and any(
        part.startswith("_") and not part.endswith("__") for part in parts
    )


def test_only_ray_patches_uses_private_ray_names():
    private_names = {
        file.relative_to(ROOT).as_posix(): find_private_ray_names(file.read_text("utf-8"))
        for directory in SOURCE_DIRECTORIES
        for file in (ROOT / directory).rglob("*.py")
    }
    assert private_names.pop("stedit/distributed/ray_patches.py")
    assert {file: names for file, names in private_names.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import ray._private.node", True),
        ("from ray.data._internal import logging", True),
        ("def run():\n    from ray import _private", True),
        ("import ray.data\nray._private.worker", True),
        ("from ray.train.torch import config as torch_config\ntorch_config._TorchBackend", True),
        ("import ray\nray.__version__", False),
        ("from ray.util.queue import Queue", False),
        ("from torch._dynamo import config", False),
    ],
)
def test_private_ray_names_are_detected(source, is_private):
    assert bool(find_private_ray_names(source)) == is_private


def test_import_loads_neither_ray_libraries_nor_torch():
    script = "import sys, stedit.distributed.ray_patches; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"ray.data", "ray.serve", "ray.train", "torch"}.isdisjoint(modules)
