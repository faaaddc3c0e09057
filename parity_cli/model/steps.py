"""Ranges of steps."""

import math
from dataclasses import dataclass, replace

from parity_cli.model.curves import Curve, Pass
from parity_cli.model.run_curves import CaseRows, Mask, Steps

LARGEST_STEP = 2**53  # beyond it, a float no longer tells neighbours apart


@dataclass(frozen=True)
class StepRange:
    """Both ends are included, and None leaves an end open."""

    first: int | None = None
    last: int | None = None

    def of(self, steps: Steps) -> slice:
        return slice(
            None if self.first is None else int(steps.searchsorted(self.first)),
            None if self.last is None else int(steps.searchsorted(self.last, side="right")),
        )

    def clip(self, curve: Curve) -> Curve:
        kept = self.of(curve.steps)
        nulls = tuple(step for step in curve.null_steps if step in self)
        passes = tuple(Pass(at[self.of(at)], values[self.of(at)]) for at, values in curve.passes)
        steps, values = curve.steps[kept], curve.values[kept]
        reached = curve.reached if (curve.reached or 0) in self else None
        return replace(
            curve, steps=steps, values=values, null_steps=nulls, passes=passes, reached=reached
        )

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
