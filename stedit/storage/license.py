"""The license of a base model, as the metadata of a Hugging Face model card."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from stedit.storage.hub import is_local_directory


class License(NamedTuple):
    identifier: str
    """The hub's `license` value. It is `other` for a license that the hub does not list."""
    name: str | None = None
    link: str | None = None


_KNOWN_LICENSES = {
    "black-forest-labs/FLUX.1-Fill-dev": License(
        "other",
        "flux-1-dev-non-commercial-license",
        "https://huggingface.co/black-forest-labs/FLUX.1-Fill-dev/blob/main/LICENSE.md",
    ),
    "stable-diffusion-v1-5/stable-diffusion-inpainting": License("creativeml-openrail-m"),
}
"""The built-in recipes' bases, which therefore need no request."""


def find_license(base: str) -> License | None:
    """Return the license in the README.md of `base`, a directory or a hub name, if it has one."""
    from huggingface_hub import hf_hub_download, metadata_load

    name, _, revision = base.partition("@")
    if name in _KNOWN_LICENSES:
        return _KNOWN_LICENSES[name]
    is_local = is_local_directory(base)
    metadata = None
    with suppress(OSError, ValueError, yaml.YAMLError):  # The hub's errors derive from these.
        readme_file = Path(base, "README.md")
        if not is_local:
            readme_file = Path(hf_hub_download(name, "README.md", revision=revision or None))
        metadata = metadata_load(readme_file)
    if not metadata or not isinstance(metadata.get("license"), str):
        return None
    link = metadata.get("license_link")
    if link and "://" not in str(link):  # It names a file of the base's repository.
        link = None if is_local else f"https://huggingface.co/{name}/blob/main/{link}"
    return License(metadata["license"], metadata.get("license_name"), link)
