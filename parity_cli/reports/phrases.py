"""What every format says about a report, worded once."""

import json
import math
from typing import Any

from parity_cli.model.exhibits import ConfigDifference, Figure, TensorRow
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place
from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import clipped, count, some
from parity_cli.reports.selection import own_checks

NOTE = "NOTE"
_LONGEST_VALUE = 200

_ON_GATES = {
    Verdict.PASS: "nothing was loosened",
    Verdict.FAIL: "the new file could pass what the old one fails",
    Verdict.BLOCKED: "neither file holds a gate",
}
_ON_EXPORT = {
    Verdict.PASS: "the captured model agrees with eager",
    Verdict.FAIL: "the model is not captured faithfully",
    Verdict.BLOCKED: "the captured model could not be checked against eager",
}
_ON_ITS_OWN = {"gates": _ON_GATES, "export": _ON_EXPORT}  # these compare no runs


def standing(check: CheckResult) -> Verdict | None:
    """A check's verdict, or None where it only informs."""
    return check.verdict if check.gated or check.verdict is not Verdict.PASS else None


def overall(report: Report) -> Verdict | None:
    """A report's verdict, or None where nothing was gated."""
    informs = report.checks and not report.cases and not any(map(standing, report.checks))
    return None if informs and report.verdict is Verdict.PASS else report.verdict


def word(verdict: Verdict | None) -> str:
    return NOTE if verdict is None else verdict.value


def headline(report: Report) -> str:
    """The verdict in plain words."""
    if overall(report) is None:
        return "nothing was gated: the policy sets no budget for these figures"
    if report.cases:
        verdicts = [case.report.verdict for case in report.cases]
        tally = [f"{verdicts.count(v):,} {v}" for v in Verdict if v in verdicts]
        return f"{count(len(verdicts), 'case')}: {', '.join(tally)}"
    if len(report.checks) == 1 and (wording := _ON_ITS_OWN.get(report.checks[0].name)):
        return wording[report.verdict]
    gated = [check for check in report.checks if check.gated] or report.checks
    passed, failed, blocked = (
        _joined([check.name for check in gated if check.verdict is verdict])
        for verdict in (Verdict.PASS, Verdict.FAIL, Verdict.BLOCKED)
    )
    if report.verdict is Verdict.PASS:
        return f"the runs agree in {passed}"
    if report.verdict is Verdict.FAIL:
        return f"the runs differ in {failed}" + (
            f"; {blocked} could not be settled" if blocked else ""
        )
    about = f" in {blocked}" if blocked not in ("", "evidence", "matrix", "noise") else ""
    return f"the evidence cannot settle whether the runs agree{about}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def extent(check: CheckResult) -> str:
    """How much a check compared."""
    if standing(check) is None:
        return "shown, but not gated"
    if not check.compared:
        return "nothing compared"
    return f"{count(check.compared, _singular(check.unit), check.unit)} compared"


def _singular(unit: str) -> str:
    if unit.endswith("ies"):
        return unit[:-3] + "y"
    return unit[:-2] if unit.endswith(("ches", "shes")) else unit.removesuffix("s")


def where(place: Place, unit: str = "step") -> str:
    """A place, as far as the evidence tells it."""
    parts = [
        None if place.step is None else f"{unit} {place.step}",
        f"{place.stage} ({place.probe})"
        if place.stage and place.probe and place.probe != place.stage
        else place.stage or place.probe,
        place.name,
        None if place.rank is None else f"rank {place.rank}",
    ]
    return ", ".join(dict.fromkeys(filter(None, parts)))


def conclusions(report: Report, *, most_causes: int | None = None) -> list[tuple[str, str]]:
    """Labelled lines on where the runs first part, and why."""
    lines: list[tuple[str, str]] = []
    first = report.first_divergence
    if first:
        seen_in = f" ({first.check})" if len(report.checks) > 1 else ""
        in_rows = any(check.counts_rows and check.name == first.check for check in report.checks)
        unit = "row" if in_rows else "step"
        place = where(first, unit)
        lines.append(("first divergence", place + seen_in if place else first.check))
        lines.append(("what differs", first.message))
        # An earlier call of the same operator would read as a contradiction.
        if first.last_agreed and where(first.last_agreed) not in ("", where(first)):
            lines.append(("last agreement", where(first.last_agreed, unit)))
        if first.consequences:
            lines.append(("after it", count(first.consequences, "later difference")))
    elif finding := _deciding_finding(report):
        lines.append(("why", finding.message))
        if "next" in finding.details:
            lines.append(("next", finding.details["next"]))
    causes = report.causes[:most_causes]
    for cause in causes:
        named = cause.name is None or cause.name in cause.message
        lines.append(("likely cause", cause.message if named else f"{cause.name}: {cause.message}"))
    if len(causes) < len(report.causes):
        lines.append(("", f"and {count(len(report.causes) - len(causes), 'more cause')}"))
    if first and first.record_next:
        lines.append(("to narrow it", first.record_next))
    return lines


def _deciding_finding(report: Report) -> Finding | None:
    findings = (finding for check in own_checks(report) for finding in check.findings)
    return next((finding for finding in findings if finding.verdict is report.verdict), None)


def terms(report: Report) -> list[tuple[str, str]]:
    """Labelled lines on what was compared with what, and under which policy."""
    topology = report.topology and f"{report.topology} ({report.topology_source or 'default'})"
    lines = {
        "baseline": report.baseline,
        "candidate": report.candidate,
        "policy": report.policy_source,
        "topology": topology,
    }
    return [(label, text) for label, text in lines.items() if text]


def limits(check: CheckResult) -> list[tuple[str, str]]:
    return [("limit", limit) for limit in check.limits]


def caveats(result: Report | CheckResult, *, most_names: int | None = 8) -> list[tuple[str, str]]:
    """Labelled lines on what was not checked, one for each reason, and then the notes."""
    names: dict[str, list[str]] = {}
    for item in result.not_checked:
        names.setdefault(item.reason, []).append(item.name)
    omitted = [f"{some(group, most_names or len(group))} ({why})" for why, group in names.items()]
    return [("not checked", text) for text in omitted] + [("note", note) for note in result.notes]


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def times_limit(ratio: float | None) -> str:
    """An error over its limit. What is over never reads as exactly 1."""
    if ratio is None or not math.isfinite(ratio):
        return "-" if ratio is None else "over"
    rounded = float(number(ratio))
    if rounded == 1 < ratio:
        return ">1×"
    return f"{rounded:,.0f}×" if 1_000 <= rounded < 1e7 else f"{number(ratio)}×"


def config_values(difference: ConfigDifference) -> tuple[str, str]:
    def shown(side: str, value: Any) -> str:
        if difference.absent_from in (side, "both"):
            return "(absent)"
        return clipped(json.dumps(value, ensure_ascii=False, default=str), _LONGEST_VALUE)

    return shown("baseline", difference.baseline), shown("candidate", difference.candidate)


def figure_cells(figure: Figure) -> tuple[str, str, str]:
    """A performance figure's baseline, candidate and change."""

    def shown(value: float | None) -> str:
        if value is None:
            return "-"
        return f"{f'{value:,.0f}' if abs(value) >= 1000 else number(value, 4)} {figure.unit}"

    change = "-"
    if figure.baseline and figure.candidate is not None:
        change = f"{figure.candidate / figure.baseline - 1:+.1%}"
    return shown(figure.baseline), shown(figure.candidate), change


def budget(figure: Figure) -> str:
    return " ".join(filter(None, [figure.verdict, figure.budget]))


def tensor_context(row: TensorRow) -> str:
    """What tells a row from others of the same name."""
    step = None if row.step is None else f"step {row.step}"
    rank = f"rank {row.rank}" if row.rank else None
    return ", ".join(filter(None, [row.probe, step, rank]))


def tensor_label(row: TensorRow) -> str:
    context = tensor_context(row)
    return f"{row.name} ({context})" if context else row.name or ""
