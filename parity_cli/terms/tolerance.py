"""The one tolerance rule. It works on floats and on NumPy arrays alike."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from typing import Any, Literal

from parity_cli.model.errors import UsageError

SMALLEST_SCALE = 1e-30


def require_bound(name: str, bound: float | None) -> None:
    if bound is not None and not (math.isfinite(bound) and bound >= 0):
        raise UsageError(f"{name} must be a finite number that is not negative, not {bound}")


def _larger(first: Any, second: Any) -> Any:
    if isinstance(first, float | int):
        return max(first, second)
    return first.clip(min=second)


def _smaller(first: Any, second: Any) -> Any:
    return -_larger(-first, -second)


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Inclusive bounds on a gap. With neither bound, equality is exact.

    `sum`: gap <= atol + rtol * scale.
    `all`, `any`: of gap <= atol and gap / scale <= rtol, leaving out an undeclared bound.
    """

    atol: float | None = None
    rtol: float | None = None
    combination: Literal["sum", "all", "any"] = "sum"
    source: str = "no tolerance declared"
    labels: tuple[str, str] = ("atol", "rtol")  # as the source spells the two bounds

    def __post_init__(self) -> None:
        require_bound(self.labels[0], self.atol)
        require_bound(self.labels[1], self.rtol)

    @property
    def exact(self) -> bool:
        declared = [bound for bound in (self.atol, self.rtol) if bound is not None]
        return not any(declared) or (self.combination == "all" and not all(declared))

    def allows(self, gap: Any, scale: Any) -> Any:
        """Whether `gap` is within bounds, where `scale` is abs(baseline). NaN never is."""
        if self.combination == "sum":
            return gap <= self.allowance(scale)
        return self.allows_errors(gap, gap / _larger(scale, SMALLEST_SCALE))

    def allows_errors(self, absolute: Any, relative: Any) -> Any:
        """For `all` and `any`, where the two errors are measured apart."""
        if self.rtol is None:
            return absolute <= (self.atol or 0.0)
        if self.atol is None:
            return relative <= self.rtol
        within = (absolute <= self.atol, relative <= self.rtol)
        return within[0] | within[1] if self.combination == "any" else within[0] & within[1]

    def allowance(self, scale: Any) -> Any:
        """The largest gap allowed at `scale`."""
        if self.combination == "sum" or self.atol is None or self.rtol is None:
            return (self.atol or 0.0) + (self.rtol or 0.0) * scale
        if self.combination == "any":
            return _larger(self.rtol * scale, self.atol)
        return _smaller(self.rtol * scale, self.atol)

    def __str__(self) -> str:
        if self.atol is None and self.rtol is None:
            return f"exact equality ({self.source})"
        bounds = [
            f"{label}={bound:.15g}"
            for label, bound in zip(self.labels, (self.atol, self.rtol), strict=True)
            if bound is not None
        ]
        joint = {"sum": ", ", "all": " and ", "any": " or "}[self.combination]
        return f"{joint.join(bounds)} ({self.source})"


@dataclass(frozen=True)
class AllOf:
    """Tolerances that must all hold."""

    tolerances: tuple[Tolerance, ...]

    @cached_property
    def exact(self) -> bool:
        return any(tolerance.exact for tolerance in self.tolerances)

    def allows(self, gap: Any, scale: Any) -> Any:
        return reduce(and_, (tolerance.allows(gap, scale) for tolerance in self.tolerances))

    def allowance(self, scale: Any) -> Any:
        return reduce(_smaller, (tolerance.allowance(scale) for tolerance in self.tolerances))

    def __str__(self) -> str:
        return " and ".join(map(str, self.tolerances))


EXACT = Tolerance()
