"""How far apart storage alone can put two copies of one value."""

import numpy as np

from parity_cli.model.curves import Precision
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


def rounding_gap(values: Values, first: Values, second: Values) -> Values:
    """The largest gap between two roundings of one value, given each side's half unit."""
    # A tie rounds either way, and decimal digits are not exact in binary.
    coarser = np.maximum(first, second)
    coarser += np.minimum(np.spacing(np.abs(np.nan_to_num(values))) * 2, coarser / 2)
    return np.maximum(coarser, (first + second) * _SHORT_OF_TOUCHING)


def spell_precision(precision: Precision) -> str:
    return {
        "exact": "full precision",
        "float32": "float32",
        "decimals": count(precision.digits, "decimal"),
        "significant": count(precision.digits, "significant digit"),
    }[precision.kind]
