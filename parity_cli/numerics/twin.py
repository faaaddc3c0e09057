"""The measurement in NumPy: the C kernel's twin, and the only kernel for 64-bit integers,
complex numbers and float64 values whose squares are out of range."""

import math

import numpy as np

from parity_cli.numerics.dtypes import Array, decode
from parity_cli.numerics.measurement import (
    Closeness,
    Element,
    Locate,
    Measurement,
    Moments,
    Number,
)

_CHUNK = 1 << 15  # elements; the temporaries of a chunk stay in the cache
_EXACT_INTEGERS = 1 << 53
_LOW_BITS = 1 << 11


def measure(
    baseline: Array,
    candidate: Array,
    dtypes: tuple[str, str],
    closeness: Closeness,
    locate: Locate,
) -> Measurement:
    """Measure two flat arrays of stored elements."""
    total = Measurement()
    with np.errstate(all="ignore"):
        for start in range(0, len(baseline), _CHUNK):
            b = decode(baseline[start : start + _CHUNK], dtypes[0])
            c = decode(candidate[start : start + _CHUNK], dtypes[1])
            total = total.merge(_measure_chunk(b, c, closeness, locate, start))
    return total


def _widen(values: Array, wide: type) -> tuple[Array, Array | None]:
    """Two arrays whose sum is exactly `values`. The second holds what float64 would round."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        large = np.abs(values.astype(np.float64)) >= _EXACT_INTEGERS
        if large.any():
            low = values % _LOW_BITS * large
            return (values - low).astype(wide), low.astype(np.float64)
    return values.astype(wide), None


def _measure_chunk(
    baseline: Array, candidate: Array, closeness: Closeness, locate: Locate, start: int
) -> Measurement:
    wide = np.complex128 if "c" in (baseline.dtype.kind, candidate.dtype.kind) else np.float64
    (b, low_b), (c, low_c) = _widen(baseline, wide), _widen(candidate, wide)

    def element(scores: Array) -> Element | None:
        at = int(scores.argmax())
        if not scores[at]:
            return None
        values = _number(baseline[at]), _number(candidate[at])
        score = scores[at] if scores.dtype != bool else gap[at]
        return Element(locate(start + at), *values, float(score))

    difference = c - b
    if low_b is not None or low_c is not None:
        difference += (0 if low_c is None else low_c) - (0 if low_b is None else low_b)
    gap, size = np.abs(difference), np.abs(b)
    finite = np.isfinite(b) & np.isfinite(c)
    non_finite = len(b) - int(np.count_nonzero(finite))
    unmatched, first_unmatched = 0, None
    if non_finite:
        gap[~finite] = size[~finite] = 0
        differs = ~finite & ~_same(b, c, closeness.equal_nan)
        unmatched, first_unmatched = int(np.count_nonzero(differs)), element(differs)
        b, c = b[finite], c[finite]
        low_b, low_c = (None if low is None else low[finite] for low in (low_b, low_c))
    tolerant = bool(closeness.atol or closeness.rtol)
    allowed = closeness.atol + closeness.rtol * size if tolerant else 0.0
    outside = gap > allowed
    (moments_b, unit_b), (moments_c, unit_c) = _centre(b, low_b), _centre(c, low_c)
    return Measurement(
        elements=len(gap),
        differing=int(np.count_nonzero(gap > 0)) + unmatched,
        outside=int(np.count_nonzero(outside)) + unmatched,
        non_finite=non_finite,
        unmatched=unmatched,
        terms=len(unit_b),
        gap_sum=float(gap.sum()),
        gap_norm=_norm(gap),
        max_rel=float(np.fmax.reduce(gap / size, initial=0.0)),
        baseline=moments_b,
        candidate=moments_c,
        correlation=_dot(unit_b, unit_c),
        first=element(outside),
        first_unmatched=first_unmatched,
        worst=element(gap),
        furthest=element(np.fmax(gap / allowed, 0.0)) if tolerant else None,
    )


def _number(value: np.generic) -> Number:
    number: Number = value.item()
    return int(number) if isinstance(number, bool) else number


def _same(b: Array, c: Array, equal_nan: bool) -> Array:
    same: Array = (b == c) | (np.isnan(b) & np.isnan(c) & equal_nan)
    return same


def _dot(first: Array, second: Array) -> float:
    # Not np.dot: the sums of a BLAS depend on its thread count.
    return float(np.einsum("i,i", first, second))


def _norm(values: Array) -> float:
    squares = _dot(values, values)
    if 1e-280 < squares < 1e280:
        return math.sqrt(squares)
    largest = float(np.abs(values).max(initial=0.0))
    if largest in (0.0, math.inf):
        return largest
    return largest * math.sqrt(_dot(values / largest, values / largest))


def _centre(values: Array, low: Array | None) -> tuple[Moments, Array]:
    """The moments, and the centred values scaled to length one; zeros if they are constant."""
    if not len(values):
        return Moments(), values.real
    if values.dtype.kind == "c":
        return _centre(values.view(np.float64), None)
    first, origin = float(values[0]), 0
    centred = values - first
    if low is not None:
        centred += low - low[0]
        first, origin = 0.0, int(first) + int(low[0])
    mean = float(centred.mean())
    centred -= mean
    spread = _norm(centred)
    if spread:
        centred /= spread
    return Moments(first + mean, spread, origin), centred
