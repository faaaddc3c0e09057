"""Sorted arrays of steps, and the flags that narrow or move them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from parity_cli.model.curves import Curve
from parity_cli.model.run_curves import CaseRows, Mask, RunCurves, Steps
from parity_cli.model.wording import count


def among(steps: Steps, others: Steps) -> Mask:
    """Which of `steps` are in `others`."""
    if len(steps) == len(others) and (steps == others).all():
        return np.ones(len(steps), bool)
    if not len(others):
        return np.zeros(len(steps), bool)
    found: Mask = others[np.searchsorted(others, steps).clip(max=len(others) - 1)] == steps
    return found


def usual_interval(steps: Steps) -> int | None:
    """The distance between most neighbours. None for one step, or for irregular logging."""
    distances, counts = np.unique(np.diff(steps), return_counts=True)
    if not len(counts) or 2 * counts.max() < counts.sum():
        return None
    # Of two equally common distances, the shorter is the odd one out: 1, 10, 20.
    return int(distances[counts == counts.max()][-1])


def spell(steps: Steps) -> str:
    if len(steps) == 0:
        return "no steps"
    if len(steps) == 1:
        return f"step {steps[0]}"
    if steps[-1] - steps[0] + 1 == len(steps):
        return f"steps {steps[0]} to {steps[-1]}"
    return f"{count(len(steps), 'step')} from {steps[0]} to {steps[-1]}"


@dataclass(frozen=True)
class StepRange:
    """Both ends are included, and None leaves an end open."""

    first: int | None = None
    last: int | None = None

    def of(self, steps: Steps) -> slice:
        return slice(
            None if self.first is None else int(np.searchsorted(steps, self.first)),
            None if self.last is None else int(np.searchsorted(steps, self.last, side="right")),
        )

    def clip(self, curve: Curve) -> Curve:
        kept = self.of(curve.steps)
        nulls = curve.null_steps[self.of(np.array(curve.null_steps, np.int64))]
        return replace(curve, steps=curve.steps[kept], values=curve.values[kept], null_steps=nulls)

    def clip_rows(self, rows: CaseRows) -> CaseRows:
        kept = self.of(rows.steps)
        return CaseRows(rows.steps[kept], rows.hashes[kept], rows.skipped[self.of(rows.skipped)])

    def holds(self, steps: Steps) -> Mask:
        """For steps in any order."""
        first = -math.inf if self.first is None else self.first
        return (steps >= first) & (steps <= (math.inf if self.last is None else self.last))

    def __contains__(self, step: int) -> bool:
        return (self.first is None or step >= self.first) and (
            self.last is None or step <= self.last
        )

    def starting_at(self, step: int) -> "StepRange":
        return StepRange(step if self.first is None else max(step, self.first), self.last)

    def __str__(self) -> str:
        return ":".join("" if end is None else str(end) for end in (self.first, self.last))


def _moved(curve: Curve, offset: int) -> Curve:
    nulls = tuple(step + offset for step in curve.null_steps)
    return replace(curve, steps=curve.steps + offset, null_steps=nulls)


def shifted(run: RunCurves, offset: int) -> RunCurves:
    if not offset:
        return run
    curves = {key: _moved(curve, offset) for key, curve in run.scalars.curves.items()}
    rows = run.rows and CaseRows(
        run.rows.steps + offset, run.rows.hashes, run.rows.skipped + offset
    )
    return replace(run, scalars=replace(run.scalars, curves=curves), rows=rows)
