"""What holds for a quantiser that chooses its scales freely, but then rounds each value alone.

AWQ and llama.cpp with an importance matrix are such. GPTQ, which moves a value to make up for
its neighbours, is not, and so departs from this in nearly every row.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.grids import Grid

_SMALLEST_BLOCK = 16  # K-quants have scales within their blocks
_BEYOND_NEAREST = 1.25  # times the grid's peak
_OUT_OF_ORDER = 0.25  # half steps
_OFF_SCALE = 0.02


class Departure(NamedTuple):
    ratios: Array  # to the limit, by row
    shows: float  # the ratio from which a row is no longer such a quantiser's
    part: str
    fault: str
    span: int = 1  # columns for each ratio


def departures(
    grid: Grid, true: Array, stored: Array, reach: Array, errors: Array
) -> Iterator[Departure]:
    """All are rows by columns, and `errors` is in half steps."""
    size = math.gcd(grid.block, true.shape[1], grid.block if grid.peak == 1 else _SMALLEST_BLOCK)
    if not grid.refit:
        ratios = _unclipped(*(a.reshape(len(a), -1, size) for a in (stored, errors)))
        limit = grid.peak * _BEYOND_NEAREST
        yield Departure(
            ratios.reshape(true.shape) / limit, 1.02 / _BEYOND_NEAREST, "value", "error"
        )
        return
    size = math.gcd(grid.block, true.shape[1])
    true, stored, reach, errors = (
        a.reshape(len(a), -1, size) for a in (true, stored, reach, errors)
    )
    allowed = _OUT_OF_ORDER * grid.half * reach[..., :1] + max(grid.floor, 1e-37)
    ratios = _out_of_order(true, stored, errors) / allowed
    yield Departure(np.nan_to_num(ratios).reshape(len(true), -1), 0.25, "value", "order")
    yield Departure(np.nan_to_num(_off_scale(true, stored, grid)), 0.75, "block", "scale", size)


def _unclipped(stored: Array, errors: Array) -> Array:
    """Clipping moves only the two ends of a block, and only inwards."""
    low, high = stored.min(axis=2, keepdims=True), stored.max(axis=2, keepdims=True)
    return np.where(stored == np.where(errors < 0, high, low), 0, abs(errors))


def _out_of_order(true: Array, stored: Array, errors: Array) -> Array:
    """A scale that is fitted after the codes leaves the values in their order."""
    order = np.argsort(stored + 1e-6 * true.astype(float), axis=2)
    ordered = np.take_along_axis(true, order, axis=2)
    drops = (ordered[..., :-1] - ordered[..., 1:]).max(axis=2, keepdims=True, initial=0)
    # One of the two is to blame: the one with the largest error, as a rule.
    return np.asarray(drops * (abs(errors) == abs(errors).max(axis=2, keepdims=True)))


def _off_scale(true: Array, stored: Array, grid: Grid) -> Array:
    """Under any weights, a least-squares scale neither shrinks every value nor grows every one."""
    growth = np.sign(stored) * (stored - true) / (_OFF_SCALE * abs(stored) + grid.floor)
    growth = np.where(stored == 0, np.nan, growth)
    return np.asarray(np.maximum(np.fmin.reduce(growth, axis=2), -np.fmax.reduce(growth, axis=2)))
