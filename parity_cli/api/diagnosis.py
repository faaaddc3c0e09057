"""Handing what the checks saw to `diagnose`."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from parity_cli.api.job import Job, Outcome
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
    results = {name: outcome.result for name, outcome in outcomes.items()}
    if all(result.verdict is Verdict.PASS for result in results.values()):
        return Diagnosis()
    from parity_cli.diagnose.divergence import describe_divergence, in_order_of_time
    from parity_cli.diagnose.guard import optional

    differences = in_order_of_time(results)
    if not differences:
        return Diagnosis()
    evidence = _evidence(job, outcomes)
    causes: list[Cause] = []
    with optional():
        from parity_cli.diagnose.causes import find_causes

        causes = find_causes(differences, evidence)
    return Diagnosis(describe_divergence(differences[0], evidence, explained=bool(causes)), causes)


def _evidence(job: Job, outcomes: dict[str, Outcome]) -> Evidence:
    from parity_cli.diagnose.evidence import Evidence

    seen: dict[str, Any] = {name: outcome.evidence for name, outcome in outcomes.items()}
    probes = seen.get("probes")
    tensors = [
        pair for name in ("tensors", "checkpoints") if seen.get(name) for pair in seen[name].pairs
    ]
    return Evidence(
        results={name: outcome.result for name, outcome in outcomes.items()},
        curves=seen.get("curves"),
        probes=probes and (probes.baseline, probes.candidate),
        tensors=sorted(tensors, key=lambda item: item.pair.place.moment),
        configs=seen["configs"].pairs if seen.get("configs") else [],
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
