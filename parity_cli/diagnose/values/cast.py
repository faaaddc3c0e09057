"""Rounding through a narrower dtype: cast."""

from functools import partial
from typing import NamedTuple

import numpy as np

from parity_cli.diagnose.values.fit import norm
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.model.run_curves import Values
from parity_cli.model.tensors import is_integer
from parity_cli.numerics.samples import thinned

# Bits of the significand, narrowest first.
PRECISIONS = {"float8_e5m2": 3, "float8_e4m3fn": 4, "bfloat16": 8, "float16": 11, "float32": 24}
# The smallest and the largest normal number of the dtypes that NumPy lacks.
_RANGES = {
    "float8_e5m2": (2.0**-14, 57344.0),
    "float8_e4m3fn": (2.0**-6, 448.0),
    "bfloat16": (2.0**-126, 255 * 2.0**120),
}
_NOISE_BEFORE = 1.25  # times the error of the rounding alone
_NOISE_AFTER = 0.25


class Rounding(NamedTuple):
    dtype: str
    side: str  # the one that was rounded


def rounded(values: Values, dtype: str) -> Values:
    """As ml_dtypes would cast them, which takes up to a second to import."""
    narrow = values.astype(np.float32)
    if dtype not in _RANGES:
        return narrow.astype(dtype).astype(np.float64)
    (smallest, largest), wide = _RANGES[dtype], narrow.astype(np.float64)
    step = np.ldexp(1.0, np.frexp(np.maximum(np.abs(wide), smallest))[1] - PRECISIONS[dtype])
    nearest = np.rint(wide / step) * step
    beyond = np.nan if dtype.endswith("fn") else np.copysign(np.inf, wide)
    return np.where(np.abs(nearest) > largest, beyond, nearest)


def rounding_error(suspect: Suspect) -> float:
    """The relative error of one rounding. Narrow values are often stored in a wider dtype."""
    if is_integer(suspect.baseline.dtype):
        return 0.0
    for dtype in ("bfloat16", "float16", "float32"):
        if any(np.array_equal(rounded(side, dtype), side) for side in map(thinned, suspect.values)):
            return 2.0 ** -PRECISIONS[dtype]
    return 2.0**-53


def find_rounding(baseline: Values, candidate: Values) -> Rounding | None:
    sides = (("candidate", baseline, candidate), ("baseline", candidate, baseline))
    for side, wide, narrow in sides:
        for dtype in PRECISIONS:
            at_a_glance = _is_rounded(thinned(wide), thinned(narrow), dtype)
            if at_a_glance and _is_rounded(wide, narrow, dtype):
                return Rounding(dtype, side)
    return None


def _is_rounded(wide: Values, narrow: Values, dtype: str) -> bool:
    expected = rounded(wide, dtype)
    error = norm(expected - wide)
    if not 0 < error < 0.2 * norm(wide):  # beyond that, the values are outside the dtype's range
        return False
    if np.array_equal(narrow, expected):
        return True
    if wide.size < 16:
        return False
    if norm(narrow - expected) <= _NOISE_AFTER * error:
        return True
    if not np.array_equal(rounded(narrow, dtype), narrow):
        return False
    cut_off = np.abs(wide) - np.abs(narrow)
    truncated = (cut_off >= 0) & (cut_off <= np.abs(wide) * 2.0 ** (1 - PRECISIONS[dtype]))
    return norm(narrow - wide) <= _NOISE_BEFORE * error or bool(truncated.all())


def allowance(rounding: Rounding, measured: float) -> float:
    """Enough for other tensors that were rounded alike."""
    return max(2.0 ** -PRECISIONS[rounding.dtype], 1.5 * measured)


def cast(suspect: Suspect) -> Explanation | None:
    whole = suspect.measured
    if _only_dtype_differs(suspect):
        dtypes = f"as {suspect.candidate.dtype} and not {suspect.baseline.dtype}"
        return Explanation(
            "cast",
            f"holds the baseline's values exactly, but {dtypes}",
            data={"dtype": suspect.candidate.dtype},
            also_fits=_only_dtype_differs,
            cast_error=0.0,
        )
    rounding = find_rounding(*suspect.values)
    if rounding is None or whole.rel_l2 > 1.5 * _sampled_error(suspect):
        return None
    if rounding.side == "baseline" and suspect.baseline.dtype == suspect.candidate.dtype:
        return None  # the candidate only computes more precisely
    statement = f"is the baseline's rounded to {rounding.dtype}"
    if rounding.side == "baseline":
        statement = f"was rounded to {rounding.dtype} in the baseline only"
    allowed = allowance(rounding, whole.rel_l2)
    return Explanation(
        "cast",
        f"{statement} (relative L2 error {whole.rel_l2:.2g})",
        data={"dtype": rounding.dtype, "side": rounding.side, "rel_l2": whole.rel_l2},
        also_fits=partial(_rounded_alike, rounding, allowed),
        cast_error=allowed,
    )


def _sampled_error(suspect: Suspect) -> float:
    baseline, candidate = suspect.values
    return norm(candidate - baseline) / norm(baseline)


def _only_dtype_differs(suspect: Suspect) -> bool:
    equal = suspect.whole is not None and not suspect.whole.differing
    return equal and suspect.baseline.dtype != suspect.candidate.dtype


def _rounded_alike(rounding: Rounding, allowed: float, other: Suspect) -> bool:
    if other.whole is None or not other.whole.rel_l2 <= allowed:
        return False
    wide, narrow = other.values[:: 1 if rounding.side == "candidate" else -1]
    return _only_dtype_differs(other) or _is_rounded(wide, narrow, rounding.dtype)
