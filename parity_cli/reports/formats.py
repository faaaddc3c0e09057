"""The report files. Each renderer is imported only when it is asked for."""

import re

from parity_cli.model.report import Report

FORMATS = ("json", "junit", "markdown", "html")
# How a file of each format begins, which tells an earlier report from anybody else's file.
_OPENINGS = (
    rb'\{\s*"schema_version": \d+,\s*"verdict": "\w+",\s*"parity_version"',
    rb'<\?xml [^>]*>\s*<testsuites name="parity"',
    rb"## parity: ",
    rb"(?s)<!doctype html>.* \xc2\xb7 parity</title>",
)
OPENING_BYTES = 1 << 14


def is_report(opening: bytes) -> bool:
    return any(re.match(pattern, opening) for pattern in _OPENINGS)


def render(report: Report, format: str) -> bytes:
    match format:
        case "json":
            from parity_cli.reports.json_report import json_parts

            return b"".join(json_parts(report))
        case "junit":
            from parity_cli.reports.junit import render_junit

            return render_junit(report).encode()
        case "markdown":
            from parity_cli.reports.markdown import render_markdown

            return render_markdown(report).encode()
        case "html":
            from parity_cli.reports.page import render_page

            return render_page(report).encode()
    raise ValueError(f"no report format is called {format!r}")
