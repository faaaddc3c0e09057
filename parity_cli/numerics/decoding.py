"""Tensors whose values are computed as they are read: dequantised, merged or subtracted."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import Piece, StoredTensor, row_major
from parity_cli.numerics.dtypes import Array, decode, item_bytes
from parity_cli.numerics.loading import load
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.views import DerivedSource, narrow


class DecodedSource(DerivedSource):
    """The row-major bytes of a tensor, which is decoded in whole rows.

    A row is the least that decodes by itself, such as one block. Subclasses must pickle.
    """

    dtype = "float32"

    @property
    @abstractmethod
    def inputs(self) -> Sequence[ByteSource]:
        """What is read to decode. The first gives the name for messages."""

    @property
    @abstractmethod
    def extent(self) -> tuple[int, int]:
        """The number of rows, and the elements in each."""

    @abstractmethod
    def rows(self, start: int, stop: int) -> Array:
        """The values of those rows, in any shape."""

    @property
    def chunk(self) -> int:
        """Elements to decode at once. Decoding makes several temporary arrays of this size."""
        return 1 << 18

    def __str__(self) -> str:
        return str(self.inputs[0])

    @property
    def sequential(self) -> bool:
        return any(source.sequential for source in self.inputs)

    @property
    def concurrency(self) -> int:
        return max(source.concurrency for source in self.inputs)

    def size(self) -> int:
        return self.extent[0] * self.extent[1] * item_bytes(self.dtype)

    def read(self, offset: int, length: int) -> memoryview:
        if not length:
            return memoryview(b"")
        width = self.extent[1]
        row_bytes = width * item_bytes(self.dtype)
        first, last = offset // row_bytes, -(-(offset + length) // row_bytes)
        # A request costs more than memory does.
        step = last - first if self.concurrency > 1 else max(1, self.chunk // width)
        values = np.empty((last - first, width), self.dtype)
        with np.errstate(all="ignore"):  # what is not finite is the comparison's to report
            for start in range(first, last, step):
                decoded = self.rows(start, min(start + step, last))
                values[start - first :][:step] = decoded.reshape(-1, width)
        return values.reshape(-1).view(np.uint8)[offset - first * row_bytes :][:length].data

    def as_tensor(self, shape: Index) -> StoredTensor:
        corner, strides = (0,) * len(shape), row_major(shape)
        piece = Piece(
            source=self, offset=0, length=self.size(), corner=corner, shape=shape, strides=strides
        )
        return StoredTensor(dtype=self.dtype, shape=shape, pieces=(piece,))


def sources_of(*tensors: StoredTensor | None) -> list[ByteSource]:
    return [piece.source for tensor in tensors if tensor for piece in tensor.pieces]


def values_of(tensor: StoredTensor, start: int = 0, stop: int | None = None) -> Array:
    """The whole tensor, or a range of its first axis, in a dtype that NumPy computes in."""
    part = tensor if stop is None else narrow(tensor, 0, start, stop - start)
    return decode(load(part), tensor.dtype)
