"""A report that was saved with `--json`."""

import msgspec

from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.report import SCHEMA_VERSION, CheckResult, Report
from parity_cli.model.source import Location
from parity_cli.model.verdict import Verdict
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text

_SAVE_AGAIN = "save the report again with `parity compare BASELINE CANDIDATE --json FILE`"


def read_report(file: Location) -> Report:
    if file.is_dir():
        raise EvidenceError(
            file, "is a directory, not a report", _SAVE_AGAIN, code="unknown_format"
        )
    document = parse_json(read_text(file), file)
    version = document.get("schema_version") if isinstance(document, dict) else None
    refuse_newer(file, "a report", version, SCHEMA_VERSION)
    if version != SCHEMA_VERSION or "checks" not in document:
        raise EvidenceError(file, "is not a parity report", _SAVE_AGAIN, code="unknown_format")
    try:
        report = msgspec.convert(document, Report, strict=False)  # takes "nan" and "inf" as floats
        _require_consistent(report)
    except (ValueError, OverflowError, RecursionError) as error:
        raise EvidenceError(file, f"is not a valid report: {error}", _SAVE_AGAIN) from error
    return report


def _require_consistent(report: Report) -> None:
    """An edited or damaged report must not be shown as a better verdict than its parts."""
    parts = [check.verdict for check in report.checks if check.gated]
    parts += [case.report.verdict for case in report.cases]
    if report.verdict is Verdict.PASS and not (report.checks or report.cases):
        raise ValueError("it says PASS, but holds no check")
    if any(part.severity > report.verdict.severity for part in parts):
        raise ValueError(f"it says {report.verdict}, but a part of it is worse")
    for check in report.checks:
        if any(found.verdict.severity > check.verdict.severity for found in check.findings):
            raise ValueError(f"{check.name} says {check.verdict}, but a finding is worse")
        if check.verdict is Verdict.PASS and check.gated:
            _require_passing(check)
        for curve in check.curves:
            columns = curve.baseline, curve.candidate, curve.gap, curve.allowed
            if any(len(column) != len(curve.steps) for column in columns):
                raise ValueError(f"the columns of the curve {curve.name!r} differ in length")
    for case in report.cases:
        _require_consistent(case.report)


def _require_passing(check: CheckResult) -> None:
    if check.compared <= 0:
        raise ValueError(f"{check.name} says PASS, but compared nothing")
    shown = [row.verdict for row in check.tensors] + [curve.verdict for curve in check.curves]
    if Verdict.FAIL in shown:
        raise ValueError(f"{check.name} says PASS, but shows a tensor or curve that fails")
