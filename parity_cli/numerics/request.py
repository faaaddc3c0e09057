"""What to measure on one pair of tensors, and what was measured."""

import math

from msgspec import Struct

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.measurement import Closeness, Measurement
from parity_cli.numerics.rounding import Rounded, Rounding
from parity_cli.numerics.rows import RATIO_METRICS, Ratio, add


class Request(Struct, frozen=True, gc=False):
    """Two tensors of equal shape. They may differ in dtype, chunking, strides and place."""

    baseline: StoredTensor
    candidate: StoredTensor
    closeness: Closeness = Closeness()
    ratios: tuple[str, ...] = ()  # which of RATIO_METRICS to measure too
    axis: int = -1  # along which the rows of logits lie
    top_k: int = 5
    mask: StoredTensor | None = None  # of the same shape; selects the elements of `masked`
    rounding: Rounding | None = None  # measured in rows along `axis`
    base: StoredTensor | None = None  # of the same shape; both are also measured less it


class Measured(Struct, frozen=True, gc=False):
    whole: Measurement = Measurement()
    masked: Measurement = Measurement()
    ratios: dict[str, Ratio] = {}
    rounded: Rounded | None = None
    change: "Measured | None" = None  # of both sides less the base

    def merge(self, other: "Measured") -> "Measured":
        ratios = {
            name: add(self.ratios.get(name, (0, 0)), ratio) for name, ratio in other.ratios.items()
        }
        return Measured(
            self.whole.merge(other.whole),
            self.masked.merge(other.masked),
            ratios,
            self.rounded and other.rounded and self.rounded.merge(other.rounded),
            self.change and other.change and self.change.merge(other.change),
        )

    def metric(self, name: str) -> float:
        """A figure of `whole`, one of `masked` under the prefix `masked_`, or a ratio."""
        if name in RATIO_METRICS:
            if not self.whole.elements:
                return math.nan
            total, out_of = self.ratios[name]
            return total / out_of if out_of else 1.0
        measurement = self.masked if name.startswith("masked_") else self.whole
        return float(getattr(measurement, name.removeprefix("masked_")))
