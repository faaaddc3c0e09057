"""Steps that only one run has."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from parity_cli.checks.curves.request import Pair
from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.run_curves import Steps
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.model.wording import count
from parity_cli.terms.steps import among, spell, usual_interval


@dataclass(frozen=True)
class Shortfall:
    """Steps that `side` should have logged too."""

    side: str
    where: Literal["start", "middle", "end"]
    steps: Steps

    def __str__(self) -> str:
        how = {"start": "starts late", "middle": "skips steps", "end": "ends early"}[self.where]
        return f"the {self.side} {how}: it lacks {spell(self.steps)}"


def row_shortfalls(baseline: Steps, candidate: Steps) -> Iterator[Shortfall]:
    """For case evidence, which has a row for every step."""
    for side, own, other in zip(SIDES, (baseline, candidate), (candidate, baseline), strict=True):
        absent = other[~among(other, own)]
        if len(own) and len(absent):
            before, after = absent < own[0], absent > own[-1]
            parts = (
                Shortfall(side, "start", absent[before]),
                Shortfall(side, "middle", absent[~before & ~after]),
                Shortfall(side, "end", absent[after]),
            )
            yield from (part for part in parts if len(part.steps))


def log_shortfalls(pair: Pair, span: StepRange) -> Iterator[Shortfall]:
    """For logs, where a side owes only the steps that its own logging interval falls on."""
    whole = (_rows_of(pair.baseline), _rows_of(pair.candidate))
    if np.array_equal(*whole):
        return
    clipped = [steps[span.of(steps)] for steps in whole]
    intervals = [usual_interval(steps) for steps in whole]
    alike = intervals[0] is not None and intervals[0] == intervals[1]
    for index, side in enumerate(SIDES):
        own, other, interval = clipped[index], clipped[1 - index], intervals[index]
        stride = interval or _typical_distance(whole[index], whole[1 - index])
        if other[-1] >= own[-1] + (1 if alike else stride):
            yield Shortfall(side, "end", other[other > own[-1]])
        # Counting from 0 or from 1, a first log at `stride` is on time.
        on_time = stride > 1 and 0 <= own[0] <= stride
        if other[0] <= own[0] - stride and not on_time:
            yield Shortfall(side, "start", other[other < own[0]])
        if interval is not None and len(skipped := _in_holes(own, other, interval)):
            yield Shortfall(side, "middle", skipped)


def _rows_of(curve: Curve) -> Steps:
    """A null has a finding of its own, and shows that the run reached its step."""
    return np.union1d(curve.steps, curve.null_steps) if curve.null_steps else curve.steps


def _typical_distance(own: Steps, other: Steps) -> int:
    distances = np.diff(own if len(own) > 1 else other)
    return int(np.median(distances)) if len(distances) else 1


def _in_holes(own: Steps, other: Steps, interval: int) -> Steps:
    """The other's steps that lie where whole intervals of `own` are missing."""
    inside = other[(other > own[0]) & (other < own[-1]) & ~among(other, own)]
    after = np.searchsorted(own, inside)
    width = own[after] - own[after - 1]
    skipped: Steps = inside[(width > interval) & (width % interval == 0)]
    return skipped


def shortfall_finding(shortfall: Shortfall, *, resume: bool, strict: bool) -> Finding:
    """A run of another length is a difference. A step that may have been lost is not."""
    message = str(shortfall)
    step = int(shortfall.steps[0])
    data = {"side": shortfall.side, "missing": len(shortfall.steps)}
    if resume and shortfall.side == "candidate":
        next_step = "let the run cover every step after its checkpoint, or narrow --steps"
    else:
        next_step = {
            "start": "for a resumed candidate add --resume; else align the runs with "
            "--step-offset, or narrow the range with --steps",
            "middle": "restore the missing rows, or narrow the range with --steps",
            "end": f"to compare the common part, add --steps :{step - 1}",
        }[shortfall.where]
        if strict or shortfall.where == "end":
            details = {"next": next_step}
            return fail("missing_steps", message, step=step, details=details, data=data)
    return blocked("missing_steps", message, next_step, step=step, data=data)


def no_shared_step(pair: Pair, span: StepRange, offset: int) -> Finding:
    baseline, candidate = pair.baseline.steps, pair.candidate.steps
    within = f" within --steps {span}" if among(baseline, candidate).any() else ""
    message = (
        f"{pair.name} has no shared step{within}: the baseline has {spell(baseline)}, "
        f"the candidate {spell(candidate)}"
    )
    if within or not (len(baseline) and len(candidate)):
        return blocked("no_shared_step", message, "choose steps that both logged", name=pair.name)
    fitting = offset + _fitting_offset(baseline, candidate)
    next_step = f"if the runs only count steps differently, add --step-offset {fitting}"
    return blocked(
        "no_shared_step", message, next_step, name=pair.name, data={"step_offset": fitting}
    )


def _fitting_offset(baseline: Steps, candidate: Steps) -> int:
    """Of the likely shifts, the one under which most steps are shared."""
    shifts = (int(baseline[0] - candidate[0]), 1, -1, int(baseline[-1] - candidate[-1]))
    return max(shifts, key=lambda shift: int(among(candidate + shift, baseline).sum()))


def interval_notes(pair: Pair, span: StepRange) -> Iterator[str]:
    baseline, candidate = (span.clip(curve).steps for curve in pair.sides.values())
    shared = int(among(baseline, candidate).sum())
    if shared < max(len(baseline), len(candidate)):
        yield (
            f"{pair.name} was logged at different intervals: {count(shared, 'shared step')}, "
            f"of {len(baseline):,} in the baseline and {len(candidate):,} in the candidate"
        )


def shift_notes(pair: Pair, offset: int) -> Iterator[str]:
    baseline, candidate = pair.baseline.steps, pair.candidate.steps
    shift = int(baseline[0] - candidate[0])
    if np.array_equal(baseline, candidate + shift):
        yield f"the steps would line up with --step-offset {offset + shift}"
