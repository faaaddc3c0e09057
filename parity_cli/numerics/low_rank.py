"""A weight with a low-rank update added to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.decoding import sources_of, values_of
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.storage import Inexact


@dataclass(frozen=True, eq=False)
class Merged(Inexact):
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
