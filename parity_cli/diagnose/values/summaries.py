"""What a tensor's norm, sum and extremes show: all that case probes and op traces keep."""

import math
from typing import NamedTuple

from parity_cli.diagnose.values.run_sizes import SMALLEST_FACTOR, Size, is_usual_factor
from parity_cli.diagnose.values.scaled_or_offset import offset_by, scaled_by
from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.zeroed_or_localized import all_zero
from parity_cli.model import ops, probes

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


def figures_of(summary: probes.Summary | ops.Summary | None, elements: int) -> Figures | None:
    """None unless all four are known and finite."""
    values = (summary.l2, summary.sum, summary.min, summary.max) if summary else ()
    match [value for value in values if value is not None and math.isfinite(value)]:
        case [l2, total, low, high]:
            return Figures(l2, total, low, high, elements)
    return None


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
