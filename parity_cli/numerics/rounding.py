"""Whether one tensor is the other, rounded to the type that it is stored in.

Errors are counted in half steps of the stored grid, so that rounding alone leaves them between -1
and 1, whatever the size of a block's values. Two limits are measured at once. The plain one
holds for a quantiser that treats all values alike. The weighted one holds for those that spend
their precision on some values (an importance matrix, GPTQ), and bounds blocks and rows as wholes.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.computed import Computed
from parity_cli.numerics.departures import departures
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.grids import Grid
from parity_cli.numerics.measurement import Index, Locate
from parity_cli.numerics.storage import Quantised, magnitudes_of, sources_in

_RMS = 1 / math.sqrt(3)  # of errors that are spread evenly over a step
_CHANCE = 7.0  # standard deviations: a large model has a billion blocks
_SLACK, _STRAYS = 1.15, 1.02  # times the grid's peak: the limit, and what tells of weighing
_MANY_ROWS, _FEW_ROWS = 16, 0.02
_CHUNK = 1 << 17


class Rounding(Struct, frozen=True):
    grid: Grid
    of_baseline: bool = False  # the baseline is the rounded side
    merge_precision: float = 0.0  # relative, of the arithmetic that merged or scaled a side
    fitted: bool = False  # the true side has factors that were estimated from the rounded one


class Stray(Struct, frozen=True, gc=False):
    """The place that is furthest beyond its limit, or closest to it."""

    ratio: float = 0.0
    part: str = "value"  # or the block, row, column or tensor that starts at `index`
    fault: str = "error"  # or "scale", "offset" or "order"
    index: Index = ()
    baseline: float = 0.0
    candidate: float = 0.0


def _furthest(*strays: Stray) -> Stray:
    return max(strays, key=lambda stray: stray.ratio)


class Rounded(Struct, frozen=True, gc=False):
    plain: Stray = Stray()
    weighted: Stray = Stray()
    rows: int = 0
    straying_rows: int = 0  # with a value that plain rounding would not have given
    # For a quantiser that chooses its scales freely but then rounds each value on its own.
    unexplained: Stray = Stray()
    unexplained_rows: int = 0

    @property
    def if_weighted(self) -> Stray:
        """A tensor whose rows nearly all show such a quantiser is held to it in the rest."""
        if self.rows < _MANY_ROWS or self.unexplained_rows > max(1, _FEW_ROWS * self.rows):
            return self.weighted
        return _furthest(self.weighted, self.unexplained)

    def merge(self, other: "Rounded") -> "Rounded":
        return Rounded(
            _furthest(self.plain, other.plain),
            _furthest(self.weighted, other.weighted),
            self.rows + other.rows,
            self.straying_rows + other.straying_rows,
            _furthest(self.unexplained, other.unexplained),
            self.unexplained_rows + other.unexplained_rows,
        )


class _Sums(NamedTuple):
    """Over groups of elements, with e the error and v the true value, both in half steps."""

    elements: Array
    ee: Array
    ev: Array
    vv: Array

    @property
    def size(self) -> Array:
        return np.asarray(np.sqrt(self.vv))

    @property
    def along(self) -> Array:
        """The part of the error that a wrong scale would give."""
        return np.asarray(self.ev / np.maximum(self.size, 1e-20))

    @property
    def across(self) -> Array:
        """The squared rest of it."""
        return np.asarray(np.maximum(self.ee - self.along**2, 0))

    @property
    def coarseness(self) -> Array:
        """The relative error that rounding should leave."""
        return np.asarray(np.minimum(_RMS * np.sqrt(self.elements) / (self.size + 1e-20), 1))

    def stretch(self, free: Array | float, clip: float, shrink: float, grow: float) -> Array:
        """`along` over its limit. A least-squares scale shrinks by the squared relative error."""
        coarse = self.coarseness
        less = np.minimum(shrink + 0.4 * coarse + 2 * coarse**2, 0.92) * self.size + clip
        more = (grow + 0.3 * coarse) * self.size
        return np.asarray(abs(self.along) / (free + np.where(self.along < 0, less, more)))


def measure_rounding(
    rounding: Rounding,
    tensors: tuple[StoredTensor, StoredTensor],
    values: tuple[Array, Array],
    locate: Locate,
) -> Rounded:
    """Of one tile: the baseline and the candidate, whose last axis holds whole rows."""
    grid, shape = rounding.grid, values[0].shape or (1,)
    merged = sum(magnitudes_of(tensor, Computed) for tensor in tensors) * rounding.merge_precision
    stored = tensors[not rounding.of_baseline]
    reach = magnitudes_of(stored, Quantised)
    arrays = [np.broadcast_to(a, shape).reshape(-1, shape[-1]) for a in (*values, reach, merged)]
    columns = np.arange(shape[-1])
    for source in islice(sources_in(stored, Quantised), 1):
        if (order := source.column_order()) is not None and len(order) == len(columns):
            columns, arrays = order, [array.take(order, axis=1) for array in arrays]
    step, total = max(_CHUNK // shape[-1], 1), Rounded()
    whole, by_column = np.zeros(5), np.zeros((3, 1, shape[-1] * grid.by_column))

    may_round_alone = grid.half and not (grid.lattice or rounding.fitted)

    def stray(ratios: Array, part: str, fault: str, first: int, length: int) -> Stray:
        row, column = np.unravel_index(int(ratios.argmax()), ratios.shape)
        at = first + int(row), int(column) * length
        b, c = float(arrays[0][at]), float(arrays[1][at])
        index = locate(at[0] * shape[-1] + int(columns[at[1]]))
        return Stray(float(ratios.max()), part, fault, index, b, c)

    with np.errstate(all="ignore"):
        for first in range(0, len(arrays[0]), step):
            errors, true = _in_half_steps(rounding, *(a[first : first + step] for a in arrays))
            peaks = abs(errors) / (grid.peak * (_SLACK if grid.half else 1.001))
            plain = [stray(peaks, "value", "error", first, 1)]
            weighted = plain
            if grid.half:
                blocks = _block_sums(errors, true, grid.block)
                weighted = [
                    stray(ratios, part, fault, first, grid.block)
                    for ratios, part, fault in _weighted_ratios(blocks, grid)
                ]
                whole += [*(sums.sum() for sums in blocks), errors.sum()]
                if grid.by_column:
                    products = errors * errors, errors * true, true * true
                    by_column += [product.sum(axis=0, keepdims=True) for product in products]
                if grid.peak > 1:
                    ratios = blocks.stretch(_CHANCE * _RMS, grid.peak, 0.0, 0.0)
                    plain += [stray(ratios, "block", "scale", first, grid.block), *weighted]
            straying = int((peaks.max(axis=1) > _STRAYS / _SLACK).sum())
            part = Rounded(_furthest(*plain), _furthest(*weighted), len(errors), straying)
            total = total.merge(part)
            if may_round_alone and (grid.weighted or straying * grid.may_not_say):
                b, c, reaches = (np.asarray(a[first : first + step], "f4") for a in arrays[:3])
                exact, rounded = (c, b) if rounding.of_baseline else (b, c)
                signs = list(departures(grid, exact, rounded, reaches, errors))
                rows = np.any([sign.ratios.max(axis=1) > sign.shows for sign in signs], axis=0)
                found = _furthest(*(stray(s.ratios, s.part, s.fault, first, s.span) for s in signs))
                total = total.merge(Rounded(unexplained=found, unexplained_rows=int(rows.sum())))
        if grid.half and total.rows >= _MANY_ROWS:
            ratio, fault = max(_whole_ratios(whole, grid))
            found = stray(np.full((1, 1), ratio), "tensor", fault, 0, 1)
            total = total.merge(Rounded(found if grid.peak > 1 else Stray(), found))
        if grid.by_column:
            sums = _Sums(np.array(total.rows), *by_column)
            ratios = sums.stretch(_CHANCE * grid.spread * _RMS, grid.clip, 0.2, 0.1)
            total = total.merge(Rounded(weighted=stray(ratios, "column", "scale", 0, 1)))
    return total


def _in_half_steps(
    rounding: Rounding, baseline: Array, candidate: Array, reach: Array, merged: Array
) -> tuple[Array, Array]:
    """The errors and the true values. What is not finite is another check's to report."""
    grid = rounding.grid
    true, stored = (candidate, baseline) if rounding.of_baseline else (baseline, candidate)
    true = true.astype(np.result_type(true, stored, np.float32))
    width = grid.half * reach + grid.relative * abs(true) + merged + max(grid.floor, 1e-37)
    if grid.lopsided:
        width = np.where((abs(stored) > 0.85 * reach) & (abs(true) > abs(stored)), 2 * width, width)
    errors, true = (stored - true) / width, true / width
    for array in (errors, true):
        array.clip(-1e15, 1e15, out=array)  # so that float32 holds their squares
        array[np.isnan(array)] = 0
    return errors, true


def _block_sums(errors: Array, true: Array, block: int) -> _Sums:
    rows, length = errors.shape
    sizes = np.minimum(block, length - np.arange(0, length, block))
    e, v = (
        (np.pad(a, ((0, 0), (0, -length % block))) if length % block else a).reshape(
            rows, -1, block
        )
        for a in (errors, true)
    )
    products = (np.einsum("rbi,rbi->rb", *two).astype(float) for two in ((e, e), (e, v), (v, v)))
    return _Sums(np.broadcast_to(sizes, e.shape[:2]), *products)


def _weighted_ratios(blocks: _Sums, grid: Grid) -> Iterator[tuple[Array, str, str]]:
    typical = grid.spread * _RMS
    # A block that its quantiser shrank has a short reach, which magnifies its errors.
    shrunk = np.clip(1 + blocks.along / np.maximum(blocks.size, 1e-20), 0.2, 1) if grid.refit else 1
    across = np.sqrt(blocks.across) * shrunk
    # The further a quantiser moves values on the whole, the more its blocks and rows vary.
    of_block, of_row = max(2.2, 1.2 * grid.spread), max(1.4, 0.7 * grid.spread)
    yield across / (of_block * typical * np.sqrt(blocks.elements) + grid.clip), "block", "error"
    free = _CHANCE * np.clip(across / np.sqrt(blocks.elements), _RMS, 1.5 * typical)
    shrink, grow = (0.85, 0.5) if grid.refit else (0.0, 0.0)
    yield blocks.stretch(free, grid.clip, shrink, grow), "block", "scale"

    rows = _Sums(*(sums.sum(axis=1, keepdims=True) for sums in blocks))
    across = np.sqrt((across**2).sum(axis=1, keepdims=True))
    yield across / (of_row * typical * np.sqrt(rows.elements) + grid.clip), "row", "error"
    shrink, grow = (0.15, 0.05) if grid.refit else (0.0, 0.0)
    yield rows.stretch(_CHANCE * typical, grid.clip, shrink, grow), "row", "scale"


def _whole_ratios(totals: Array, grid: Grid) -> Iterator[tuple[float, str]]:
    sums, typical = _Sums(*totals[:4]), grid.spread * _RMS
    root = math.sqrt(sums.elements)
    yield math.sqrt(sums.ee) / (typical * root + _CHANCE), "error"
    yield float(sums.stretch(_CHANCE * typical, grid.clip, 0.0, 0.0)), "scale"
    yield abs(float(totals[4])) / root / (0.4 * root + _CHANCE * typical), "offset"
