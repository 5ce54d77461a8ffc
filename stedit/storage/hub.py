"""Base models in diffusers' layout, from a local directory or the Hugging Face hub."""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stedit.errors import HubUnavailableError, InputError

_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_CACHED_SNAPSHOT_PATTERN = re.compile(
    r"/models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})$"
)
_FINGERPRINT_VALUES_PER_TENSOR = 16


def locate_base(base: str) -> str:
    """Return `base` unchanged if it is a hub name, else the directory's absolute path."""
    if "://" in base:
        raise InputError(
            "model.base must be a directory or a hub name such as "
            "black-forest-labs/FLUX.1-Fill-dev, not a URL"
        )
    directory = Path(base).expanduser()
    if _HUB_NAME_PATTERN.fullmatch(base) and not directory.is_dir():
        return base
    return str(directory.absolute())


def is_local_directory(base: str) -> bool:
    """Return whether `base` is a path rather than a hub name."""
    return not _HUB_NAME_PATTERN.fullmatch(base)


def get_portable_name(base: str) -> str:
    """Return the hub name of `base` if it is one or is in the hub's cache, else its last part."""
    if not is_local_directory(base):
        return base
    if match := _CACHED_SNAPSHOT_PATTERN.search(base):
        return f"{match['owner']}/{match['name']}@{match['commit']}"
    return Path(base).name


def get_cache_directory(base: str) -> Path:
    from huggingface_hub import constants

    name = base.partition("@")[0]
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def pin_revision(base: str) -> str:
    """Return a hub name as `name@commit`, which later uploads cannot change, or a path as is."""
    if is_local_directory(base):
        return base
    name = base.partition("@")[0]
    commit = fetch_base(base).name
    return f"{name}@{commit}"


def fetch_base(base: str, components: Sequence[str] = ()) -> Path:
    """Return a local directory with the base model, downloading it if `base` is a hub name.

    A download has every component's config, but only the weights of `components`.
    """
    if not is_local_directory(base):
        # These patterns exclude the duplicate weights in the root of FLUX's repository.
        weight_patterns = [f"{component}/*.safetensors" for component in components]
        return _download_snapshot(base, "*.json", "tokenizer*/*", *weight_patterns)
    if not Path(base).is_dir():
        raise InputError(
            f"base model {base}: no such directory on this machine. Pass a hub name or a directory "
            "in diffusers' layout as model.base=..., or as --base to edit or serve"
        )
    return Path(base)


@functools.cache
def _download_snapshot(base: str, *patterns: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    name, _, revision = base.partition("@")
    try:
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=[*patterns]))
    except errors.RevisionNotFoundError:
        raise InputError(f"base model {name} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        reason = "is gated"
    except errors.RepositoryNotFoundError:
        reason = "is neither a directory nor a hub model that this account can access"
    except errors.LocalEntryNotFoundError, errors.HfHubHTTPError:
        raise HubUnavailableError(
            f"base model {name} is not in this machine's cache, and the hub is unreachable or "
            "rejected the request. Check the network and HF_TOKEN, or pass a local copy as "
            "model.base=DIRECTORY"
        ) from None
    except errors.HFValidationError:
        raise InputError(f"base model {base} is neither a directory nor a hub name") from None
    raise InputError(
        f"base model {name} {reason}. Accept its licence at https://huggingface.co/{name}, then "
        "run `hf auth login` or set HF_TOKEN on every node. Or pass a local copy as "
        "model.base=DIRECTORY"
    )


def read_settings(file: Path) -> Any:
    """Parse a base model's JSON `file`. Raise `InputError` if it is missing or invalid."""
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"{file} is missing: a base model needs the layout of its pipeline in diffusers"
        ) from None
    except ValueError as error:
        raise InputError(f"{file}: not valid JSON ({error})") from None


def _get_weight_stem(component: Path) -> str:
    return "model" if component.name.startswith("text_encoder") else "diffusion_pytorch_model"


def get_weight_variant(component: Path) -> str | None:
    """Return "fp16" if `component` has only half-precision safetensors, else None.

    Stable Diffusion's inpainting model is published that way.
    """
    stem = _get_weight_stem(component)
    has_fp16 = (component / f"{stem}.fp16.safetensors").exists()
    has_default = any(component.glob(f"{stem}.safetensors*"))
    return "fp16" if has_fp16 and not has_default else None


def list_weight_files(component: Path) -> list[Path]:
    """Return `component`'s safetensors files, each checked: truncated downloads are common."""
    from safetensors import SafetensorError, safe_open

    stem = _get_weight_stem(component)
    variant = get_weight_variant(component)
    index_file = component / f"{stem}.safetensors.index.json"
    names = [f"{stem}.{variant}.safetensors" if variant else f"{stem}.safetensors"]
    if index_file.exists():
        names = read_settings(index_file)["weight_map"].values()
    files = [component / name for name in sorted(set(names))]
    for file in files:
        try:
            with safe_open(file, "numpy"):
                pass
        except FileNotFoundError:
            raise InputError(f"{file} is missing; .bin weights are not supported") from None
        except SafetensorError as error:
            raise InputError(
                f"{file} is corrupt or truncated: download it again ({error})"
            ) from None
    return files


def compute_fingerprint(directory: Path, components: Sequence[str]) -> str:
    """Return a hash of the first few values of each floating-point tensor in `components`.

    It is unchanged by resharding, renamed keys and conversion to a wider dtype.
    """
    from safetensors import safe_open

    samples = set()
    files = (file for component in components for file in list_weight_files(directory / component))
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                tensor = tensors.get_slice(name)
                if not tensor.get_shape():
                    continue
                first_row = tensor[:1].flatten()
                if first_row.is_floating_point():
                    values = first_row[:_FINGERPRINT_VALUES_PER_TENSOR].bfloat16()
                    samples.add(tuple(values.tolist()))
    return hashlib.sha256(repr(sorted(samples)).encode()).hexdigest()[:16]
