"""The one place that turns the outcomes of checks into a report."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from parity_cli.api.row_places import with_rows_for_steps
from parity_cli.checks.job import Job, Outcome
from parity_cli.checks.registry import CHECKS
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding
from parity_cli.model.report import Case, CheckResult, Report, conclude, could_not_read
from parity_cli.model.strict_json import to_strict
from parity_cli.model.verdict import Verdict, combine
from parity_cli.terms.rule_use import RuleAudit
from parity_cli.terms.terms import Terms

_SPELLINGS = {name: spec.spelling for name, spec in CHECKS.items() if spec.spelling}


def assemble(
    checks: Sequence[CheckResult],
    terms: Terms | None = None,
    *,
    notes: Sequence[str] = (),
    **fields: Any,
) -> Report:
    """The verdict follows from the checks that are gated, and from rules that went unused."""
    if terms is not None:
        policy = to_strict(terms.policy)
        fields |= {
            "policy": policy,
            "policy_source": terms.source if terms.named or policy else None,
        }
        if _verdict(checks) is Verdict.PASS:
            audit = RuleAudit(
                terms.policy, terms.source, terms.rule_use, terms.ignored_globs, _SPELLINGS
            )
            remarks = list(audit.remarks())
            notes = [*notes, *(remark for remark in remarks if isinstance(remark, str))]
            if findings := [remark for remark in remarks if isinstance(remark, Finding)]:
                checks = [*checks, conclude("policy", findings, compared=0)]
    report = Report(verdict=_verdict(checks), checks=list(checks), notes=list(notes), **fields)
    return with_rows_for_steps(report)


def diagnosed(
    job: Job, outcomes: Mapping[str, Outcome], *, notes: Sequence[str] = (), **fields: Any
) -> Report:
    """The report of these outcomes, with where the runs first part and why."""
    from parity_cli.api.diagnosis import diagnose

    diagnosis = diagnose(job, dict(outcomes))
    return assemble(
        [outcome.result for outcome in outcomes.values()],
        job.terms,
        notes=[*notes, *diagnosis.notes],
        first_divergence=diagnosis.first_divergence,
        causes=diagnosis.causes,
        **fields,
    )


def case_finding(case: Case) -> Finding:
    decisive = (found for found in case.report.findings if found.verdict is case.report.verdict)
    first = min(decisive, key=lambda found: (not found.code.startswith("launch"), found.moment))
    details = first.details | {"rerun": case.report.command}
    return structs.replace(first, message=f"{case.name}: {first.message}", details=details)


def extended(report: Report, check: CheckResult) -> Report:
    checks = [*report.checks, check]
    return structs.replace(report, checks=checks, verdict=_verdict(checks))


def unread(check: str, error: EvidenceError) -> Report:
    return assemble([could_not_read(check, error)])


def _verdict(checks: Sequence[CheckResult]) -> Verdict:
    gated = [result.verdict for result in checks if result.gated]
    return combine(gated or [result.verdict for result in checks])
