"""The steps that a log owes the other, where each may have its own logging interval."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from msgspec import Struct

from parity_cli.model.run_curves import Steps
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.terms.steps import among, spell, usual_interval

_FEW, _MANY_TIMES = 4, 25


class Shortfall(Struct, frozen=True):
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


def log_shortfalls(baseline: Steps, candidate: Steps, span: StepRange) -> Iterator[Shortfall]:
    """For logs, where a side owes only the steps that its own logging interval falls on."""
    whole = (baseline, candidate)
    if np.array_equal(*whole):
        return
    clipped = [steps[span.of(steps)] for steps in whole]
    intervals = [usual_interval(steps) for steps in whole]
    for index, side in enumerate(SIDES):
        own, other, interval = clipped[index], clipped[1 - index], intervals[index]
        stride = interval or _typical_distance(whole[index], whole[1 - index])
        # A last value off the interval shows where that run ended. One on it does not.
        ended = interval == intervals[1 - index] and _ends_off_interval(whole[index], interval)
        if other[-1] >= own[-1] + (1 if ended else stride):
            yield Shortfall(side, "end", other[other > own[-1]])
        # Counting from 0 or from 1, a first log at `stride` is on time.
        on_time = stride > 1 and 0 <= own[0] <= stride
        if other[0] <= own[0] - stride and not on_time:
            yield Shortfall(side, "start", other[other < own[0]])
        if interval is not None and len(skipped := _in_holes(own, other, interval)):
            yield Shortfall(side, "middle", skipped)


def are_few(values: int, others: int) -> bool:
    """Whether so few values cannot vouch for a log of so many."""
    return values <= _FEW and others > _MANY_TIMES * values


def unvouched(baseline: Steps, candidate: Steps, *, means: bool = False) -> Steps:
    """The longest stretch of the sparser log with no shared step, unless intervals explain it."""
    sparse, dense = sorted((baseline, candidate), key=len)
    if are_few(len(sparse), len(dense)) and not means:
        return dense[~among(dense, sparse)]
    edges = np.flatnonzero(np.concatenate([[True], among(sparse, dense), [True]]))
    at = int(np.diff(edges).argmax())
    stretch = sparse[edges[at] : edges[at + 1] - 1]
    own, other = usual_interval(sparse), usual_interval(dense)
    explained = len(sparse) // 10
    if own and other:
        explained = min(math.lcm(own, other) // own - 1, len(sparse) // 4)
        explained += bool(explained and _ends_off_interval(sparse, own))
    lone_end = len(stretch) == 1 and len(sparse) > 2
    return stretch[:0] if lone_end or len(stretch) <= explained else stretch


def _ends_off_interval(steps: Steps, interval: int | None) -> bool:
    return interval is not None and bool((steps[-1] - steps[-2]) % interval)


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
