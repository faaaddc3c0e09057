"""The measurements of many small pairs, as columns. A record is made only when it is asked for.

Each figure equals the one of that name in `Measurement`, to the last bit.
"""

import math
from functools import cached_property, lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from parity_cli.numerics import kernel
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.measurement import OF_EQUALS, TINIEST, Index, Number
from parity_cli.numerics.request import Measured
from parity_cli.numerics.views import unravel

# Where each element starts in a row of the kernel. It is a position, two values and a score.
_FOUND = _FIRST, _UNMATCHED, _WORST, _FURTHEST = range(12, 28, 4)
_index_at = lru_cache(maxsize=1 << 13)(unravel)


class Scans:
    """Pairs of one shape and the same dtypes. `numbers` are those of their requests, in order."""

    def __init__(self, numbers: Array, rows: Array, shape: Index, dtypes: tuple[str, str]) -> None:
        self.numbers, self._shape, self._dtypes = numbers, shape, dtypes
        self._columns = columns = rows.T.copy()
        self.elements = math.prod(shape)
        self.non_finite, self.unmatched = columns[2:4]
        self.max_rel = columns[6]
        self.furthest = columns[_FURTHEST + 3]  # its score; zero where there is none

    def measured(self, number: int) -> Measured:
        row = self._columns[:, self.numbers.searchsorted(number)].tolist()
        found = [(int(row[at]), *row[at + 1 : at + 4]) if row[at] >= 0 else None for at in _FOUND]
        totals = list(map(int, row[:4])), row[4:7], row[7:12], found
        locate = partial(_index_at, shape=self._shape)
        return Measured(kernel.as_measurement(self.elements, *totals, self._dtypes, locate))

    @property
    def differing(self) -> Array:
        return np.asarray(self._columns[0] + self.unmatched, np.int64)

    @property
    def outside(self) -> Array:
        return np.asarray(self._columns[1] + self.unmatched, np.int64)

    @property
    def baseline_spread(self) -> Array:
        return _root(self._columns[9])

    @cached_property
    def baseline_norm(self) -> Array:
        return self._norm(self.baseline_spread, self._columns[7])

    @cached_property
    def candidate_norm(self) -> Array:
        return self._norm(_root(self._columns[10]), self._columns[8])

    @property
    def typical(self) -> Array:
        larger: Array = np.maximum(self.baseline_norm, self.candidate_norm)
        return larger / math.sqrt(self.elements)

    def _norm(self, spread: Array, mean: Array) -> Array:
        """NumPy's own hypot rounds differently."""
        along = np.sqrt(self.elements - self.non_finite) * mean
        return np.array(list(map(math.hypot, spread.tolist(), along.tolist())))

    @property
    def max_abs(self) -> Array:
        return np.where(self.unmatched, math.nan, self._columns[_WORST + 3])

    def figures(self) -> Array:
        """max_abs, mean_abs, rel_l2, pcc, cosine and slope, as six columns."""
        gap_sum, _, _, mean_b, mean_c, _, cc, bc = self._columns[4:12]
        b, c, terms = self.baseline_norm, self.candidate_norm, self.elements - self.non_finite
        spread_b, spread_c = self.baseline_spread, _root(cc)
        with np.errstate(all="ignore"):
            pcc = np.where(np.logical_and(spread_b, spread_c), bc / spread_b / spread_c, 0.0)
            cosine = pcc * (spread_b / b) * (spread_c / c) + terms * (mean_b / b) * (mean_c / c)
            cosine = np.where(np.logical_and(b, c), cosine.clip(-1.0, 1.0), 0.0)
            slope = np.where(b, cosine * (c / b), math.nan)
            mean_abs, pcc = gap_sum / terms, pcc.clip(-1.0, 1.0)
        figures = np.array([self.max_abs, mean_abs, self._rel_l2(), pcc, cosine, slope])
        figures.T[self.differing == 0] = OF_EQUALS
        figures.T[self.unmatched > 0] = math.nan
        return figures

    def _rel_l2(self) -> Array:
        with np.errstate(all="ignore"):
            error = np.maximum(np.sqrt(self._columns[5]) / self.baseline_norm, TINIEST)
        return np.where(self.baseline_norm, error, math.inf)

    @property
    def relative_gap(self) -> Array:
        with np.errstate(all="ignore"):
            large = 4 * self.baseline_norm / np.sqrt(self.elements - self.non_finite)
            size = np.maximum(np.abs(self._columns[_WORST + 1]), large)
            gap = np.fmax(self._rel_l2(), self.max_abs / size)
        return np.where(self.unmatched, math.nan, np.where(self.differing, gap, 0.0))

    def worst(self) -> tuple[list[Index], list[Number], list[Number]]:
        """The index and both values of each largest gap. They mean nothing where there is none."""
        positions, *values = self._columns[_WORST : _WORST + 3]
        at = positions.clip(0).astype(np.int64).tolist()
        b, c = (
            shared(side.astype(kernel.number_type(dtype)))
            for side, dtype in zip(values, self._dtypes, strict=True)
        )
        return list(map(_index_at, at, repeat(self._shape))), b, c


def shared(column: Array) -> list[Any]:
    """One Python number for each distinct value, since the rows of all pairs are held."""
    seen: dict[float, float] = {}
    return [value and seen.setdefault(value, value) for value in column.tolist()]  # -0.0 stays


def _root(squares: Array) -> Array:
    return np.sqrt(np.maximum(squares, 0.0))
