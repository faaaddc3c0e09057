"""`parity report`: a report in other formats, without its evidence."""

import os

from parity_cli.model.report import Report
from parity_cli.readers.report import read_report
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.reports.destinations import require_report_targets, write_reports

Target = str | os.PathLike[str] | None


def report(
    saved: Report | Argument,
    *,
    json: Target = None,
    junit: Target = None,
    markdown: Target = None,
    html: Target = None,
) -> Report:
    """Write a Report, or one that was saved as JSON, to each file given, and return it.

    Raises EvidenceError if the saved report is damaged, or from a newer parity.
    """
    given = {"json": json, "junit": junit, "markdown": markdown, "html": html}
    targets = {format: os.fspath(path) for format, path in given.items() if path is not None}
    require_report_targets(targets, *([] if isinstance(saved, Report) else [str(saved)]))
    loaded = saved if isinstance(saved, Report) else read_report(locate(saved, "report"))
    write_reports(loaded, targets)
    return loaded
