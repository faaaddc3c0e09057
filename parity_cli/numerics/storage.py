"""What a decoded tensor knows of its own precision, through any view of it."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import Piece, StoredTensor
from parity_cli.numerics.decoding import DecodedSource
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.grids import Grid
from parity_cli.numerics.loading import load
from parity_cli.numerics.views import DerivedSource


class Inexact(DecodedSource):
    """Values whose rounding error is in proportion to a magnitude other than their own."""

    @abstractmethod
    def magnitudes(self, start: int, stop: int) -> Array:
        """That magnitude, for each element of those rows."""


class Quantised(Inexact):
    """Its magnitudes are the reach of each element's block."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """The name of the stored type."""

    @property
    @abstractmethod
    def grid(self) -> Grid | None: ...

    def column_order(self) -> Array | None:
        """The order that makes neighbours of each block's columns, where they are scattered."""
        return None


def _wrapped(source: ByteSource) -> StoredTensor | None:
    """The tensor whose elements a source only puts in another order."""
    is_view = isinstance(source, DerivedSource) and not isinstance(source, DecodedSource)
    return getattr(source, "tensor", None) if is_view else None


def sources_in(tensor: StoredTensor, kind: Any) -> Iterator[Any]:
    for piece in tensor.pieces:
        if isinstance(piece.source, kind):
            yield piece.source
        elif inner := _wrapped(piece.source):
            yield from sources_in(inner, kind)


def stored_type(tensor: StoredTensor) -> str:
    if tensor.dtype != DecodedSource.dtype:
        return tensor.dtype
    kinds = dict.fromkeys(source.kind for source in sources_in(tensor, Quantised))
    return " and ".join(kinds) or tensor.dtype


@dataclass(frozen=True, eq=False)
class _Magnitudes(DecodedSource):
    of: Inexact

    @property
    def chunk(self) -> int:
        return self.of.chunk

    @property
    def inputs(self) -> Sequence[ByteSource]:
        return self.of.inputs

    @property
    def extent(self) -> tuple[int, int]:
        return self.of.extent

    def rows(self, start: int, stop: int) -> Array:
        return self.of.magnitudes(start, stop)


@dataclass(frozen=True)
class _Zeros(DerivedSource):
    length: int

    def __str__(self) -> str:
        return "zeros"

    def size(self) -> int:
        return self.length

    def read(self, offset: int, length: int) -> bytes:
        return bytes(length)


def _parallel(tensor: StoredTensor, kind: Any) -> StoredTensor:
    def beside(piece: Piece) -> Piece:
        source: Any = piece.source
        if isinstance(source, kind):
            return replace(piece, source=_Magnitudes(source))
        if inner := _wrapped(source):
            return replace(piece, source=dataclasses.replace(source, tensor=_parallel(inner, kind)))
        return replace(piece, source=_Zeros(piece.offset + piece.length))

    return replace(tensor, pieces=tuple(map(beside, tensor.pieces)))


def magnitudes_of(tensor: StoredTensor, kind: Any) -> Array:
    """Those of the sources of that kind, in the tensor's own arrangement; zero elsewhere."""
    if not any(sources_in(tensor, kind)):
        return np.zeros((), np.float32)
    return load(_parallel(tensor, kind))
