"""PLACEHOLDER: its owner replaces this file."""

from parity_cli.model.report import Report
from parity_cli.model.strict_json import dumps


def render(report: Report, format: str) -> bytes:
    return dumps(report)
