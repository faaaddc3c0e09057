"""The report for a terminal or a log.

It opens with the verdict, and closes with it again, beside the first divergence and its cause:
the end is what stays on the screen. However much fails, only `--verbose` makes it long.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parity_cli.model.finding import Finding
from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict
from parity_cli.reports import phrases, plots, tables
from parity_cli.reports.phrases import overall, standing, word
from parity_cli.reports.screen import BLANK, Line, Span, heading, labelled, plain, show, table
from parity_cli.reports.tables import more


class _Room(NamedTuple):
    """How many of each thing a check may show. None is all of them."""

    explained: int | None  # findings with their details
    findings: int | None
    rows: int | None
    plots: int | None
    remarks: int | None
    names: int | None  # in one remark


_EVERYTHING = _Room(None, None, None, None, None, None)
_LEADING = _Room(explained=1, findings=4, rows=5, plots=1, remarks=5, names=8)
_FOLLOWING = _Room(explained=1, findings=1, rows=3, plots=0, remarks=3, names=4)
_MOST_CAUSES = 3
_MOST_CASES_EXPLAINED = 10
_OPERATORS_AROUND = 3


def print_report(report: Report, *, verbose: bool = False) -> None:
    show(_report_lines(report, verbose))


def format_report(report: Report, *, verbose: bool = False) -> str:
    """The same report as plain text, with no line wrapped."""
    return plain(_report_lines(report, verbose))


def format_check(check: CheckResult) -> str:
    """One check's part of the report, with every listed finding explained."""
    return plain(_check_lines(check, _LEADING._replace(explained=None, findings=None)))


def format_verdict(report: Report) -> str:
    """The report's closing lines: the verdict, the first divergence and its cause."""
    return plain(_closing_lines(report, verbose=False))


def _report_lines(report: Report, verbose: bool) -> Iterator[Line]:
    verdict = overall(report)
    sides = [f"{label} {text}" for label, text in phrases.terms(report)[: None if verbose else 2]]
    yield heading(word(verdict), verdict, Span("  ".join(sides) or phrases.headline(report)))
    yield BLANK
    leading = next(iter(phrases.checks_by_interest(report)), None)
    for check in report.checks:
        room = _LEADING if check is leading else _FOLLOWING
        if check.name == "curves" and check.verdict is Verdict.FAIL:
            room = room._replace(plots=1)
        yield from _check_lines(check, _EVERYTHING if verbose else room)
    if report.cases:
        yield from _case_lines(report, verbose)
    yield BLANK
    yield from _closing_lines(report, verbose)


def _check_lines(check: CheckResult, room: _Room) -> Iterator[Line]:
    verdict = standing(check)
    yield heading(
        word(verdict), verdict, Span(check.name, "bold"), Span(f": {phrases.extent(check)}")
    )
    findings = phrases.first_findings(check.findings, room.findings)
    explained = phrases.first_findings(findings, room.explained)
    for finding in findings:
        yield from _finding_lines(finding, explain=finding in explained)
    yield from more(max(check.findings_total, len(check.findings)), len(findings), "finding")
    yield from _exhibit_lines(check, room)
    said = [finding.details.get("limit", "") for finding in explained]
    limits = [limit for limit in check.limits if not any(s and s in limit for s in said)]
    yield from _remarks("limit", limits, room.remarks)
    caveats = phrases.caveats(check, most_names=room.names)
    remarks = [text if label == "note" else f"{label}: {text}" for label, text in caveats]
    yield from _remarks("note", remarks, room.remarks)


def _finding_lines(finding: Finding, *, explain: bool) -> Iterator[Line]:
    colour = "red" if finding.verdict is Verdict.FAIL else "yellow"
    yield Line([Span(f"  {finding.verdict:<6} ", colour)], [Span(finding.message)])
    if explain:
        yield from (labelled(label, text) for label, text in finding.details.items())


def _exhibit_lines(check: CheckResult, room: _Room) -> Iterator[Line]:
    failed = [curve for curve in phrases.curves_by_interest(check) if curve.verdict is Verdict.FAIL]
    for curve in failed[: room.plots]:
        yield from plots.gap_plot(curve)
    if room is _EVERYTHING or (check.verdict is Verdict.FAIL and room.plots):
        if len(check.tensors) > 1:
            yield from tables.tensor_table(check.tensors, room.rows)
        yield from plots.layer_strips(check, room.plots)
    if room is _EVERYTHING or check.verdict is not Verdict.PASS:
        for context in check.operators[: room.plots]:
            yield from tables.operator_table(context, room.plots and _OPERATORS_AROUND)
    found = {finding.name for finding in check.findings}
    differences = phrases.differences_by_interest(check)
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
    if troubled:
        yield BLANK
    for case in troubled[:_MOST_CASES_EXPLAINED]:
        verdict, trouble = case.report.verdict, phrases.first_trouble(case.report)
        yield heading(verdict, verdict, Span(case.name, "bold"), Span(f": {trouble}"))
        if first := case.report.first_divergence:
            yield labelled("first", phrases.where(first))
        yield from (labelled("cause", cause.message) for cause in case.report.causes[:1])
    yield from more(len(troubled), _MOST_CASES_EXPLAINED, "case")


def _closing_lines(report: Report, verbose: bool) -> Iterator[Line]:
    verdict = overall(report)
    yield heading(word(verdict), verdict, Span(phrases.headline(report), "bold"))
    most_causes = None if verbose else _MOST_CAUSES
    rows = phrases.conclusions(report, most_causes=most_causes)
    for cause in report.causes[:most_causes]:
        rule = (cause.rule or "").strip().splitlines()
        rows += [("" if index else "policy rule", line) for index, line in enumerate(rule)]
    rows += phrases.caveats(report)
    if verbose and report.command:
        rows.append(("command", report.command))
    yield from table([], ([Span(label, "dim"), text] for label, text in rows))
