"""The HTML report: one file that needs no network.

The template writes all that is text. Charts, the map and the tensor table are drawn by scripts,
from data that `page_data` and `error_map` prepare.
"""

import base64
import hashlib

from markupsafe import Markup

from parity_cli.model.report import Report
from parity_cli.model.wording import count
from parity_cli.reports import phrases, selection
from parity_cli.reports.error_map import error_map
from parity_cli.reports.page_data import Allowance, curve_data, tensor_data
from parity_cli.reports.templates import asset, fill

_SCRIPTS = ("uPlot.iife.min.js", "page.js", "curves.js", "map.js", "tensors.js")
_STYLES = ("uPlot.min.css", "page.css")


def render_page(report: Report) -> str:
    script = "\n".join(map(asset, _SCRIPTS))
    return fill(
        "page.html",
        report=report,
        say=phrases,
        pick=selection,
        count=count,
        allowance=Allowance.of(report),
        curve_data=curve_data,
        tensor_data=tensor_data,
        error_map=error_map,
        style=Markup("\n".join(map(asset, _STYLES))),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chart_licence=Markup(asset("uPlot.LICENSE.txt")),
    )
