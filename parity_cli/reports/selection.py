"""Which parts of a report every format shows, and in which order."""

from collections.abc import Sequence

from msgspec.structs import replace

from parity_cli.model.exhibits import ConfigDifference, CurvePlot
from parity_cli.model.finding import Finding
from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict, combine


def own_checks(report: Report) -> list[CheckResult]:
    """A report's checks. Those of a matrix lose the findings that only repeat a case's verdict."""
    if not report.cases:
        return report.checks
    repeats = {
        verdict: tuple(f"{case.name}: " for case in report.cases if case.report.verdict is verdict)
        for verdict in Verdict
    }
    checks = []
    for check in report.checks:
        own = [
            found
            for found in check.findings
            if not found.message.startswith(repeats[found.verdict])
        ]
        if own:
            verdict = combine(found.verdict for found in own)
            checks.append(replace(check, verdict=verdict, findings=own, findings_total=len(own)))
    return checks


def checks_by_interest(report: Report) -> list[CheckResult]:
    """The worst verdict first, and before all the check that shows the first divergence."""
    first = report.first_divergence.check if report.first_divergence else None
    return sorted(
        own_checks(report), key=lambda check: (-check.verdict.severity, check.name != first)
    )


def curves_by_interest(check: CheckResult) -> list[CurvePlot]:
    """The worst verdict first, and before all the curve of the first finding."""
    first = check.findings[0].name if check.findings else None
    return sorted(check.curves, key=lambda curve: (-curve.verdict.severity, curve.name != first))


def differences_by_interest(check: CheckResult) -> list[ConfigDifference]:
    return sorted(check.differences, key=lambda item: -(item.verdict or Verdict.PASS).severity)


def first_findings(findings: Sequence[Finding], most: int | None) -> list[Finding]:
    """The first few. FAILs never crowd out that something was also BLOCKED."""
    chosen = list(findings[:most])
    if chosen and chosen[-1].verdict is not findings[-1].verdict:
        chosen.append(next(found for found in findings if found.verdict is findings[-1].verdict))
    return chosen


def case_grid(report: Report) -> tuple[list[str], list[list[CheckResult | None]]]:
    """The names of a matrix's checks, and each case's result for each."""
    results = [{check.name: check for check in case.report.checks} for case in report.cases]
    names = list(dict.fromkeys(name for by_name in results for name in by_name))
    return names, [[by_name.get(name) for name in names] for by_name in results]
