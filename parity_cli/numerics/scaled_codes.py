"""Matrices that are stored as small codes, with a scale and a zero for each block of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.decoding import sources_of, values_of
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.grids import Grid, largest_code, scaled_grid
from parity_cli.numerics.storage import Quantised

_LONGEST_BLOCK = 256


class Codes(Struct, frozen=True):
    """A matrix of numbers: as it is stored, or packed into int32 words, low bits first."""

    stored: StoredTensor
    bits: int = 0  # 0: not packed
    axis: int = 1  # along which they are packed
    order: tuple[int, ...] = ()  # where in its word each of a word's numbers lies
    wrap: int = 0  # added to each, within its bits
    offset: int = 0  # added after that

    def rows(self, start: int, stop: int) -> Array:
        """Packed rows may end in padding."""
        if not self.bits:
            return values_of(self.stored, start, stop).astype(np.float32)
        if self.axis == 1:
            return self._unpacked(values_of(self.stored, start, stop))
        first, last = start // 32 * self.bits, -(-stop * self.bits // 32)
        words = values_of(self.stored, first, last)
        return self._unpacked(words.T).T[start % 32 :][: stop - start]

    def _unpacked(self, words: Array) -> Array:
        octets, mask = np.ascontiguousarray(words, "<i4").view(np.uint8), (1 << self.bits) - 1
        if 8 % self.bits:
            bits = np.unpackbits(octets, axis=1, bitorder="little")
            bits = bits[:, : bits.shape[1] // self.bits * self.bits]
            codes = np.packbits(bits.reshape(len(words), -1, self.bits), axis=2, bitorder="little")
        else:
            codes = np.stack([octets >> shift for shift in range(0, 8, self.bits)], axis=2)
        if self.order:
            codes = codes.reshape(len(words), -1, len(self.order))[..., self.order]
        numbers = (codes.reshape(len(words), -1) + np.uint8(self.wrap)) & np.uint8(mask)
        return np.asarray(numbers + np.float32(self.offset), np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledCodes(Quantised):
    """`(codes - zeros) * scales`, where a scale and a zero hold for a box of `block`."""

    shape: tuple[int, int]
    code_type: str  # such as "int4"
    codes: Codes
    scales: StoredTensor
    block: tuple[int, int]
    zeros: Codes | None = None
    groups: StoredTensor | None = None  # the block of each column, where they are not in order
    weighted: bool = False

    @property
    def chunk(self) -> int:
        return 1 << 21  # codes that are stored transposed are slow to read in few rows

    @property
    def kind(self) -> str:
        return self.grid.name

    @property
    def grid(self) -> Grid:
        block = self.block[1] if 1 < self.block[1] < _LONGEST_BLOCK else _LONGEST_BLOCK
        return scaled_grid(self.code_type, self.scales.dtype, block, self.weighted)

    @property
    def inputs(self) -> Sequence[ByteSource]:
        return sources_of(self.codes.stored, self.scales)

    @property
    def extent(self) -> tuple[int, int]:
        return self.shape

    def _columns(self) -> Array:
        return values_of(self.groups) if self.groups else np.arange(self.shape[1]) // self.block[1]

    def column_order(self) -> Array | None:
        return np.argsort(self._columns(), kind="stable") if self.groups else None

    def _bands(self, start: int, stop: int) -> tuple[int, int]:
        return start // self.block[0], -(-stop // self.block[0])

    def _spread(self, blocks: Array, start: int, stop: int) -> Array:
        """From a figure for each block of the bands, to one for each element of the rows."""
        rows = np.arange(start, stop) // self.block[0] - start // self.block[0]
        return np.asarray(blocks[rows].take(self._columns(), axis=1), np.float32)

    def rows(self, start: int, stop: int) -> Array:
        codes, bands = self.codes.rows(start, stop)[:, : self.shape[1]], self._bands(start, stop)
        if self.zeros:
            codes = codes - self._spread(self.zeros.rows(*bands), start, stop)
        return np.asarray(codes * self._spread(values_of(self.scales, *bands), start, stop))

    def _row_peaks(self, start: int, stop: int) -> Array:
        """The largest magnitude in each row's part of each block."""
        columns = self._columns()
        order = np.argsort(columns, kind="stable")
        present, starts = np.unique(columns[order], return_index=True)
        peaks = np.zeros((stop - start, self.scales.shape[1]), np.float32)
        sizes = abs(self.rows(start, stop)).take(order, axis=1)
        peaks[:, present] = np.fmax.reduceat(sizes, starts, axis=1)
        return peaks

    @cached_property
    def _block_peaks(self) -> Array:
        peaks = np.zeros(self.scales.shape, np.float32)
        height, step = self.shape[0], max(self.chunk // self.shape[1], 1)
        for start in range(0, height, step):
            rows = np.arange(start, min(start + step, height))
            np.fmax.at(peaks, rows // self.block[0], self._row_peaks(start, start + len(rows)))
        return peaks

    def magnitudes(self, start: int, stop: int) -> Array:
        """A scale that is far too coarse for its values does not widen the limit."""
        first, last = self._bands(start, stop)
        tall = self.block[0] > 1
        peaks = self._block_peaks[first:last] if tall else self._row_peaks(start, stop)
        scales = abs(values_of(self.scales, first, last).astype(np.float32))
        headroom = 1.5 if self.code_type.startswith("int") else 32.0
        reach = np.minimum(scales * largest_code(self.code_type), headroom * peaks)
        return self._spread(reach, start, stop)
