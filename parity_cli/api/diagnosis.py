"""PLACEHOLDER: its owner replaces this file."""

from parity_cli.api.job import Job, Outcome
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.verdict import Verdict


def diagnose(job: Job, outcomes: dict[str, Outcome]) -> tuple[Divergence | None, list[Cause]]:
    failures = [
        (found.moment, name, found)
        for name, outcome in outcomes.items()
        for found in outcome.result.findings
        if found.verdict is Verdict.FAIL
    ]
    if not failures:
        return None, []
    _, name, found = min(failures, key=lambda item: item[0])
    return Divergence(
        step=found.step, stage=found.stage, name=found.name, check=name, message=found.message
    ), []
