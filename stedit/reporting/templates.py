"""Rendering of the HTML templates, with autoescaping."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(template: str, **values: Any) -> bytes:
    """Render this package's file `template` with `values`, and return UTF-8 HTML."""
    environment = Environment(
        loader=PackageLoader("stedit.reporting", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    return environment.get_template(template).render(**values).encode()
