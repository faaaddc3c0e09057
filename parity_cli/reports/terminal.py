"""PLACEHOLDER: its owner replaces this file."""

from parity_cli.model.report import Report
from parity_cli.reports.text import printable


def format_report(report: Report, *, verbose: bool = False) -> str:
    lines = [str(report.verdict)]
    for check in report.checks:
        lines.append(f"{check.verdict:8} {check.name}: {check.compared} {check.unit}")
        for found in check.findings[: None if verbose else 5]:
            lines.append(f"  {found.verdict} {found.message}")
            lines += [f"    {label} {text}" for label, text in found.details.items()]
        lines += [f"  note {note}" for note in (*check.limits, *check.notes, *check.not_checked)]
    lines += [str(item) for item in (report.first_divergence, *report.causes) if item]
    return "\n".join(map(printable, lines))


def print_report(report: Report, *, verbose: bool = False) -> None:
    print(format_report(report, verbose=verbose))
