"""The files in `assets/`, and those among them that are Jinja templates."""

import json
from importlib.resources import files
from typing import Any

import msgspec
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from parity_cli.model.strict_json import to_strict
from parity_cli.model.wording import clipped
from parity_cli.reports.text import printable


def asset(name: str) -> str:
    return (files("parity_cli.reports") / "assets" / name).read_text(encoding="utf-8")


def fill(template: str, /, **values: Any) -> str:
    """Render a template. Each value stays on its line, and in HTML it stays text."""
    environment = Environment(
        autoescape=template.endswith(".html"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_harmless,
    )
    environment.filters |= {"embedded": _embedded, "indented": _indented, "toml": json.dumps}
    return environment.from_string(asset(template)).render(values).strip() + "\n"


def _harmless(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(clipped(value))
    return value


def _embedded(data: object) -> Markup:
    """JSON that cannot end its script element."""
    text = msgspec.json.encode(data, enc_hook=to_strict).decode()
    return Markup(text.replace("<", "\\u003c"))


def _indented(document: object) -> list[str]:
    return json.dumps(to_strict(document), indent=2, ensure_ascii=False).splitlines()
