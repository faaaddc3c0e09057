"""The HTML report: one file that needs no network.

The template writes all that is text. Charts, the map and the tensor table are drawn by scripts,
from data that `page_data` and `error_map` prepare.
"""

import base64
import hashlib
import json
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from parity_cli.model.report import Report
from parity_cli.model.strict_json import to_strict
from parity_cli.model.wording import count
from parity_cli.reports import phrases
from parity_cli.reports.error_map import error_map
from parity_cli.reports.page_data import Allowance, curve_data, tensor_data
from parity_cli.reports.text import clipped, printable

_SCRIPTS = ("uPlot.iife.min.js", "page.js", "curves.js", "map.js", "tensors.js")
_STYLES = ("uPlot.min.css", "page.css")


def render_page(report: Report) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_harmless,
    )
    environment.filters |= {"embedded": _embedded, "indented": _indented}
    return environment.from_string(_asset("page.html")).render(
        report=report,
        say=phrases,
        count=count,
        allowance=Allowance.of(report),
        curve_data=curve_data,
        tensor_data=tensor_data,
        error_map=error_map,
        style=Markup("\n".join(map(_asset, _STYLES))),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        chart_licence=Markup(_asset("uPlot.LICENSE.txt")),
    )


def _asset(name: str) -> str:
    return (files("parity_cli.reports") / "assets" / name).read_text(encoding="utf-8")


def _harmless(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(clipped(value))
    return value


def _embedded(data: object) -> Markup:
    """JSON that cannot end its script element."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return Markup(text.replace("<", "\\u003c"))


def _indented(document: object) -> list[str]:
    return json.dumps(to_strict(document), indent=2, ensure_ascii=False).splitlines()
