"""Named recipes, recipe files and strict dotted overrides."""

import difflib
import functools
import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from stedit.config.schema import NamedStylesConfig, Recipe
from stedit.errors import InputError
from stedit.storage.hub import locate_base

DEFAULT_RECIPE = "nano"
_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
_MAX_FILE_BYTES = 1 << 20
_NULLABLE_KEYS = ("data.words", "data.words.alphabet", "wandb.entity")
"""Keys for which `null` means None, rather than an empty section or the string "null"."""
_FREE_SECTIONS = ("extra", "train.deepspeed")
"""Sections that accept any key."""
_MUTUALLY_EXCLUSIVE_KEYS = {
    f"{phase}.{given}": f"{phase}.{dropped}"
    for phase in ("pretrain", "cooldown")
    for given, dropped in permutations(("steps", "epochs"))
}


class _Override(NamedTuple):
    """A dotted key and its new value. `origin` names its file or argument in error messages."""

    key: str
    value: Any
    origin: str


def load_recipe(recipe: str | Recipe = DEFAULT_RECIPE, overrides: Sequence[str] = ()) -> Recipe:
    """Return `recipe` (a name, a YAML path or a `Recipe`) with `key.path=value` `overrides`."""
    changes: list[_Override] = []
    if isinstance(recipe, Recipe):
        values = dict(flatten_settings(recipe.model_dump()))
    elif recipe in _list_builtin_recipes():
        values = dict(_load_builtin_settings(recipe))
    else:
        path = Path(recipe).expanduser()
        if not path.is_file():
            raise InputError(
                f"recipe {path} is neither a file nor one of: {', '.join(_list_builtin_recipes())}"
            )
        settings = read_yaml(path)
        base = settings.pop("base", DEFAULT_RECIPE)
        if base not in _list_builtin_recipes():
            raise InputError(
                f"{recipe}: base {base!r} is not one of: {', '.join(_list_builtin_recipes())}"
            )
        values = _load_builtin_settings(base) | {"name": Path(recipe).stem}
        changes += [_Override(str(key), value, recipe) for key, value in settings.items()]
    changes += [_parse_override(override, values) for override in overrides]

    origins: dict[str, str] = {}
    # Lazy: each change is expanded against the values that the earlier changes produced.
    leaves = (leaf for change in changes for leaf in _expand_override(change, values))
    for key, value, origin in leaves:
        values = {
            known_key: known_value
            for known_key, known_value in values.items()
            if not (known_key.startswith(f"{key}.") or key.startswith(f"{known_key}."))
        }
        values[key] = value
        origins[key] = origin
        if key in _MUTUALLY_EXCLUSIVE_KEYS and value is not None:
            values[_MUTUALLY_EXCLUSIVE_KEYS[key]] = None
    if "model.base" in origins and isinstance(values["model.base"], str):
        values["model.base"] = locate_base(values["model.base"])
    try:
        loaded = Recipe.model_validate(_unflatten_settings(values))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(part for part in map(str, first_error["loc"]) if part.isidentifier())
        origin = f"{origins[key]}: " if key in origins else ""
        value_suffix = f", not {reprlib.repr(values[key])}" if key in values else ""
        reason = first_error["msg"].removeprefix("Value error, ")
        key_prefix = f"{key}: " if key else ""
        raise InputError(f"{origin}{key_prefix}{reason}{value_suffix}") from None
    for key, value in flatten_settings(loaded.model_dump()):
        # pydantic coerces a boolean to a number.
        if isinstance(values.get(key), bool) and not isinstance(value, bool):
            raise InputError(f"{origins[key]}: {key} must be a number, not true or false")
    return loaded


def format_overrides(values: Mapping[str, Any]) -> list[str]:
    """Return `key.path=value` overrides for a flat or nested mapping."""
    return [
        f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in flatten_settings(values)
    ]


def get_named_styles(recipe: Recipe) -> NamedStylesConfig:
    """Return the colors and fonts for `restyle`: `recipe`'s training styles, else DiffSTE's."""
    words = recipe.data.words or load_recipe("diffste").data.words
    assert words
    return words.looks


def format_recipe_file(recipe: Recipe, header: str) -> str:
    """Return YAML for `load_recipe`, with the keys that differ from the nearest built-in recipe.

    `header` becomes a comment on the first line.
    """
    settings = dict(flatten_settings(recipe.model_dump(mode="json", exclude={"name"})))
    bases = {
        name: dict(flatten_settings(load_recipe(name).model_dump(mode="json")))
        for name in _list_builtin_recipes()
    }
    changes = {
        name: {key: value for key, value in settings.items() if base.get(key, ...) != value}
        for name, base in bases.items()
        if {key for key in settings if key.startswith("model.")} <= base.keys()
    }
    name = min(changes, key=lambda name: len(changes[name]))
    tree = {"base": name} | _unflatten_settings(changes[name])
    comment = " ".join(header.split())
    body = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return f"# {comment}\n{body}"


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def diff_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return a `key: old → new` line for each setting that differs."""
    before = dict(flatten_settings(old))
    after = dict(flatten_settings(new))
    return [
        f"{key}: {before.get(key)} → {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _list_builtin_recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPE_DIRECTORY.glob("*.yaml"))


@functools.cache
def _load_builtin_settings(name: str) -> dict[str, Any]:
    """Return the flat settings of the built-in recipe `name`, with the schema's defaults."""
    recipe = Recipe.model_validate(_unflatten_settings(_read_builtin_recipe(name)))
    return dict(flatten_settings(recipe.model_dump()))


def _read_builtin_recipe(name: str) -> dict[str, Any]:
    """Return the flat settings of the built-in recipe `name`, merged over those of its base."""
    settings = read_yaml(_RECIPE_DIRECTORY / f"{name}.yaml")
    inherited = _read_builtin_recipe(settings.pop("base")) if "base" in settings else {}
    return inherited | dict(flatten_settings(settings))


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path}: file size exceeds the limit of {_MAX_FILE_BYTES} bytes")
    tree = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(tree, dict):
        raise InputError(
            f"{path}: the top level must be a YAML mapping, such as 'train: {{steps: 200}}'"
        )
    return tree


class _UniqueKeyLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                problem = f"duplicate key {key.value!r}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-4 as text, and no schema would convert it in a free section.
_UniqueKeyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except RecursionError:
        raise InputError(f"{origin}: nested too deeply") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not UTF-8 text ({str(error).splitlines()[0]})") from None


def _parse_override(override: str, values: Mapping[str, Any]) -> _Override:
    key, separator, text = override.partition("=")
    # A URL can hold a password, which must not reach a log.
    origin = f"override {key if '://' in text else override!r}"
    if not separator or not text:
        raise InputError(f"{origin}: expected key=value, such as train.steps=200")
    is_null = key in _NULLABLE_KEYS and text == "null"
    is_text = isinstance(values.get(key), str) and not (is_null or _is_free_key(key))
    value = text if is_text else _parse_yaml(text, origin)
    return _Override(key, value, origin)


def _is_free_key(key: str) -> bool:
    """Return whether `key` is a free section or lies in one."""
    return any(f"{key}.".startswith(f"{section}.") for section in _FREE_SECTIONS)


def _expand_override(change: _Override, values: Mapping[str, Any]) -> Iterator[_Override]:
    """Split a nested `change` into one override per key of `values`. Reject unknown keys."""
    key, value, origin = change
    is_section = any(known_key.startswith(f"{key}.") for known_key in values)
    if _is_free_key(key) and isinstance(value, dict) and value:
        for name, child_value in value.items():
            yield from _expand_override(_Override(f"{key}.{name}", child_value, origin), values)
    elif key in _FREE_SECTIONS and value is None:
        yield _Override(key, {}, origin)
    elif (
        _is_free_key(key)
        or key in values
        or (key in _NULLABLE_KEYS and is_section and value is None)
    ):
        yield change
    elif is_section and isinstance(value, dict | None):
        for name, child_value in (value or {}).items():
            yield from _expand_override(_Override(f"{key}.{name}", child_value, origin), values)
    else:
        raise InputError(f"{origin}: unknown key {key!r}{_suggest_key(key, values)}")


def _suggest_key(key: str, values: Mapping[str, Any]) -> str:
    """Return the hint to append to the error message for the unknown `key`."""
    if key.startswith("model."):
        recipes = [name for name in _list_builtin_recipes() if key in _read_builtin_recipe(name)]
        if recipes:
            return f"; it belongs to the recipes {', '.join(recipes)}"
    child_keys = [known_key for known_key in values if known_key.startswith(f"{key}.")]
    leaf = key.split(".")[-1]
    same_leaf_keys = [known_key for known_key in values if known_key.split(".")[-1] == leaf]
    abbreviated_keys = [known_key for known_key in values if _is_abbreviation(key, known_key)]
    candidates = child_keys or same_leaf_keys or abbreviated_keys or list(values)
    closest_key = difflib.get_close_matches(key, candidates, n=1, cutoff=0)[0]
    return f"; did you mean {closest_key!r}?"


def _is_abbreviation(key: str, known_key: str) -> bool:
    """Return whether `key` abbreviates `known_key`: `lr` for `learning_rate`, for example.

    A single word also counts, such as `rank` for `lora_rank`.
    """
    words = known_key.split(".")[-1].split("_")
    return key.split(".")[-1] in (*words, "".join(word[0] for word in words))


def _unflatten_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *path, leaf = key.split(".")
        section = tree
        for part in path:
            section = section.setdefault(part, {})
        section[leaf] = value
    return tree
