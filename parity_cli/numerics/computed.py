"""Weights that follow from others: with a low-rank update added, or with their channels scaled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.decoding import sources_of, values_of
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.storage import Inexact


class Computed(Inexact):
    """Its magnitudes sum those of the terms that another program may have rounded."""


@dataclass(frozen=True, eq=False)
class Merged(Computed):
    """`base + scale * left @ right`, of matrices."""

    base: StoredTensor
    left: StoredTensor
    right: StoredTensor
    scale: float

    @property
    def inputs(self) -> Sequence[ByteSource]:
        return sources_of(self.left, self.right, self.base)

    @property
    def extent(self) -> tuple[int, int]:
        return self.base.shape[0], self.base.shape[1]

    def _terms(self, start: int, stop: int, dtype: str) -> list[Array]:
        base, left = (values_of(tensor, start, stop) for tensor in (self.base, self.left))
        return [term.astype(dtype) for term in (base, left, values_of(self.right))]

    def rows(self, start: int, stop: int) -> Array:
        base, left, right = self._terms(start, stop, "float64")
        return np.asarray(base + (self.scale * left) @ right)

    def magnitudes(self, start: int, stop: int) -> Array:
        """A merge may round the base, both factors, their product and its multiple."""
        base, left, right = self._terms(start, stop, "float32")
        terms = np.sqrt(np.square(left) @ np.square(right))
        return np.asarray(abs(base) + abs(self.scale) * (2 * abs(left @ right) + 6 * terms))


@dataclass(frozen=True, eq=False)
class Rescaled(Computed):
    """A matrix with a factor on each row and on each column."""

    matrix: StoredTensor
    by_row: Array
    by_column: Array
    fitted: bool = False  # some factors are estimates

    @property
    def inputs(self) -> Sequence[ByteSource]:
        return sources_of(self.matrix)

    @property
    def extent(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def rows(self, start: int, stop: int) -> Array:
        factors = self.by_row[start:stop, None] * self.by_column
        return np.asarray(values_of(self.matrix, start, stop) * factors)

    def magnitudes(self, start: int, stop: int) -> Array:
        """Both factors and both products may be rounded."""
        return np.asarray(4 * abs(self.rows(start, stop)))
