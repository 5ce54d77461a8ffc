"""Import of users' `MODULE:FUNCTION` plug-ins, and a hash of their source."""

import ast
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from stedit.errors import InputError, RunError, describe_error
from stedit.storage.path import compute_checksum
from stedit.storage.record import compute_hash


@functools.cache
def load_plugin(spec: str) -> Callable[..., Any]:
    """Import and return the callable that `spec`, MODULE:FUNCTION, names."""
    module_name, _, function_name = spec.partition(":")
    try:
        function = getattr(importlib.import_module(module_name), function_name)
    except Exception as error:  # Importing runs the user's code.
        raise InputError(
            f"plug-in {spec}: expected a MODULE:FUNCTION on PYTHONPATH ({describe_error(error)})"
        ) from error
    if not callable(function):
        raise InputError(f"plug-in {spec}: {function_name} is not callable")
    return function


def call_plugin(spec: str, *arguments: Any) -> Any:
    """Call the plug-in `spec`. Raise a `RunError` that names it if it raises."""
    function = load_plugin(spec)
    try:
        return function(*arguments)
    except Exception as error:
        raise RunError(f"plug-in {spec} failed: {describe_error(error)}") from error


def compute_plugin_digest(spec: str) -> str:
    """Return a hash of the source of `spec`'s module and of the user's modules that it imports.

    A module is the user's if it is in the plug-in's top-level package, or is not installed.
    """
    load_plugin(spec)
    module_name = spec.partition(":")[0]
    checksums: dict[str, str] = {}
    pending = [sys.modules[module_name]]
    while pending:
        module = pending.pop()
        if module.__name__ in checksums or not module.__file__:
            continue
        source = Path(module.__file__).read_bytes()
        checksums[module.__name__] = compute_checksum(source)
        if inspect.getsourcefile(module):
            imported = _find_imported_modules(module, source)
            pending += [other for other in imported if _is_user_module(other, module_name)]
    return compute_hash(checksums)


def _find_imported_modules(module: ModuleType, source: bytes) -> Iterator[ModuleType]:
    """Yield the loaded modules that the top-level import statements of `source` name."""
    for node in ast.parse(source).body:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative_name = "." * node.level + (node.module or "")
            package = importlib.util.resolve_name(relative_name, module.__package__)
            names = [package, *(f"{package}.{alias.name}" for alias in node.names)]
        yield from (sys.modules[name] for name in names if name in sys.modules)


def _is_user_module(module: ModuleType, plugin_module_name: str) -> bool:
    package = module.__name__.partition(".")[0]
    file = getattr(module, "__file__", None)
    if file is None or package == "stedit" or package in sys.stdlib_module_names:
        return False
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return package == plugin_module_name.partition(".")[0] or not is_installed
