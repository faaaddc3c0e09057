"""Handing what the checks saw to `diagnose`."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from parity_cli.checks.job import Job, Outcome
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.verdict import Verdict

if TYPE_CHECKING:
    from parity_cli.diagnose.evidence import Evidence
    from parity_cli.model.recording import StepIdentity


@dataclass
class Diagnosis:
    first_divergence: Divergence | None = None
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on the parts that were given up


def diagnose(job: Job, outcomes: dict[str, Outcome]) -> Diagnosis:
    """Where the runs first part, and why. Nothing here can change or lose a verdict."""
    diagnosis = Diagnosis()
    if all(outcome.result.verdict is Verdict.PASS for outcome in outcomes.values()):
        return diagnosis
    from parity_cli.diagnose.divergence import describe_divergence, in_order_of_time
    from parity_cli.diagnose.guard import noting_faults, optional
    from parity_cli.diagnose.registry import examiners_of

    with noting_faults(diagnosis.notes):
        evidence = _evidence(job, outcomes)
        examiners = examiners_of(evidence)
        if differences := in_order_of_time(evidence, examiners):
            with optional():
                from parity_cli.diagnose.causes import find_causes

                diagnosis.causes = find_causes(differences, evidence, examiners.values())
            diagnosis.first_divergence = describe_divergence(
                differences[0], evidence, examiners, explained=bool(diagnosis.causes)
            )
    return diagnosis


def _evidence(job: Job, outcomes: dict[str, Outcome]) -> Evidence:
    from parity_cli.checks.tensors.evidence import TensorEvidence
    from parity_cli.diagnose.evidence import Checked, Evidence

    checks = [Checked(outcome.result, outcome.evidence) for outcome in outcomes.values()]
    pairs = (item for _, read in checks if isinstance(read, TensorEvidence) for item in read.pairs)
    return Evidence(
        checks=checks,
        tensors=sorted(pairs, key=lambda item: item.pair.place.moment),
        resume=job.terms.resume,
        calibrated=job.noise is not None,
        identities=partial(_identities, job),
    )


def _identities(job: Job, step: int) -> tuple[StepIdentity | None, StepIdentity | None]:
    from parity_cli.readers.identities import read_identity

    return (
        job.baseline.load(read_identity, step),
        job.candidate.load(read_identity, step - job.options.step_offset),
    )
