"""The `[tensors]` table of a policy, and the limit on one pair of whole tensors."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from parity_cli.model.tensors import StoredTensor
from parity_cli.terms.rules import Rule
from parity_cli.terms.section import Section
from parity_cli.terms.tolerance import EXACT, Tolerance

if TYPE_CHECKING:
    from parity_cli.numerics.rounding import Rounding

Preset = Literal["dtype", "storage"]

# Each metric that the engine measures: `min` passes at or above a threshold, `max` at or below.
METRIC_DIRECTIONS: dict[str, Literal["min", "max"]] = {
    "pcc": "min",
    "masked_pcc": "min",
    "cosine": "min",
    "argmax_agreement": "min",
    "topk_overlap": "min",
    "label_agreement": "min",
    "mask_iou": "min",
    "max_abs": "max",
    "mean_abs": "max",
    "rel_l2": "max",
    "kl_divergence": "max",
}
MAGNITUDES = ("max_abs", "mean_abs", "rel_l2")
# Each of these is blind to scale, so it implies a bound on a metric that is not.
_GUARDS = {"pcc": "rel_l2", "cosine": "rel_l2", "masked_pcc": "masked_rel_l2"}

# (rtol, atol), as torch.testing.assert_close has them. It is exact for every other dtype.
_DTYPE_BOUNDS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
}


class TensorPolicy(Section, frozen=True):
    preset: Preset | None = None
    allow_cast: bool = False
    equal_nan: bool = False


class MetricBound(Struct, frozen=True):
    """An inclusive bound on one metric. NaN is never within it."""

    metric: str
    threshold: float
    implied_by: str | None = None  # the metric that it guards

    @property
    def is_minimum(self) -> bool:
        return METRIC_DIRECTIONS.get(self.metric) == "min"

    def holds(self, value: float) -> bool:
        return value >= self.threshold if self.is_minimum else value <= self.threshold

    def used(self, value: float) -> float:
        """The error over the allowed error. Each `min` metric is 1 at best."""
        error, allowed = (
            (1 - value, 1 - self.threshold) if self.is_minimum else (value, self.threshold)
        )
        if allowed > 0 and not math.isnan(error):
            return error / allowed
        return 0.0 if self.holds(value) else math.inf

    def __str__(self) -> str:
        sign = ">=" if self.is_minimum else "<="
        if self.implied_by:
            return f"{self.metric} {sign} {self.threshold:.3g}, implied by {self.implied_by}"
        return f"{self.metric} {sign} {self.threshold:.15g}"


@dataclass(frozen=True, kw_only=True)
class TensorLimit:
    """What one pair must meet: a tolerance on each element, bounds on metrics, or both.

    With neither, the pair is measured and not judged; its shape and dtype still must agree.
    """

    source: str
    elements: Tolerance | None = None
    bounds: tuple[MetricBound, ...] = ()
    combination: Literal["all", "any"] = "all"  # of `bounds`
    pcc_guard: bool = True
    axis: int = -1
    top_k: int = 5
    mask: str | StoredTensor | None = None  # or the name of the baseline's tensor
    rounding: "Rounding | None" = None  # a limit for each block, from the type that stores it
    stored_as: str | None = None  # the type that the limit follows from, in words

    @property
    def judges(self) -> bool:
        return self.elements is not None or bool(self.bounds) or self.rounding is not None

    @property
    def guarded_bounds(self) -> tuple[MetricBound, ...]:
        """`bounds`, and where none limits magnitude, twice the error that pure noise would give."""
        bounded = self.elements or any(bound.metric in MAGNITUDES for bound in self.bounds)
        if bounded or not self.pcc_guard:
            return self.bounds
        guards = (
            MetricBound(
                _GUARDS[b.metric], 2 * math.sqrt(1 - b.threshold**2) / b.threshold, b.metric
            )
            for b in self.bounds
            if b.metric in _GUARDS and 0 < b.threshold <= 1
        )
        return (*self.bounds, *guards)

    @property
    def is_relative(self) -> bool:
        """Whether a declared bound depends on the size of the values."""
        return not self.stored_as and bool(self.bounds or (self.elements and self.elements.rtol))

    def __str__(self) -> str:
        if self.stored_as:
            return f"rounding to {self.stored_as} ({self.source})"
        bounds = (" and " if self.combination == "all" else " or ").join(map(str, self.bounds))
        if self.elements is None:
            return f"{bounds or 'none'} ({self.source})"
        return f"{bounds} and {self.elements}" if bounds else str(self.elements)


def each_element(tolerance: Tolerance) -> TensorLimit:
    return TensorLimit(source=tolerance.source, elements=tolerance)


EXACT_LIMIT = each_element(EXACT)
# Of a pair that is stored in one type. The check fits it to any other.
STORAGE_LIMIT = each_element(Tolerance(source="storage preset"))


def rule_limit(rule: Rule, source: str) -> TensorLimit | None:
    """None for a rule that only sets options. One that sets nothing at all means exact."""
    bounds = tuple(
        MetricBound(metric, threshold)
        for metric in METRIC_DIRECTIONS
        if (threshold := getattr(rule, metric)) is not None
    )
    per_element = rule.atol is not None or rule.rtol is not None
    if not per_element and not bounds and rule.needs_full_tensors:
        return None
    tolerance = Tolerance(atol=rule.atol, rtol=rule.rtol, source=source)
    return TensorLimit(
        source=source,
        elements=tolerance if per_element or not bounds else None,
        bounds=bounds,
        pcc_guard=rule.pcc_guard is not False,
        axis=-1 if rule.axis is None else rule.axis,
        top_k=rule.top_k or TensorLimit.top_k,
        mask=rule.mask,
    )


def dtype_limit(*dtypes: str) -> TensorLimit:
    """The preset's bounds; of two dtypes, the looser."""
    rtol, atol = map(max, zip(*(_DTYPE_BOUNDS.get(d, (0.0, 0.0)) for d in dtypes), strict=True))
    names = " and ".join(dict.fromkeys(dtypes))
    return each_element(Tolerance(atol=atol, rtol=rtol, source=f"dtype preset for {names}"))


def acceptance_limit(tolerance: Tolerance) -> TensorLimit:
    """The acceptance table bounds the largest gap and the relative L2 error."""
    if tolerance is EXACT:
        return EXACT_LIMIT
    bounds = {"max_abs": tolerance.atol or 0.0, "rel_l2": tolerance.rtol or 0.0}
    return TensorLimit(
        source=tolerance.source,
        bounds=tuple(MetricBound(*bound) for bound in bounds.items()),
        combination="any" if tolerance.combination == "any" else "all",
    )
