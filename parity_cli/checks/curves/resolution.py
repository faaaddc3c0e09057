"""How far apart storage alone can put two copies of one value."""

import numpy as np

from parity_cli.model.curves import Curve, Precision
from parity_cli.model.run_curves import Values
from parity_cli.model.wording import count

# Two rounded values whose ranges only touch are neighbours, not equals.
_SHORT_OF_TOUCHING = 1 - 1e-4


def half_unit(values: Values, precision: Precision) -> Values:
    """The furthest that each stored value can be from the one it was rounded from."""
    size = np.abs(np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0))
    if precision.kind == "float32":
        unit = np.spacing(size.astype(np.float32)).astype(np.float64)
    elif precision.kind == "decimals":
        unit = np.full(len(size), 10.0**-precision.digits)
    elif precision.kind == "significant":
        unit = 10.0 ** (np.floor(np.log10(size)) - precision.digits + 1)
    else:
        unit = np.zeros(len(size))
    return np.where(np.isfinite(unit), unit / 2, 0.0)


def _rounding_gap(values: Values, first: Values, second: Values) -> Values:
    """The largest gap between two roundings of one value, given each side's half unit."""
    # A tie rounds either way, and decimal digits are not exact in binary.
    coarser = np.maximum(first, second)
    coarser += np.minimum(np.spacing(np.abs(np.nan_to_num(values))) * 2, coarser / 2)
    return np.maximum(coarser, (first + second) * _SHORT_OF_TOUCHING)


def storage_gap(first: Curve, second: Curve) -> Values:
    """The gap that storage explains, for two curves on the same steps."""
    own, other = _credible(first, second), _credible(second, first)
    if (own.kind, own.digits) == (other.kind, other.digits):
        return np.broadcast_to(0.0, len(first.values))
    halves = half_unit(first.values, own), half_unit(second.values, other)
    explained = _rounding_gap(first.values, *halves)
    for full, precision, printed in ((first, own, second), (second, other, first)):
        if precision.kind == "exact":  # it may have gone through float32 on its way to print
            fits = np.abs(full.values.astype(np.float32) - printed.values) <= explained
            gap = np.abs(full.values - printed.values)
            explained = np.where(fits, np.maximum(explained, gap), explained)
    return explained


def _credible(curve: Curve, other: Curve) -> Precision:
    """A rounding that was only inferred explains nothing where the other side shows it too."""
    precision, values = curve.precision, other.values[np.isfinite(other.values)]
    if not precision.inferred or not len(values):
        return precision
    if precision.kind == "float32":
        on_grid = values.astype(np.float32) == values
    else:
        units = values / (2 * half_unit(values, precision))
        on_grid = np.abs(units - np.round(units)) <= 4 * np.spacing(np.abs(units))
    return Precision() if 2 * on_grid.sum() > len(values) else precision


def spell_precision(precision: Precision) -> str:
    return {
        "exact": "full precision",
        "float32": "float32",
        "decimals": count(precision.digits, "decimal"),
        "significant": count(precision.digits, "significant digit"),
    }[precision.kind]
