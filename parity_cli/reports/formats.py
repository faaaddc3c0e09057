"""The report files. Each renderer is imported only when it is asked for."""

from parity_cli.model.report import Report
from parity_cli.model.strict_json import dumps

# How a file of each format begins, which tells an earlier report from evidence.
OPENINGS = (
    b'{\n "schema_version"',
    b'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites',
    b"## parity",
    b"<!doctype html>",
)


def render(report: Report, format: str) -> bytes:
    match format:
        case "json":
            return dumps(report)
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
