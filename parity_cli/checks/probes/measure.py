"""How far apart two probed tensors are."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from operator import mul, sub
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from parity_cli.model.probes import Summary
from parity_cli.terms.tolerance import SMALLEST_SCALE

if TYPE_CHECKING:
    from parity_cli.numerics.sketch import Estimate

Mode = Literal["values", "sketch", "summary"]
SUMMATION_ERROR = 1e-13  # relative: the order of a float64 sum depends on the layout


class Gap(Struct, frozen=True, gc=False):
    """Values give the distance itself, sketches an estimate, and summaries a floor."""

    mode: Mode
    absolute: float  # values: the largest element gap; otherwise the L2 distance
    distance: float  # in L2
    scale: float  # the baseline's L2 norm
    slope: float | None = None  # from sketches; see `slope_of`

    @property
    def relative(self) -> float:
        return self.distance / (SMALLEST_SCALE if self.scale < SMALLEST_SCALE else self.scale)


def measure(baseline: Summary, candidate: Summary) -> Gap | None:
    """For finite tensors of one shape. None where there are neither values nor norms."""
    ours, theirs = baseline.values, candidate.values
    if ours is not None and theirs is not None:
        if ours == theirs:
            return Gap("values", 0.0, 0.0, baseline.l2 or math.hypot(*ours))
        gaps = list(map(sub, theirs, ours))
        return Gap("values", max(max(gaps), -min(gaps)), math.hypot(*gaps), math.hypot(*ours))
    if baseline.l2 is None or candidate.l2 is None:
        return None
    distance = 0.0 if baseline is candidate else max(_floors(baseline, candidate))
    if baseline.recorded is None or candidate.recorded is None:
        return Gap("summary", distance, distance, baseline.l2)
    mine, other = baseline.recorded.checksum, candidate.recorded.checksum
    known = mine is not None and other is not None
    slope: float | None = 1.0 if baseline.l2 else None
    rounding = SUMMATION_ERROR * baseline.l2
    if not known or mine != other or distance > rounding:
        found = _estimator()(
            baseline.recorded.sketch or _sketch_of(ours),
            candidate.recorded.sketch or _sketch_of(theirs),
            baseline.l2,
            candidate.l2,
        )
        slope = found.slope
        if found.distance > distance:
            distance = found.distance
    if not known or mine == other:
        distance = 0.0 if distance <= rounding else distance
    elif distance < (least := math.ulp(baseline.l2)):  # errors can cancel in a sketch
        distance = least
    return Gap("sketch", distance, distance, baseline.l2, slope)


@cache
def _estimator() -> Callable[[bytes, bytes, float, float], "Estimate"]:
    """NumPy is imported only when a sketch is needed, and then not again for each."""
    from parity_cli.numerics.sketch import estimate

    return estimate


def _sketch_of(values: Sequence[float] | None) -> bytes:
    import numpy as np

    from parity_cli.numerics.sketch import packed
    from parity_cli.numerics.survey import survey

    return packed(survey(np.asarray(values or ())).sketch)


def slope_of(gap: Gap, baseline: Summary, candidate: Summary) -> float | None:
    """<candidate, baseline> / <baseline, baseline>, where the evidence tells."""
    if baseline.values is None or candidate.values is None or not gap.scale:
        return gap.slope
    return sum(map(mul, baseline.values, candidate.values)) / gap.scale / gap.scale


def only_reordered(gap: Gap, baseline: Summary, candidate: Summary) -> bool:
    """Whether the tensors are far apart, and yet alike in all that no order changes."""
    return gap.relative > 0.1 and max(_floors(baseline, candidate)) < 0.02 * gap.scale


def _floors(baseline: Summary, candidate: Summary) -> Sequence[float]:
    """Lower bounds on the L2 distance, from `l2`, `min`, `max` and `sum`."""
    a, b = baseline, candidate
    root = math.sqrt(a.form.elements or 1)
    return (
        0.0 if a.l2 is None or b.l2 is None else abs(b.l2 - a.l2),
        0.0 if a.min is None or b.min is None else abs(b.min - a.min),
        0.0 if a.max is None or b.max is None else abs(b.max - a.max),
        0.0 if a.sum is None or b.sum is None else abs(b.sum - a.sum) / root,
    )


def most_apart(baseline: Summary, candidate: Summary) -> tuple[str, float, float]:
    """The element or statistic that differs most, with both of its values."""
    if baseline.values is not None and candidate.values is not None:
        gaps = list(map(abs, map(sub, candidate.values, baseline.values)))
        flat = gaps.index(max(gaps))
        index, rest = [], flat
        for size in reversed(baseline.form.shape or ()):
            rest, position = divmod(rest, size)
            index.append(position)
        return f"element {index[::-1]}", baseline.values[flat], candidate.values[flat]
    floors = _floors(baseline, candidate)
    statistic = ("l2", "min", "max", "sum")[floors.index(max(floors))]
    return statistic, getattr(baseline, statistic), getattr(candidate, statistic)
