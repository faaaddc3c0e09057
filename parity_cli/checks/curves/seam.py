"""An interrupted run and a continuation with no step in common: what the join alone can show."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from parity_cli.checks.curves.missing_steps import no_shared_step
from parity_cli.checks.curves.request import Pair
from parity_cli.checks.curves.resolution import half_unit
from parity_cli.checks.wording import GET_OVERLAP
from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding, fail
from parity_cli.model.run_curves import GRAD_NORM, LOSS, LR, Steps, Values
from parity_cli.model.wording import some
from parity_cli.terms.timeline import Timeline

_RECENT, _FEWEST, _EARLY = 20, 5, 4  # values before the seam, at most and at least, and after it
_FURTHEST = 10  # logging intervals between the runs
_TOGETHER = 1.8  # values that all lie on one side need be only this much less far out
_SLACK = {LOSS: 0.01, GRAD_NORM: 0.1}  # relative moves that are never a jump


def follows(baseline: Steps, candidate: Steps) -> bool:
    return bool(len(baseline) and len(candidate) and candidate[0] > baseline[-1])


def has_seam(pair: Pair, timeline: Timeline) -> bool:
    numbered = pair.baseline.has_steps and pair.candidate.has_steps
    return timeline.resume and numbered and follows(pair.baseline.steps, pair.candidate.steps)


def examine(pairs: list[Pair], timeline: Timeline) -> Iterator[Finding]:
    """FAIL on a jump or a restarted schedule. A smooth seam proves nothing, so it is BLOCKED."""
    joined = [pair for pair in pairs if has_seam(pair, timeline)]
    if not (required := [pair for pair in joined if pair.required]):
        return
    seams = [
        _Seam(pair, *(_finite(timeline.span.clip(curve)) for curve in pair.sides.values()))
        for pair in joined
        if pair.role in (LOSS, GRAD_NORM, LR)
    ]
    seams = [seam for seam in seams if seam.can_be_judged]
    faults = [seam.restart() if seam.pair.role == LR else seam.jump() for seam in seams]
    if any(faults):
        yield from filter(None, faults)
        return
    moved = [seam for seam in seams if seam.pair.role == LR and seam.rate_leaps]
    if not any(seam.pair.role != LR for seam in seams):
        seen = f"the seam needs {_FEWEST} values of the loss shortly before it to be examined"
    else:
        seen = f"the seam looks smooth in {some([s.pair.name for s in seams if s not in moved])}"
        seen += "".join(f", but {seam.pair.name} goes {seam.move(0)}" for seam in moved)
    found = no_shared_step(required[0], timeline.span, timeline.offset)
    yield replace(found, message=f"{found.message}; {seen}", details={"next": GET_OVERLAP})


def _finite(curve: Curve) -> Curve:
    kept = np.isfinite(curve.values)
    return Curve(curve.key, curve.steps[kept], curve.values[kept], curve.precision)


class _Seam(Struct, frozen=True, eq=False):
    pair: Pair
    before: Curve
    after: Curve

    @property
    def can_be_judged(self) -> bool:
        enough = len(self.before.steps) >= (2 if self.pair.role == LR else _FEWEST)
        return enough and len(self.after.steps) > 0 and self._distances[0] <= _FURTHEST

    @property
    def _distances(self) -> Values:
        """Of the first values after the seam, in the logging intervals before it."""
        interval = float(np.median(np.diff(self.before.steps[-_RECENT:])))
        distances: Values = (self.after.steps[:_EARLY] - self.before.steps[-1]) / interval
        return distances

    @property
    def _rounding(self) -> float:
        last = self.before.values[-1:]
        return sum(float(half_unit(last, c.precision).max()) for c in (self.before, self.after))

    def move(self, index: int) -> str:
        return (
            f"from {self.before.values[-1]:.4g} at step {self.before.steps[-1]} "
            f"to {self.after.values[index]:.4g} at step {self.after.steps[index]}"
        )

    def jump(self) -> Finding | None:
        """One stray batch is ordinary, so it takes two values out of line, or a first far out."""
        recent, early = self.before.values[-_RECENT:], self.after.values[:_EARLY]
        distances = self._distances
        least = _SLACK[self.pair.role or LOSS] * float(np.abs(recent[-3:]).mean()) + self._rounding
        excess = _excess(recent, early, distances, least)
        if (recent > 0).all() and (early > 0).all():
            # Norms and small losses vary by factors: a rise is judged so, and a fall either way.
            factors = _excess(np.log(recent), np.log(early), distances, least / recent[-3:].mean())
            excess = np.where(excess > 0, factors.clip(min=0), np.minimum(excess, factors))
        excess[distances > _FURTHEST] = 0
        if len(excess) == _EARLY and abs(np.sign(excess).sum()) == _EARLY:
            excess *= _TOGETHER if np.abs(excess).min() * _TOGETHER > 1 else 1
        outside = np.flatnonzero(np.abs(excess) > 1)
        # A value that comes early may cover fewer steps, and so vary more.
        far_out = abs(excess[0]) > 2 and distances[0] >= 1
        if not (far_out or abs(np.sign(excess[outside]).sum()) >= 2):
            return None
        if (excess[outside] < 0).all() and self._falls_so_later():
            return None
        first, start = int(outside[0]), float(self.before.values[0])
        return self._finding(
            "seam_jump",
            f"{self.pair.name} jumps at the resume, {self.move(first)}",
            first,
            f"the last {len(recent)} values before it lie from {recent.min():.4g} to "
            f"{recent.max():.4g}",
            from_first_value=first == 0,
            back_at_start=bool(first == 0 and abs(early[0] - start) < 0.2 * (start - recent[-1])),
        )

    def _falls_so_later(self) -> bool:
        """A loss may leave a plateau at the seam. Then it goes on to fall at least as fast."""
        values = self.after.values[:_RECENT]
        across = self.before.values[-1] - values[0]
        return bool(0 < across <= -np.diff(values[1:]).min(initial=0))

    @property
    def rate_leaps(self) -> bool:
        usual = np.abs(np.diff(self.before.values[-4:])).max() * max(self._distances[0], 1)
        leap = abs(self.after.values[0] - self.before.values[-1])
        return bool(leap > 2 * usual + self._rounding + 1e-3 * abs(self.before.values[-1]))

    def restart(self) -> Finding | None:
        """A planned decay may fall on the seam too, but it does not lead back to the start."""
        rates, early = self.before.values, self.after.values[:_EARLY]
        warms_up = rates[1] > rates[0]
        reach = int(np.ceil(self._distances[0])) + 1
        low, high = 0 if warms_up else rates[:reach].min(), rates[:reach].max()
        if not warms_up and self.before.steps[0] > self.after.steps[0] - self.before.steps[-1]:
            high += rates[0] - rates[1]  # what the schedule held before its first log
        slack = 0.1 * abs(early[0] - rates[-1])
        at_start = low - slack <= early[0] <= high + slack
        rises = len(early) == 1 or early[1] > early[0]
        # Warm restarts are a schedule too, which the first run has shown if it did the like.
        leap = early[0] - rates[-1]
        periodic = not warms_up and (np.diff(rates) > abs(leap) / 2).any()
        turns_back = warms_up and rates[-1] > high + slack and (np.diff(rates[-4:]) > 0).all()
        if not (self.rate_leaps or turns_back) or not at_start or periodic:
            return None
        if warms_up and not rises:
            return None
        message = f"{self.pair.name} starts its schedule again at the resume, {self.move(0)}"
        began = f"the first run began with {rates[0]:.4g} at step {self.before.steps[0]}"
        return self._finding("schedule_restarted", message, 0, began)

    def _finding(self, code: str, message: str, index: int, before: str, **data: bool) -> Finding:
        values = {
            "baseline": float(self.before.values[-1]),
            "candidate": float(self.after.values[index]),
        }
        return fail(
            code,
            message,
            step=int(self.after.steps[index]),
            stage=self.pair.stage,
            name=self.pair.name,
            details={
                "before": before,
                "next": f"a new epoch or a planned change can look alike; {GET_OVERLAP}",
            },
            data=values | data,
        )


def _excess(recent: Values, early: Values, distances: Values, least: float) -> Values:
    """How far each early value lies outside the recent trend, in units of what noise allows."""
    places = np.arange(1 - len(recent), 1)
    slope, level = np.polyfit(places, recent, 1)
    spread = max(np.diff(recent).std(), 2**0.5 * (recent - level - slope * places).std())
    # Few values may understate their spread, and the trend may as well stop as double.
    allowed = (3 + 12 / (len(recent) - 2)) * spread * (1 + distances / 10) + least
    ends = np.array([level + 2 * slope * distances, np.full(len(early), level)])
    excess: Values = (early - early.clip(ends.min(axis=0), ends.max(axis=0))) / allowed
    return excess
