"""Measuring two flat arrays: in C where it is built and knows the dtypes, else in NumPy."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from parity_cli.model.tensors import is_integer
from parity_cli.numerics import backend, twin
from parity_cli.numerics.dtypes import Array, byte_values, item_bytes
from parity_cli.numerics.measurement import Closeness, Element, Locate, Measurement, Moments

_KINDS = {"bfloat16": 0, "float16": 1, "float32": 2, "float64": 3}
_TABLE = 4
_SAFE_TO_SQUARE = (1e-130, 1e130)


@cache
def _kind(dtype: str) -> tuple[int, bytes] | None:
    if item_bytes(dtype) == 1:
        return _TABLE, byte_values(dtype).tobytes()
    return (_KINDS[dtype], b"") if dtype in _KINDS else None


def reads_in_place(dtypes: tuple[str, str]) -> bool:
    """Whether only C will touch such arrays. It alone survives the loss of a mapped page."""
    return bool(backend.VARIANTS) and _stay_in_c(dtypes)


@cache
def _stay_in_c(dtypes: tuple[str, str]) -> bool:
    return "float64" not in dtypes and all(map(_kind, dtypes))


def measure(
    baseline: Array,
    candidate: Array,
    dtypes: tuple[str, str],
    closeness: Closeness,
    locate: Locate,
) -> Measurement:
    """Measure two flat, contiguous arrays of stored elements."""
    measured = None
    if backend.VARIANTS and len(baseline):
        measured = _measure_in_c(baseline, candidate, dtypes, closeness, locate)
    return measured or twin.measure(baseline, candidate, dtypes, closeness, locate)


@cache
def number_type(dtype: str) -> type[int] | type[float]:
    return int if is_integer(dtype) else float


def _for_c(stored: Array, dtype: str) -> tuple[Array, int, bytes] | None:
    if kind := _kind(dtype):
        return stored, *kind
    if is_integer(dtype) and item_bytes(dtype) < 8:
        return stored.astype(np.float64), _KINDS["float64"], b""
    return None


@cache
def _scan() -> Callable[..., Any]:
    from parity_cli.numerics._kernel import scan

    return scan


def _measure_in_c(
    baseline: Array,
    candidate: Array,
    dtypes: tuple[str, str],
    closeness: Closeness,
    locate: Locate,
) -> Measurement | None:
    b, c = _for_c(baseline, dtypes[0]), _for_c(candidate, dtypes[1])
    if b is None or c is None:
        return None
    elements, bounds = len(baseline), (closeness.atol, closeness.rtol, closeness.equal_nan)
    counts, gaps, moments, largest, found = _scan()(
        len(backend.VARIANTS) - 1, elements, *b, *c, *bounds
    )
    if "float64" in dtypes:
        sizes = (*largest, found[2][3] if found[2] else 0.0)
        if any(size and not _SAFE_TO_SQUARE[0] < size < _SAFE_TO_SQUARE[1] for size in sizes):
            return None
    return as_measurement(elements, counts, gaps, moments, found, dtypes, locate)


def as_measurement(
    elements: int,
    counts: Sequence[int],
    gaps: Sequence[float],
    moments: Sequence[float],
    found: Sequence[Any],
    dtypes: tuple[str, str],
    locate: Locate,
) -> Measurement:
    """From the totals of the C kernel."""
    as_b, as_c = number_type(dtypes[0]), number_type(dtypes[1])
    first, first_unmatched, worst, furthest = [
        item and Element(locate(item[0]), as_b(item[1]), as_c(item[2]), item[3]) for item in found
    ]
    differing, outside, non_finite, unmatched = counts
    mean_b, mean_c, bb, cc, bc = moments
    spread_b, spread_c = math.sqrt(max(bb, 0.0)), math.sqrt(max(cc, 0.0))
    correlation = bc / spread_b / spread_c if spread_b and spread_c else 0.0
    return Measurement(
        elements,
        differing + unmatched,
        outside + unmatched,
        non_finite,
        unmatched,
        terms=elements - non_finite,
        gap_sum=gaps[0],
        gap_norm=math.sqrt(gaps[1]),
        max_rel=gaps[2],
        baseline=Moments(mean_b, spread_b),
        candidate=Moments(mean_c, spread_c),
        correlation=correlation,
        first=first,
        first_unmatched=first_unmatched,
        worst=worst,
        furthest=furthest,
    )


def measure_in_files(
    files: tuple[int, int],
    offsets: Array,
    elements: int,
    dtypes: tuple[str, str],
    closeness: Closeness,
) -> Array:
    """Pairs of one size in two open files, in one call. `offsets` has two int64 for each.

    For dtypes that C `reads_in_place`, it gives a row of totals for each. Raises OSError.
    """
    from parity_cli.numerics._kernel import scan_files

    scratch_b, scratch_c = (bytearray(elements * item_bytes(dtype)) for dtype in dtypes)
    kind_b, kind_c = map(_kind, dtypes)
    assert kind_b is not None
    assert kind_c is not None
    b, c = (scratch_b, *kind_b), (scratch_c, *kind_c)
    bounds = closeness.atol, closeness.rtol, closeness.equal_nan
    rows = scan_files(len(backend.VARIANTS) - 1, elements, *b, *c, *bounds, *files, offsets)
    return np.frombuffer(rows).reshape(len(offsets), -1)
