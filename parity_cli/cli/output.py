"""Sending a result to the terminal and to the report files."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parity_cli.cli.flags import REPORTS
from parity_cli.model.report import Report
from parity_cli.reports.destinations import (
    is_standard_output,
    require_report_targets,
    write_reports,
)


def deliver(produce: Callable[[], Report], flags: dict[str, Any], *inputs: str) -> int:
    """Check the report paths, produce the report, write it out, and return its exit code."""
    targets = {flag.name: flags[flag.name] for flag in REPORTS if flags.get(flag.name) is not None}
    read = [*inputs, *filter(None, map(flags.get, ("policy", "noise", "gates")))]
    require_report_targets(targets, *read, *(flags.get("control") or ()))
    report = produce()
    try:
        write_reports(report, targets)
    finally:  # a full disk must not cost the user the verdict
        if not any(map(is_standard_output, targets.values())):
            from parity_cli.reports.terminal import print_report

            with suppress(BrokenPipeError):
                print_report(report, verbose=bool(flags.get("verbose")))
    return report.exit_code
