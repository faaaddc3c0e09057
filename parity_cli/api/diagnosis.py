"""Handing what the checks saw to `diagnose`."""

from msgspec import Struct

from parity_cli.checks.job import Job, Outcome
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.verdict import Verdict


class Diagnosis(Struct):
    first_divergence: Divergence | None = None
    causes: list[Cause] = []
    notes: list[str] = []  # on the parts that were given up


def diagnose(job: Job, outcomes: dict[str, Outcome]) -> Diagnosis:
    """Where the runs first part, and why. Nothing here can change or lose a verdict."""
    diagnosis = Diagnosis()
    if all(outcome.result.verdict is Verdict.PASS for outcome in outcomes.values()):
        return diagnosis
    from parity_cli.diagnose.divergence import describe_divergence, in_order_of_time
    from parity_cli.diagnose.evidence import Evidence
    from parity_cli.diagnose.guard import noting_faults, optional
    from parity_cli.diagnose.registry import examiners_of

    with noting_faults(diagnosis.notes):
        evidence = Evidence(job, list(outcomes.values()))
        examiners = examiners_of(evidence)
        if differences := in_order_of_time(evidence, examiners):
            with optional():
                from parity_cli.diagnose.causes import find_causes

                diagnosis.causes = find_causes(differences, evidence, examiners.values())
            diagnosis.first_divergence = describe_divergence(
                differences[0], evidence, examiners, explained=bool(diagnosis.causes)
            )
    return diagnosis
