"""Measuring two flat arrays: in C where it is built and knows the dtypes, else in NumPy."""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import repeat
from typing import Any, cast

import numpy as np

from parity_cli.model.tensors import is_integer
from parity_cli.numerics import backend, twin
from parity_cli.numerics.dtypes import Array, byte_values, item_bytes
from parity_cli.numerics.measurement import Closeness, Element, Index, Locate, Measurement, Moments
from parity_cli.numerics.views import unravel

_KINDS = {"bfloat16": 0, "float16": 1, "float32": 2, "float64": 3}
_TABLE = 4
_SAFE_TO_SQUARE = (1e-130, 1e130)
_index_at = lru_cache(maxsize=1 << 13)(unravel)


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
def _number_type(dtype: str) -> type[int] | type[float]:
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
    as_b, as_c = _number_type(dtypes[0]), _number_type(dtypes[1])
    first, first_unmatched, worst, furthest = [
        item and Element(locate(item[0]), as_b(item[1]), as_c(item[2]), item[3]) for item in found
    ]
    differing, outside, non_finite, unmatched = counts
    mean_b, mean_c, bb, cc, bc = moments
    spread_b, spread_c = math.sqrt(max(bb, 0.0)), math.sqrt(max(cc, 0.0))
    return Measurement(
        elements=elements,
        differing=differing + unmatched,
        outside=outside + unmatched,
        non_finite=non_finite,
        unmatched=unmatched,
        terms=elements - non_finite,
        gap_sum=gaps[0],
        gap_norm=math.sqrt(gaps[1]),
        max_rel=gaps[2],
        baseline=Moments(mean_b, spread_b),
        candidate=Moments(mean_c, spread_c),
        correlation=bc / spread_b / spread_c if spread_b and spread_c else 0.0,
        first=first,
        first_unmatched=first_unmatched,
        worst=worst,
        furthest=furthest,
    )


def measure_in_files(
    files: tuple[int, int],
    offsets: Array,
    shape: Index,
    dtypes: tuple[str, str],
    closeness: Closeness,
) -> Iterator[Measurement]:
    """Pairs of one shape in two open files, in one call. `offsets` has two int64 for each.

    For dtypes that C `reads_in_place`, with the results of `measure`. Raises OSError.
    """
    from parity_cli.numerics._kernel import scan_files

    elements = math.prod(shape)
    scratch_b, scratch_c = (bytearray(elements * item_bytes(dtype)) for dtype in dtypes)
    kind_b, kind_c = map(_kind, dtypes)
    assert kind_b is not None
    assert kind_c is not None
    b, c = (scratch_b, *kind_b), (scratch_c, *kind_c)
    bounds = closeness.atol, closeness.rtol, closeness.equal_nan
    rows = scan_files(len(backend.VARIANTS) - 1, elements, *b, *c, *bounds, *files, offsets)
    columns = np.frombuffer(rows).reshape(len(offsets), -1).T
    differing, outside, non_finite, unmatched = columns[:4].astype(np.int64)
    gap_sum, gap_squares, max_rel, mean_b, mean_c, bb, cc, bc = columns[4:12]
    with np.errstate(all="ignore"):
        spread_b, spread_c = np.sqrt(np.maximum([bb, cc], 0.0))
        correlation = np.where((spread_b != 0) & (spread_c != 0), bc / spread_b / spread_c, 0.0)
    return map(
        Measurement,
        repeat(elements),
        _shared(differing + unmatched),
        _shared(outside + unmatched),
        non_finite.tolist(),
        unmatched.tolist(),
        (elements - non_finite).tolist() if non_finite.any() else repeat(elements),
        gap_sum.tolist(),
        np.sqrt(gap_squares).tolist(),
        _shared(max_rel),
        map(Moments, mean_b.tolist(), spread_b.tolist()),
        map(Moments, mean_c.tolist(), spread_c.tolist()),
        correlation.tolist(),
        *(_elements(found, shape, dtypes) for found in np.split(columns[12:], 4)),
    )


def _shared(column: Array) -> list[Any]:
    """One Python number for each distinct value, since the results of all pairs are held."""
    bits, where = np.unique(column.view(f"u{column.itemsize}"), return_inverse=True)
    return cast("list[Any]", bits.view(column.dtype).astype(object)[where].tolist())


def _elements(columns: Array, shape: Index, dtypes: tuple[str, str]) -> Iterator[Element | None]:
    found = columns[0] >= 0
    if not found.any():
        return repeat(None)
    positions, b, c, scores = columns[:, found]
    elements = map(
        Element,
        map(_index_at, positions.astype(np.int64).tolist(), repeat(shape)),
        _shared(b.astype(_number_type(dtypes[0]))),
        _shared(c.astype(_number_type(dtypes[1]))),
        _shared(scores),
    )
    return elements if found.all() else (next(elements) if one else None for one in found.tolist())
