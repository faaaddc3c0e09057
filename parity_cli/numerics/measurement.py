"""The one measurement of two tensors. Those of parts merge into that of the whole.

It holds norms and not sums of squares, so that no float64 value overflows or underflows it.
"""

import math
from collections.abc import Callable

from msgspec import Struct

Number = int | float | complex
Index = tuple[int, ...]
Locate = Callable[[int], Index]  # from a position in a flat part to an index of the whole tensor

TINIEST = math.ulp(0.0)
_UNDEFINED = (math.nan,) * 6
OF_EQUALS = (0.0, 0.0, 0.0, 1.0, 1.0, 1.0)


class Element(Struct, frozen=True, gc=False):
    """One position of both tensors, and the figure that singled it out."""

    index: Index
    baseline: Number
    candidate: Number
    score: float


class Moments(Struct, frozen=True, gc=False):
    """The mean of one side's values, and the L2 norm of their distances from it."""

    offset: float = 0.0
    spread: float = 0.0
    origin: int = 0  # the part of the mean that a float64 would round

    @property
    def mean(self) -> float:
        return self.origin + self.offset

    def step_to(self, other: "Moments") -> float:
        return (other.origin - self.origin) + (other.offset - self.offset)


class Measurement(Struct, frozen=True, gc=False):
    """With b the baseline and c the candidate. Sums leave out positions that are not finite.

    A figure is NaN where there are no elements, or some are `unmatched`.
    """

    elements: int = 0
    differing: int = 0  # b != c; includes `unmatched`
    outside: int = 0  # of the element-wise tolerance; includes `unmatched`
    non_finite: int = 0  # on either side
    unmatched: int = 0  # not finite, and not an infinity (or a permitted NaN) that both hold
    terms: int = 0  # numbers in the moments: two for each complex element
    gap_sum: float = 0.0
    gap_norm: float = 0.0
    max_rel: float = 0.0  # the largest abs(c - b) / abs(b), to six digits
    baseline: Moments = Moments()
    candidate: Moments = Moments()
    correlation: float = 0.0
    first: Element | None = None  # the first finite one outside the tolerance
    first_unmatched: Element | None = None
    worst: Element | None = None  # scored by abs(c - b)
    furthest: Element | None = None  # scored by that gap over the allowed one, if any is allowed

    def figures(self) -> tuple[float, float, float, float, float, float]:
        """max_abs, mean_abs, rel_l2, pcc, cosine and slope. They share most of their work."""
        if self.unmatched or not self.elements:
            return _UNDEFINED
        if not self.differing:
            return OF_EQUALS
        ours, theirs, root = self.baseline, self.candidate, math.sqrt(self.terms)
        mean_b, mean_c = ours.origin + ours.offset, theirs.origin + theirs.offset
        b, c = math.hypot(ours.spread, root * mean_b), math.hypot(theirs.spread, root * mean_c)
        pcc, cosine = self.correlation, 0.0
        if b and c:
            centred = pcc * (ours.spread / b) * (theirs.spread / c)
            cosine = centred + self.terms * (mean_b / b) * (mean_c / c)
        if not (-1.0 <= pcc <= 1.0 and -1.0 <= cosine <= 1.0):
            pcc, cosine = _clamp(pcc), _clamp(cosine)
        return (
            self.worst.score if self.worst else 0.0,
            self.gap_sum / (self.elements - self.non_finite or 1),
            (self.gap_norm / b or TINIEST) if b else math.inf,
            pcc,
            cosine,
            cosine * (c / b) if b else math.nan,
        )

    @property
    def max_abs(self) -> float:
        if self.unmatched or not self.elements:
            return math.nan
        return self.worst.score if self.worst else 0.0

    @property
    def mean_abs(self) -> float:
        return self.figures()[1]

    @property
    def baseline_spread(self) -> float:
        return self.baseline.spread

    @property
    def baseline_norm(self) -> float:
        return math.hypot(self.baseline.spread, math.sqrt(self.terms) * self.baseline.mean)

    @property
    def candidate_norm(self) -> float:
        return math.hypot(self.candidate.spread, math.sqrt(self.terms) * self.candidate.mean)

    @property
    def typical(self) -> float:
        """The root mean square of the larger side; infinite where there are no elements."""
        norm = max(self.baseline_norm, self.candidate_norm)
        return norm / math.sqrt(self.elements) if self.elements else math.inf

    @property
    def rel_l2(self) -> float:
        return self.figures()[2]

    @property
    def relative_gap(self) -> float:
        """That of the whole, or of one element that stands out of it."""
        error, worst = self.rel_l2, self.worst
        if worst is None or not math.isfinite(error):
            return error
        large = 4 * self.baseline_norm / math.sqrt(self.terms)  # as its larger values are
        return max(error, worst.score / max(abs(worst.baseline), large, TINIEST))

    @property
    def pcc(self) -> float:
        """Exactly 1 for equal tensors; otherwise 0 where a side is constant."""
        return self.figures()[3]

    @property
    def cosine(self) -> float:
        return self.figures()[4]

    @property
    def slope(self) -> float:
        """<c, b> / <b, b>: the factor that best turns the baseline into the candidate."""
        return self.figures()[5]

    @property
    def label_agreement(self) -> float:
        return (self.elements - self.differing) / self.elements if self.elements else math.nan

    def merge(self, other: "Measurement") -> "Measurement":
        if not self.elements:
            return other
        baseline, candidate, correlation = _merge_moments(self, other)
        return Measurement(
            elements=self.elements + other.elements,
            differing=self.differing + other.differing,
            outside=self.outside + other.outside,
            non_finite=self.non_finite + other.non_finite,
            unmatched=self.unmatched + other.unmatched,
            terms=self.terms + other.terms,
            gap_sum=self.gap_sum + other.gap_sum,
            gap_norm=math.hypot(self.gap_norm, other.gap_norm),
            max_rel=max(self.max_rel, other.max_rel),
            baseline=baseline,
            candidate=candidate,
            correlation=correlation,
            first=_earlier(self.first, other.first),
            first_unmatched=_earlier(self.first_unmatched, other.first_unmatched),
            worst=_higher(self.worst, other.worst),
            furthest=_higher(self.furthest, other.furthest),
        )


def _clamp(value: float) -> float:
    return 1.0 if value > 1.0 else -1.0 if value < -1.0 else value


def _earlier(*found: Element | None) -> Element | None:
    return min(filter(None, found), key=lambda element: element.index, default=None)


def _higher(*found: Element | None) -> Element | None:
    return min(filter(None, found), key=lambda item: (-item.score, item.index), default=None)


def _merge_moments(first: Measurement, second: Measurement) -> tuple[Moments, Moments, float]:
    """The pairwise update of Chan, Golub and LeVeque, written with norms."""
    if not (first.terms and second.terms):
        only = first if first.terms else second
        return only.baseline, only.candidate, only.correlation
    share = second.terms / (first.terms + second.terms)

    def join(one: Moments, other: Moments) -> tuple[Moments, list[float]]:
        step = one.step_to(other)
        parts = (one.spread, other.spread, step * math.sqrt(first.terms * share))
        spread = math.hypot(*parts)
        weights = [part / spread if spread else 0.0 for part in parts]
        return Moments(one.offset + step * share, spread, one.origin), weights

    baseline, b = join(first.baseline, second.baseline)
    candidate, c = join(first.candidate, second.candidate)
    correlation = first.correlation * b[0] * c[0] + second.correlation * b[1] * c[1] + b[2] * c[2]
    return baseline, candidate, correlation


class Closeness(Struct, frozen=True, gc=False):
    """An element is outside when abs(c - b) > atol + rtol * abs(b), evaluated in float64."""

    atol: float = 0.0
    rtol: float = 0.0
    equal_nan: bool = False
