"""Markdown for a pull-request comment or a CI job's summary."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import clipped, count
from parity_cli.reports import phrases, plots, selection
from parity_cli.reports.folding import families
from parity_cli.reports.phrases import number, overall, standing, times_limit, word
from parity_cli.reports.screen import plain
from parity_cli.reports.text import printable

COMMENT_BYTES = 60_000  # GitHub refuses a comment of more than 65,536 characters
_MOST_EXPLAINED = 3
_MOST_ROWS = 10
_MOST_CASES = 100
_MARKS = {Verdict.PASS: "✅", Verdict.FAIL: "❌", Verdict.BLOCKED: "⚠️", None: "ℹ️"}
_CUT = "_Cut short to fit. The HTML and JSON reports hold the rest._"

# What starts emphasis, code, a link, maths or a block. An underscore within a word starts nothing.
_SYNTAX = re.compile(
    r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )"
)


def render_markdown(report: Report, *, most_bytes: int = COMMENT_BYTES) -> str:
    """The most telling blocks come first, and those that do not fit are left out."""
    kept: list[str] = []
    room = most_bytes - len(_CUT) - 2
    for block in filter(None, _blocks(report)):
        room -= len(block.encode()) + 2
        if room < 0 and kept:
            kept.append(_CUT)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _escape(text: str) -> str:
    text = _SYNTAX.sub(r"\\\g<0>", printable(clipped(text)).strip())
    # A word joiner after @ keeps a name from notifying somebody.
    return html.escape(text, quote=False).replace("@", "@&#8288;")


def _preformatted(text: str) -> str:
    """Unlike a fence, this cannot be closed by what it holds."""
    lines = "\n".join(printable(clipped(line)) for line in text.splitlines())
    inert = html.escape(lines, quote=False).replace("|", "&#124;").replace("`", "&#96;")
    return f"<pre>\n{inert}\n</pre>" if lines else ""


def _badge(verdict: Verdict | None) -> str:
    return f"{_MARKS[verdict]} {word(verdict)}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], most: int = _MOST_ROWS) -> str:
    if not rows:
        return ""
    grid = [map(_escape, header), ["---"] * len(header), *(map(_escape, r) for r in rows[:most])]
    lines = [f"| {' | '.join(cells)} |" for cells in grid]
    if len(rows) > most:
        lines.append(f"\nand {count(len(rows) - most, 'more row')}")
    return "\n".join(lines)


def _bullets(items: Iterable[tuple[str, str]], indent: str = "") -> str:
    return "\n".join(
        f"{indent}- {f'**{_escape(label)}:** ' if label else ''}{_escape(text)}"
        for label, text in items
    )


def _blocks(report: Report) -> Iterator[str]:
    yield f"## parity: {_badge(overall(report))}"
    yield _escape(phrases.sentence(phrases.headline(report)))
    yield _bullets(phrases.conclusions(report, most_causes=_MOST_EXPLAINED))
    yield _case_grid(report)
    rows = [
        [_badge(standing(check)), check.name, phrases.extent(check), "; ".join(check.limits[:3])]
        for check in selection.own_checks(report)
    ]
    yield _table(["Verdict", "Check", "Extent", "Limit"], rows, len(rows))
    yield _bullets([*phrases.terms(report), *phrases.caveats(report)])
    for check in selection.checks_by_interest(report):
        if blocks := list(filter(None, _check_blocks(check))):
            yield f"### {_badge(standing(check))} {_escape(check.name)}"
            yield from blocks
    for case in report.cases:
        if case.report.verdict is not Verdict.PASS:
            yield f"### {_badge(case.report.verdict)} {_escape(case.name)}"
            yield _bullets(phrases.conclusions(case.report, most_causes=_MOST_EXPLAINED))
    for cause in report.causes[:_MOST_EXPLAINED]:
        if cause.rule:
            yield f"A policy rule that would make them match:\n\n{_preformatted(cause.rule)}"
    if report.command:
        yield f"To reproduce:\n\n{_preformatted(report.command)}"


def _case_grid(report: Report) -> str:
    names, grid = selection.case_grid(report)
    rows = [
        [
            case.name,
            _badge(case.report.verdict),
            *(_badge(standing(check)) if check else "" for check in results),
        ]
        for case, results in zip(report.cases, grid, strict=True)
    ]
    return _table(["Case", "Verdict", *names], rows, _MOST_CASES)


def _check_blocks(check: CheckResult) -> Iterator[str]:
    yield "\n".join(filter(None, _finding_bullets(check)))
    for curve in selection.curves_by_interest(check)[:1]:
        if curve.verdict is Verdict.FAIL and curve.axis in ("step", "row"):
            yield _preformatted(plain(plots.gap_plot(curve)))
    yield _tensor_table(check)
    differences = selection.differences_by_interest(check)
    yield _table(
        ["Setting", "Baseline", "Candidate", "Why it is listed"],
        [[item.path, *phrases.config_values(item), item.reason] for item in differences],
    )
    yield _table(
        ["Figure", "Baseline", "Candidate", "Change", "Budget"],
        [[item.name, *phrases.figure_cells(item), phrases.budget(item)] for item in check.figures],
    )
    yield _bullets(phrases.caveats(check)[:_MOST_ROWS])


def _finding_bullets(check: CheckResult) -> Iterator[str]:
    shown = selection.first_findings(check.findings, _MOST_ROWS)
    explained = selection.first_findings(shown, _MOST_EXPLAINED)
    for finding in shown:
        yield _bullets([(finding.verdict, finding.message)])
        if finding in explained:
            yield _bullets(finding.details.items(), "  ")
    if check.findings_total > len(shown):
        yield f"- and {count(check.findings_total - len(shown), 'more finding')}"


def _tensor_table(check: CheckResult) -> str:
    rows = [
        [
            phrases.tensor_label(worst := family.rows[0]),
            f"{family.failing} of {len(family.rows)}",
            number(worst.rel_l2),
            number(worst.max_abs),
            times_limit(worst.over_limit),
        ]
        for family in families(check.tensors)
        if family.failing
    ]
    return _table(["Worst tensor of its kind", "Failing", "Rel. L2", "Max abs", "vs limit"], rows)
