"""Gates: a threshold on one metric of one name."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.names import first_occurrence
from parity_cli.terms.section import Bound
from parity_cli.terms.strictness import limit_is_looser
from parity_cli.terms.tensors import METRIC_DIRECTIONS, MetricBound, TensorLimit

Direction = Literal["min", "max"]
Named = TypeVar("Named")

# Metrics that have a usual direction, but that only the caller can compute.
_HIGHER_IS_BETTER = "valid_row_pcc agreement iou miou mean_iou recall precision topk_set_overlap"
_LOWER_IS_BETTER = """
    max_abs_err ade fde center_err center_err_max center_err_mean
    score_err score_err_max score_err_mean
"""
_DIRECTIONS: dict[str, Direction] = {
    **METRIC_DIRECTIONS,
    **dict.fromkeys(_HIGHER_IS_BETTER.split(), "min"),
    **dict.fromkeys(_LOWER_IS_BETTER.split(), "max"),
}


class Gate(Struct, frozen=True, forbid_unknown_fields=True):
    """An inclusive bound: `min` passes at or above the threshold, `max` at or below it."""

    threshold: float
    direction: Direction = "min"
    metric: str = "pcc"
    # A correlation is blind to scale, so it implies a bound on rel_l2. These replace or waive it.
    rel_l2: Bound | None = None
    pcc_guard: bool = True
    axis: int = -1  # of the classes, in logits
    top_k: Annotated[int, Meta(ge=1)] = 5
    mask: str | None = None  # the baseline's tensor that selects the elements of masked_pcc

    def __post_init__(self) -> None:
        threshold: object = self.threshold
        if not isinstance(threshold, Real) or not math.isfinite(threshold):
            raise UsageError(f"A gate's threshold must be a finite number, not {threshold!r}.")
        msgspec.structs.force_setattr(self, "threshold", float(threshold))
        if self.direction not in ("min", "max"):
            raise UsageError(f"A gate's direction is 'min' or 'max', not {self.direction!r}.")
        if (usual := _DIRECTIONS.get(self.metric, self.direction)) != self.direction:
            raise UsageError(
                f"A gate on {self.metric} has the direction {usual!r}, not {self.direction!r}. "
                "Give (threshold, direction, metric)."
            )
        if self.top_k < 1 or not 0 <= (self.rel_l2 or 0) < math.inf:
            raise UsageError("A gate needs a top_k above 0, and a finite rel_l2 of at least 0.")

    @property
    def is_measured(self) -> bool:
        """Whether parity computes its metric. If not, the caller does."""
        return self.metric in METRIC_DIRECTIONS

    @property
    def sign(self) -> str:
        return ">=" if self.direction == "min" else "<="

    def passes(self, value: float | None) -> bool:
        """None, NaN and infinity never do."""
        if value is None or not math.isfinite(value):
            return False
        return bool(value >= self.threshold if self.direction == "min" else value <= self.threshold)

    def is_looser_than(self, other: "Gate") -> bool:
        if (self.metric, self.direction) != (other.metric, other.direction):
            return True
        if not other.passes(self.threshold):
            return True
        return self.is_measured and limit_is_looser(self.limit(""), other.limit(""))

    def limit(self, source: str) -> TensorLimit:
        magnitude = () if self.rel_l2 is None else (MetricBound("rel_l2", self.rel_l2),)
        return TensorLimit(
            source=source,
            bounds=(MetricBound(self.metric, self.threshold), *magnitude),
            pcc_guard=self.pcc_guard,
            axis=self.axis,
            top_k=self.top_k,
            mask=self.mask,
        )

    def further_fields(self) -> dict[str, Any]:
        """Those after the first three, where they are not at their defaults."""
        plain = Gate(self.threshold, self.direction, self.metric)
        values = {key: getattr(self, key) for key in Gate.__struct_fields__}
        return {key: value for key, value in values.items() if value != getattr(plain, key)}

    def fields(self) -> dict[str, Any]:
        first = {"threshold": self.threshold, "direction": self.direction, "metric": self.metric}
        return first | self.further_fields()

    def __str__(self) -> str:
        further = (f"{key}={value}" for key, value in self.further_fields().items())
        return ", ".join([f"{self.metric} {self.sign} {self.threshold:.15g}", *further])


GateLike = Gate | float | tuple[Any, ...] | list[Any] | Mapping[str, Any]


def as_gate(given: GateLike, metric: str = "pcc") -> Gate:
    """From a gate, a threshold, (threshold, direction[, metric]) or a mapping of the fields."""
    if isinstance(given, Gate):
        return given
    fields: dict[str, Any] = {"metric": metric}
    if isinstance(given, Mapping):
        fields |= given
    elif isinstance(given, tuple | list) and len(given) in (2, 3):
        fields |= zip(Gate.__struct_fields__, given, strict=False)
    else:
        fields["threshold"] = given
    for key in fields.keys() - set(Gate.__struct_fields__):
        raise UsageError(f"A gate has no field {key!r}. {suggest(key, Gate.__struct_fields__)}")
    if "direction" not in fields and fields["metric"] not in _DIRECTIONS:
        raise UsageError(
            f"The direction of {fields['metric']!r} is not known: give (threshold, 'min') or "
            f"(threshold, 'max'). {suggest(fields['metric'], _DIRECTIONS)}"
        )
    fields.setdefault("direction", _DIRECTIONS.get(fields["metric"]))
    return Gate(fields.pop("threshold", None), **fields)


def entry_for(table: Mapping[str, Named], name: str) -> Named | None:
    """A name's gate or tolerance. One that has none of its own takes its first occurrence's."""
    return table.get(name, table.get(first_occurrence(name)))
