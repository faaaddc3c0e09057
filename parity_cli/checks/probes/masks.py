"""Runs that drew different random masks, and the dropout rates of runs that drew none."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from msgspec import structs

from parity_cli.checks.job import Outcome
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.place import Stage
from parity_cli.model.probes import ACTIVATION, ProbeEvidence, ProbeKey, ProbeSet
from parity_cli.model.recording import Recording
from parity_cli.model.report import CheckResult, NotChecked, conclude
from parity_cli.model.run_curves import LOSS, LR
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import some

MASKS_DIFFER = "masks_differ"


def unlike_draws(
    baseline: ProbeSet, candidate: ProbeSet, at: int | None = None
) -> Iterator[ProbeKey]:
    """Where other random numbers would first show: the outputs for which both runs had just drawn
    some, or else the loss, if no later output can be compared."""
    rows = baseline.probes if at is None else baseline.at(at)
    outputs = (key for key in rows if key[1] == ACTIVATION)  # in execution order
    for step, keys in groupby(outputs, key=lambda key: key[0]):
        before, unlike = (0, 0), False
        for key in keys:
            ours, theirs = baseline.summary(*key), candidate.summary(*key)
            if not (ours and theirs and ours.recorded and theirs.recorded):
                continue
            draws = ours.recorded.draws, theirs.recorded.draws
            unlike = draws[0] != draws[1] and draws[0] != before[0] and draws[1] != before[1]
            if ours.lines_up_with(theirs):
                yield from [key] * unlike
                before, unlike = draws, False
        yield from [(step, "", LOSS)] * unlike


def unless_masks_differ(outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
    """Where the runs first part in their masks, no later value shows a fault."""
    runs = outcomes["probes"].evidence if "probes" in outcomes else None
    failures = [f for o in outcomes.values() for f in o.result.findings if _is_timed_failure(f)]
    first = min(failures, key=lambda finding: finding.moment, default=None)
    if not isinstance(runs, ProbeEvidence) or first is None or first.code != "out_of_tolerance":
        return outcomes
    # The loss may agree by chance, and leave it to the gradients.
    later = first.stage in (Stage.LOSS, Stage.BACKWARD, Stage.REDUCTION)
    place = (first.step, "", LOSS) if later else (first.step, first.probe, first.name)
    if all(key != place for key in unlike_draws(runs.baseline, runs.candidate, first.step)):
        return outcomes
    obstacle = blocked(
        MASKS_DIFFER,
        f"the runs drew different random numbers for {first.name} at step {first.step}, "
        "so their values cannot be compared from there on",
        "record both with `parity record --no-dropout`, or turn off what draws them",
        **{field: getattr(first, field) for field in ("step", "stage", "name", "probe", "order")},
    )
    return {
        name: replace(outcome, result=_undecided(outcome.result, obstacle))
        for name, outcome in outcomes.items()
    }


def _is_timed_failure(found: Finding) -> bool:
    return found.verdict is Verdict.FAIL and found.step is not None


def _undecided(result: CheckResult, obstacle: Finding) -> CheckResult:
    kept = [f for f in result.findings if f.code != "out_of_tolerance" or _is_of_schedule(f)]
    if len(kept) == len(result.findings):
        return result
    if result.name != "probes":  # so that the place is given once
        obstacle = structs.replace(obstacle, stage=None, probe=None, order=None)
    fields = {name: getattr(result, name) for name in ("unit", "gated", "notes", "not_checked")}
    return conclude(result.name, [*kept, obstacle], compared=result.compared, **fields)


def _is_of_schedule(found: Finding) -> bool:
    return found.probe is None and (found.name or "").partition("[")[0] == LR


def on_dropout(
    baseline: Recording | None, candidate: Recording | None
) -> Iterator[Finding | NotChecked]:
    """Dropout that was turned off leaves its rates to be compared."""
    if baseline is None or candidate is None or not (baseline.dropout or candidate.dropout):
        return
    if baseline.dropout is None or candidate.dropout is None:
        message = "dropout was turned off in one run only"
        yield blocked("not_recorded", message, "record both with --no-dropout, or neither")
        return
    ours, theirs = baseline.dropout, candidate.dropout
    if not (ours.distinct or theirs.distinct):
        return
    if ours.scaled != theirs.scaled:
        message = "dropout scaled its inputs in one run only, which `parity run` made"
        yield blocked("not_recorded", message, "record both with the same command")
        return
    reason = "dropout was turned off in both runs; its rates were compared"
    yield NotChecked("dropout masks", reason + ", and scaled its inputs instead" * ours.scaled)
    if not ours.scaled:
        yield NotChecked("where each dropout rate applies", "only `parity run` compares that")
    if ours.traced or theirs.traced or baseline.compiled or candidate.compiled:
        if ours.distinct != theirs.distinct:
            yield _other_rates(ours.distinct, theirs.distinct, baseline.first_step)
        return
    shared = range(
        max(baseline.first_step, candidate.first_step),
        min(baseline.last_step or 0, candidate.last_step or 0) + 1,
    )
    for step in sorted({shared.start, *dict(ours.changes), *dict(theirs.changes)}):
        if step in shared and ours.at(step) != theirs.at(step):
            yield _other_rates(ours.at(step), theirs.at(step), step)
            return


def _other_rates(ours: list[float], theirs: list[float], step: int) -> Finding:
    def spelt(rates: list[float]) -> str:
        runs = [(rate, len(list(equal))) for rate, equal in groupby(rates)]
        return some([f"{rate:g}" + f" ×{times}" * (times > 1) for rate, times in runs], 8) or "none"

    return fail(
        "rates_differ",
        f"the dropout rates of a forward pass are {spelt(ours)} in the baseline "
        f"and {spelt(theirs)} in the candidate",
        step=step,
        stage=Stage.FORWARD,
        name="dropout",
        order=-1,
        details={"next": "check the rates, and that both models are in training mode"},
    )
