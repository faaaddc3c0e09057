"""Whether one limit could pass anything that another fails. In doubt, it could."""

import math

from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.terms.rules import matches
from parity_cli.terms.tensors import MAGNITUDES, MetricBound, TensorLimit
from parity_cli.terms.tolerance import Tolerance

_WILDCARD = lazy_regex(r"[*?\[\]]")


def tolerance_is_looser(new: Tolerance, old: Tolerance) -> bool:
    """For two tolerances of one kind: both sums, or both made of `all` and `any`."""
    return not all(
        any(gap <= most_gap and ratio <= most_ratio for most_gap, most_ratio in _corners(old))
        for gap, ratio in _corners(new)
    )


def _corners(tolerance: Tolerance) -> list[tuple[float, float]]:
    """Pairs of an absolute and a relative bound. What meets both bounds of one pair passes."""
    atol, rtol = tolerance.atol, tolerance.rtol
    if tolerance.exact:
        return []
    if tolerance.combination == "sum":
        return [(atol or 0.0, rtol or 0.0)]
    if tolerance.combination == "all":
        return [(atol or math.inf, rtol or math.inf)]
    return [corner for corner in ((atol or 0.0, math.inf), (math.inf, rtol or 0.0)) if all(corner)]


def is_exact(limit: TensorLimit) -> bool:
    gaps = (bound for bound in limit.bounds if bound.metric in MAGNITUDES)
    by_element = limit.elements is not None and limit.elements.exact
    return by_element or any(bound.threshold == 0 for bound in gaps)


def limit_is_looser(new: TensorLimit, old: TensorLimit) -> bool:
    """For limits whose every bound must hold, as those of rules and gates."""
    if is_exact(new) or is_exact(old):
        return not is_exact(new)
    if old.elements and (not new.elements or tolerance_is_looser(new.elements, old.elements)):
        return True
    if old.bounds and (new.axis, new.top_k, new.mask) != (old.axis, old.top_k, old.mask):
        return True
    return not all(_is_kept(bound, new) for bound in old.guarded_bounds)


def _is_kept(bound: MetricBound, limit: TensorLimit) -> bool:
    namesakes = (other for other in limit.guarded_bounds if other.metric == bound.metric)
    return any(bound.holds(other.threshold) for other in namesakes)


def glob_covers(wide: str, narrow: str) -> bool:
    """Whether `wide` is sure to match every name that `narrow` does."""
    if wide in (narrow, "*"):
        return True
    if _WILDCARD.search(narrow) and ("[" in narrow or "[" in wide or "?" in wide):
        return False
    return matches(narrow, wide)


def globs_overlap(first: str, second: str) -> bool:
    """Whether some name may match both."""
    ours, theirs = _WILDCARD.split(first), _WILDCARD.split(second)
    if len(ours) == 1 or len(theirs) == 1:
        return matches(first, second) or matches(second, first)
    starts_agree = ours[0].startswith(theirs[0]) or theirs[0].startswith(ours[0])
    return starts_agree and (ours[-1].endswith(theirs[-1]) or theirs[-1].endswith(ours[-1]))
