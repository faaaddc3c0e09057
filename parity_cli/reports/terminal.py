"""The report for a terminal or a log.

It opens with the verdict, and closes with it again, beside the first divergence and its cause:
the end is what stays on the screen, so the check that shows the divergence comes last. However much
fails, only `--verbose` makes it long.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from parity_cli.checks.wording import TOO_WIDE
from parity_cli.model.finding import Finding
from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict
from parity_cli.reports import phrases, plots, selection, tables
from parity_cli.reports.phrases import overall, standing, word
from parity_cli.reports.screen import (
    BLANK,
    Line,
    Span,
    heading,
    labelled,
    margin,
    plain,
    show,
    table,
)
from parity_cli.reports.tables import more


class _Room(NamedTuple):
    """How many of each thing a check may show. None is all of them."""

    explained: int | None = None  # findings with their details
    details: tuple[str, ...] | None = None  # the labels shown of a FAIL
    findings: int | None = None
    rows: int | None = None
    tensors: int | None = None  # rows of the table of tensors
    plots: int | None = None
    remarks: int | None = None
    names: int | None = None  # in one remark


_EVERYTHING = _Room()
_ALONE = _Room(explained=1, findings=4, rows=4, tensors=4, plots=1, remarks=5, names=8)
# Where several checks do not pass: the one that shows the first divergence, and the others.
_LEADING = _ALONE._replace(findings=2, tensors=0, remarks=2)
_FOLLOWING = _LEADING._replace(
    details=("first", "limit", "note"), findings=1, rows=2, remarks=1, names=4
)
_REPEATS = ("what differs", "why", "next")  # closing lines that may quote a finding
_STILL_IN_SIGHT = 10  # lines above the closing ones
_MOST_CAUSES = 3
_MOST_CASES_EXPLAINED = 6
_OPERATORS_AROUND = 3


def print_report(report: Report, *, verbose: bool = False) -> None:
    show(_report_lines(report, verbose))


def format_report(report: Report, *, verbose: bool = False) -> str:
    """The same report as plain text, with no line wrapped."""
    return plain(_report_lines(report, verbose))


def format_check(check: CheckResult) -> str:
    """One check's part of the report, with every listed finding explained."""
    return plain(_check_lines(check, _ALONE._replace(explained=None, findings=None)))


def format_verdict(report: Report) -> str:
    """The report's closing lines: the verdict, the first divergence and its cause."""
    return plain(_closing_lines(report, verbose=False))


def _report_lines(report: Report, verbose: bool) -> Iterator[Line]:
    verdict = overall(report)
    sides = [f"{label} {text}" for label, text in phrases.terms(report)[: None if verbose else 2]]
    yield heading(word(verdict), verdict, Span("  ".join(sides) or phrases.headline(report)))
    yield BLANK
    said: set[str] = set()
    if verbose or report.verdict is Verdict.PASS:
        for check in selection.own_checks(report):
            yield from _check_lines(check, _EVERYTHING if verbose else _ALONE)
    else:
        lines = list(_troubled_lines(report))
        said = {span.text for line in lines[-_STILL_IN_SIGHT:] for span in line.body}
        yield from lines
    if report.cases:
        yield from _case_lines(report, verbose)
    yield BLANK
    yield from _closing_lines(report, verbose, said)


def _troubled_lines(report: Report) -> Iterator[Line]:
    checks = selection.checks_by_interest(report)
    troubled = [check for check in checks if check.verdict is not Verdict.PASS]
    for check in checks[len(troubled) :]:
        if standing(check) is None:
            yield _check_heading(check)
        else:
            yield from _check_lines(check, _FOLLOWING)
    for check in reversed(troubled[1:]):
        yield from _check_lines(check, _FOLLOWING)
    for check in troubled[:1]:
        yield from _check_lines(check, _LEADING if troubled[1:] else _ALONE)


def _check_heading(check: CheckResult) -> Line:
    verdict, extent = standing(check), phrases.extent(check)
    return heading(word(verdict), verdict, Span(check.name, "bold"), Span(f": {extent}"))


def _check_lines(check: CheckResult, room: _Room) -> Iterator[Line]:
    yield _check_heading(check)
    findings = selection.first_findings(_distinct_findings(check, room), room.findings)
    explained = selection.first_findings(findings, room.explained)
    for finding in findings:
        colour = "red" if finding.verdict is Verdict.FAIL else "yellow"
        yield Line([margin(finding.verdict, colour)], [Span(finding.message)])
        if finding in explained:
            yield from _detail_lines(finding, room)
        elif "source" in finding.details:
            yield labelled("source", finding.details["source"])
    yield from more(max(check.findings_total, len(check.findings)), len(findings), "finding")
    yield from _exhibit_lines(check, room)
    if room is _EVERYTHING or not any("limit" in finding.details for finding in explained):
        yield from _remarks("limit", check.limits, room.remarks)
    caveats = phrases.caveats(check, most_names=room.names)
    omitted = [f"{label}: {text}" for label, text in caveats if label != "note"]
    yield from _remarks("note", omitted, room.remarks)
    yield from _remarks("note", check.notes, room.remarks)


def _distinct_findings(check: CheckResult, room: _Room) -> list[Finding]:
    """Where a table names the failing tensors, one finding of each kind says enough of them."""
    if room.findings is None or not check.findings:
        return check.findings
    named = {found.name for found in check.findings}
    tabled = {r.name for r in check.tensors if r.name in named and r.verdict is Verdict.FAIL}
    distinct: dict[object, Finding] = {}
    for position, found in enumerate(check.findings):
        distinct.setdefault(
            (found.verdict, found.code) if found.name in tabled else position, found
        )
    return list(distinct.values())


def _detail_lines(finding: Finding, room: _Room) -> Iterator[Line]:
    details = dict(finding.details)
    if room is _LEADING and details.get("passes") == TOO_WIDE and "size" in details:
        del details["passes"]
        details["size"] += "; no sane tolerance passes"
    for label, text in details.items():
        if room.details is None or label in room.details or finding.verdict is Verdict.BLOCKED:
            lines = text.split("\n") if label == "output" else [text]  # a command's own
            yield from (labelled("" if at else label, line) for at, line in enumerate(lines))


def _exhibit_lines(check: CheckResult, room: _Room) -> Iterator[Line]:
    curves = selection.curves_by_interest(check)
    failing = [
        curve for curve in curves if curve.verdict is Verdict.FAIL and curve.axis in ("step", "row")
    ]
    for curve in failing[: room.plots]:
        yield from plots.gap_plot(curve)
    if len(check.tensors) > 1:
        yield from tables.tensor_table(check.tensors, room.tensors)
    if check.verdict is Verdict.FAIL:
        yield from plots.layer_strips(check, room.plots)
    if room is _EVERYTHING or (check.verdict is not Verdict.PASS and room is not _FOLLOWING):
        for context in check.operators[: room.plots]:
            yield from tables.operator_table(context, room.plots and _OPERATORS_AROUND)
    differences = selection.differences_by_interest(check)
    found = {finding.name for finding in check.findings}
    others = [item for item in differences if room is _EVERYTHING or item.path not in found]
    yield from tables.config_table(others, room.rows)
    yield from tables.figure_table(check.figures)


def _remarks(label: str, remarks: Sequence[str], most: int | None) -> Iterator[Line]:
    shown = remarks if most is None or len(remarks) <= most + 1 else remarks[:most]
    yield from (labelled(label, remark) for remark in shown)
    yield from more(len(remarks), len(shown), label)


def _case_lines(report: Report, verbose: bool) -> Iterator[Line]:
    yield from tables.case_table(report)
    if verbose:
        for case in report.cases:
            yield BLANK
            yield heading("case", None, Span(case.name, "bold"), Span(f" ({case.kind})"))
            yield from _report_lines(case.report, verbose=False)
        return
    troubled = [case for case in report.cases if case.report.verdict is not Verdict.PASS]
    troubled.sort(key=lambda case: -case.report.verdict.severity)
    for case in troubled[:_MOST_CASES_EXPLAINED]:
        yield BLANK
        yield heading(case.report.verdict, case.report.verdict, Span(case.name, "bold"))
        yield from _labelled_table(phrases.conclusions(case.report, most_causes=1))
    yield from more(len(troubled), _MOST_CASES_EXPLAINED, "case")


def _closing_lines(report: Report, verbose: bool, said: Collection[str] = ()) -> Iterator[Line]:
    verdict = overall(report)
    yield heading(word(verdict), verdict, Span(phrases.headline(report), "bold"))
    most_causes = None if verbose else _MOST_CAUSES
    rows = phrases.conclusions(report, most_causes=most_causes)
    rows = [(label, text) for label, text in rows if label not in _REPEATS or text not in said]
    for cause in report.causes[:most_causes]:
        rule = (cause.rule or "").strip().splitlines()
        rows += [("" if index else "policy rule", line) for index, line in enumerate(rule)]
    if report.cases:
        rows.append(("policy", report.policy_source or "none"))
    rows += phrases.caveats(report)
    if verbose and report.command:
        rows.append(("command", report.command))
    yield from _labelled_table(rows)


def _labelled_table(rows: Sequence[tuple[str, str]]) -> Iterator[Line]:
    return table([], ([Span(label, "dim"), text] for label, text in rows))
