"""What a tensor's norm, sum and extremes show: all that case probes and op traces keep."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from parity_cli.diagnose.affine import offset_by, scaled_by
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.examine import as_cause
from parity_cli.diagnose.numbers import SMALLEST_FACTOR, Size, is_usual_factor, sizes_of
from parity_cli.diagnose.regions import all_zero
from parity_cli.diagnose.suspect import Explanation
from parity_cli.model.finding import Finding
from parity_cli.model.report import Cause

_FIELDS = ("l2", "sum", "min", "max")
_MOST_LEFT = 0.03  # four numbers agree by chance more easily than a tensor's elements


class Figures(NamedTuple):
    l2: float
    sum: float
    min: float
    max: float
    elements: int

    def scaled(self, factor: float) -> "Figures":
        low, high = sorted((self.min * factor, self.max * factor))
        return Figures(self.l2 * abs(factor), self.sum * factor, low, high, self.elements)

    def apart_from(self, other: "Figures") -> float:
        """About the relative error of the elements that would move the figures this far."""
        extreme = max(abs(self.min), abs(self.max))
        if not (self.l2 and extreme):
            return math.inf if other.l2 else 0.0
        return max(
            abs(other.l2 - self.l2) / self.l2,
            abs(other.sum - self.sum) / (3 * self.l2 + abs(self.sum)),
            abs(other.min - self.min) / extreme,
            abs(other.max - self.max) / extreme,
        )


def figures_of(fields: dict[str, Any], elements: int | None) -> Figures | None:
    l2, total, low, high = values = [fields.get(name) for name in _FIELDS]
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        return None
    return Figures(l2, total, low, high, elements or 0)  # type: ignore[arg-type]


def from_figures(baseline: Figures, candidate: Figures, sizes: list[Size]) -> Explanation | None:
    if baseline.l2 and not candidate.l2:
        return all_zero(baseline.l2)
    ratio = candidate.l2 / baseline.l2 if baseline.l2 else 1.0
    for factor in (ratio, -ratio):
        gap = min(abs(factor - 1), baseline.apart_from(candidate))
        telling = baseline.min < baseline.max or is_usual_factor(factor, sizes)
        rest = baseline.scaled(factor).apart_from(candidate)
        if gap >= SMALLEST_FACTOR and telling and rest <= _MOST_LEFT * min(gap, 1):
            return scaled_by(factor, None, sizes)
    offset = offset_between(baseline, candidate)
    return None if offset is None else offset_by(offset)


def offset_between(baseline: Figures, candidate: Figures) -> float | None:
    if baseline.elements < 2:
        return None
    offset = (candidate.sum - baseline.sum) / baseline.elements
    moves = (candidate.min - baseline.min, candidate.max - baseline.max)
    large = abs(offset) * math.sqrt(baseline.elements) > SMALLEST_FACTOR * baseline.l2
    alike = all(math.isclose(move, offset, rel_tol=_MOST_LEFT) for move in moves)
    return offset if large and alike else None


def operator_causes(first: Finding, evidence: Evidence) -> Iterator[Cause]:
    sides = [first.data.get(role) for role in ("baseline", "candidate")]
    baseline, candidate = (
        figures_of(side, math.prod(side.get("shape") or ())) if isinstance(side, dict) else None
        for side in sides
    )
    if baseline and candidate and (found := from_figures(baseline, candidate, sizes_of(evidence))):
        kind = "input" if first.code == "input_differs" else "output"
        yield as_cause(found, first, kind=kind)
