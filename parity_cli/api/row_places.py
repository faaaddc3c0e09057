"""Where neither log has steps, a report must not call its rows steps."""

from msgspec.structs import replace

from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.report import CheckResult, Report

_STEP = lazy_regex(r"(?<![-\w])step(?=s? \d)|(?<=\d )step(?=s?\b)")


def with_rows_for_steps(report: Report) -> Report:
    """Only the words change. The `step` fields keep the row's number, which --steps takes."""
    if not any(check.counts_rows for check in report.checks):
        return report
    checks = [_reworded(check) if check.counts_rows else check for check in report.checks]
    first, causes = report.first_divergence, report.causes
    if first and first.check == "curves":
        first = replace(first, message=_in_rows(first.message), record_next=None)
        causes = [replace(cause, message=_in_rows(cause.message)) for cause in causes]
    return replace(report, checks=checks, first_divergence=first, causes=causes)


def _reworded(check: CheckResult) -> CheckResult:
    findings = [
        replace(
            found,
            message=_in_rows(found.message),
            details={label: _in_rows(text) for label, text in found.details.items()},
        )
        if found.step is not None
        else found
        for found in check.findings
    ]
    return replace(check, findings=findings, curves=[replace(c, axis="row") for c in check.curves])


def _in_rows(text: str) -> str:
    return _STEP.sub("row", text)
