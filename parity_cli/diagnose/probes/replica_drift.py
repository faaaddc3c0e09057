"""Replicas that part, and tied weights that are tied no longer: replica_drift."""

from collections.abc import Iterator

from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.probes.frozen import WEIGHTS_BEFORE
from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.wording import untied_from
from parity_cli.model.finding import Finding
from parity_cli.model.probes import (
    ProbeSet,
    Summary,
)
from parity_cli.model.report import Cause
from parity_cli.model.wording import some


def lost_tie(name: str, evidence: Evidence) -> Explanation | None:
    if evidence.recordings is None:
        return None
    baseline, candidate = (
        {twin for group in run.tied if name in group for twin in group} - {name}
        for run in evidence.recordings
    )
    if lost := baseline - candidate:
        return untied_from(min(lost), "baseline")
    return untied_from(min(candidate - baseline), "candidate") if candidate - baseline else None


def drifted_replicas(first: Finding, runs: tuple[ProbeSet, ProbeSet]) -> Iterator[Cause]:
    assert first.step is not None and first.name is not None
    for role, run in (("candidate", runs[1]), ("baseline", runs[0])):
        for probe in run.probes.get((first.step, first.probe or "", first.name), ()):
            if isinstance(probe.content, Summary) and probe.content.replicas_equal is False:
                yield _drift(first, role, probe.content)
                return


def _drift(first: Finding, role: str, summary: Summary) -> Cause:
    recorded = summary.recorded
    ranks, drift = (recorded.drifted_ranks, recorded.drift) if recorded else ((), None)
    size = f", by a relative L2 of {drift:.2g} on rank {some(ranks)}" if drift and ranks else ""
    question = "is its gradient not reduced over every rank that holds it?"
    if first.step == 1 and first.probe in WEIGHTS_BEFORE:
        question = "was it initialised on each rank, and not broadcast?"
    return Cause(
        code="replica_drift",
        name=first.name,
        step=first.step,
        message=f"the {role}'s replicas of {first.name} part at step {first.step}{size}: "
        + question,
        data={"side": role, "ranks": ranks, "rel_l2": drift},
    )
