"""What probes show of a parameter beyond one pair of values: frozen and replica_drift."""

from collections.abc import Iterator

from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.relatives import frozen_since, untied_from
from parity_cli.diagnose.suspect import Explanation
from parity_cli.model.finding import Finding
from parity_cli.model.probes import (
    ACTIVATION_STAGES,
    OPTIMIZER_STATE,
    UPDATE,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    ProbeSet,
    Summary,
)
from parity_cli.model.report import Cause
from parity_cli.model.wording import some

_WEIGHTS = (WEIGHT_BEFORE, "main_before"), (WEIGHT_AFTER, "model_after_copy_back")


def _summary(run: ProbeSet, step: int, stage: str, name: str) -> Summary | None:
    rows = run.probes.get((step, stage, name))
    return rows[0].content if rows and isinstance(rows[0].content, Summary) else None


def _moves(run: ProbeSet, step: int, name: str) -> bool | None:
    """Whether that step changed the parameter. None where the probes do not tell."""
    if update := _summary(run, step, UPDATE, name):
        return update.l2 != 0
    before, after = (
        next(filter(None, (_summary(run, step, stage, name) for stage in stages)), None)
        for stages in (_WEIGHTS[0][::-1], _WEIGHTS[1])
    )
    before = before or _summary(run, step - 1, WEIGHT_AFTER, name)
    after = after or _summary(run, step + 1, WEIGHT_BEFORE, name)
    if before is None or after is None:
        return None
    figures = [(side.l2, side.sum, side.min, side.max, side.values) for side in (before, after)]
    return figures[0] != figures[1]


def frozen(first: Finding, runs: tuple[ProbeSet, ProbeSet]) -> Explanation | None:
    """A lost update first shows at its own step, or in the weights that the next one reads."""
    assert first.step is not None and first.name is not None
    if first.probe in ACTIVATION_STAGES:
        return None
    names = [first.name, *([first.name.rpartition(".")[0]] * (first.probe == OPTIMIZER_STATE))]
    # A warm-up starts from a rate of zero, so the baseline may not move before the next step.
    steps = [first.step - 1] if first.probe in _WEIGHTS[0] else [first.step, first.step + 1]
    for name in names:
        for step in steps:
            baseline, candidate = (_moves(run, step, name) for run in runs)
            if candidate is not False:
                break
            if baseline:
                return frozen_since(f"at step {step}")
    return None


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
    if first.step == 1 and first.probe in _WEIGHTS[0]:
        question = "was it initialised on each rank, and not broadcast?"
    return Cause(
        code="replica_drift",
        name=first.name,
        step=first.step,
        message=f"the {role}'s replicas of {first.name} part at step {first.step}{size}: "
        + question,
        data={"side": role, "ranks": ranks, "rel_l2": drift},
    )
