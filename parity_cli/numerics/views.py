"""Views of stored tensors: new descriptions of the same bytes. Nothing is read here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, row_major, span
from parity_cli.numerics.dtypes import item_bytes
from parity_cli.numerics.measurement import Index

Box = tuple[Index, Index]  # corner, shape


class DerivedSource(ByteSource):
    """Bytes computed from other sources. They hold at least a whole byte for each element."""


@dataclass(frozen=True)
class _Unpacked(DerivedSource):
    """One byte for each 4-bit value, so that a view can start at any of them."""

    packed: ByteSource

    def __str__(self) -> str:
        return str(self.packed)

    @property
    def sequential(self) -> bool:
        return self.packed.sequential

    @property
    def concurrency(self) -> int:
        return self.packed.concurrency

    def size(self) -> int:
        return 2 * self.packed.size()

    def read(self, offset: int, length: int) -> memoryview:
        start, end = offset // 2, (offset + length + 1) // 2
        pairs = np.frombuffer(self.packed.read(start, end - start), np.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)
        return codes[offset % 2 :][:length].data


def bytewise(tensor: StoredTensor) -> StoredTensor:
    """The same tensor, with each element starting on a byte."""
    if DTYPE_BITS[tensor.dtype] >= 8:
        return tensor
    pieces = tuple(
        piece
        if isinstance(piece.source, DerivedSource)
        else replace(
            piece,
            source=_Unpacked(piece.source),
            offset=2 * piece.offset,
            length=span(piece.shape, piece.strides),
        )
        for piece in tensor.pieces
    )
    return replace(tensor, pieces=pieces)


def is_plain(piece: Piece) -> bool:
    """Whether the piece's bytes are its values as they are, in row-major order."""
    if piece.big_endian or piece.conjugate or piece.negate:
        return False
    if piece.strides == row_major(piece.shape):
        return True
    expected = 1
    for size, stride in zip(reversed(piece.shape), reversed(piece.strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def unravel(position: int, shape: Sequence[int]) -> Index:
    index: Index = ()
    for size in reversed(shape):
        index = (position % size, *index)
        position //= size
    return index


def crop(piece: Piece, corner: Index, shape: Index, size: int) -> Piece | None:
    """The part of a piece inside a box, placed relative to it. `size` is an element's."""
    new_corner, new_shape, skipped = [], [], 0
    for axis, stride in enumerate(piece.strides):
        low = max(corner[axis], piece.corner[axis])
        high = min(corner[axis] + shape[axis], piece.corner[axis] + piece.shape[axis])
        if high <= low:
            return None
        new_corner.append(low - corner[axis])
        new_shape.append(high - low)
        skipped += (low - piece.corner[axis]) * stride
    return replace(
        piece,
        offset=piece.offset + skipped * size,
        length=span(new_shape, piece.strides) * size,
        corner=tuple(new_corner),
        shape=tuple(new_shape),
    )


def cut(tensor: StoredTensor, corner: Index, shape: Index) -> StoredTensor:
    """The box of that shape at `corner`."""
    tensor = bytewise(tensor)
    if shape == tensor.shape:
        return tensor
    size = item_bytes(tensor.dtype)
    cropped = (crop(piece, corner, shape, size) for piece in tensor.pieces)
    return replace(tensor, shape=shape, pieces=tuple(filter(None, cropped)))


def with_axis(index: Index, axis: int, value: int) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])


def narrow(tensor: StoredTensor, axis: int, start: int, length: int) -> StoredTensor:
    corner = with_axis((0,) * len(tensor.shape), axis, start)
    return cut(tensor, corner, with_axis(tensor.shape, axis, length))


def permute(tensor: StoredTensor, axes: Sequence[int]) -> StoredTensor:
    def moved(index: Index) -> Index:
        return tuple(index[axis] for axis in axes)

    pieces = tuple(
        replace(p, corner=moved(p.corner), shape=moved(p.shape), strides=moved(p.strides))
        for p in tensor.pieces
    )
    return replace(tensor, shape=moved(tensor.shape), pieces=pieces)


def concatenate(tensors: Sequence[StoredTensor], axis: int) -> StoredTensor:
    """The tensors must have one dtype, and the same sizes along the other axes."""
    pieces: list[Piece] = []
    start = 0
    for tensor in tensors:
        pieces += (
            replace(piece, corner=with_axis(piece.corner, axis, piece.corner[axis] + start))
            for piece in tensor.pieces
        )
        start += tensor.shape[axis]
    shape = with_axis(tensors[0].shape, axis, start)
    return replace(tensors[0], shape=shape, pieces=tuple(pieces))


def broadcast(tensor: StoredTensor, shape: Index) -> StoredTensor:
    """By NumPy's rule. Raises ValueError where it does not apply."""
    if np.broadcast_shapes(tensor.shape, shape) != shape:
        raise ValueError(f"{list(tensor.shape)} does not broadcast to {list(shape)}")
    added = len(shape) - len(tensor.shape)
    repeats = [size == 1 for size in (1,) * added + tensor.shape]

    def widened(index: Index, instead: Index) -> Index:
        axes = zip(repeats, instead, (0,) * added + index, strict=True)
        return tuple(new if repeated else old for repeated, new, old in axes)

    zeros = (0,) * len(shape)
    pieces = tuple(
        replace(
            piece,
            corner=widened(piece.corner, zeros),
            shape=widened(piece.shape, shape),
            strides=widened(piece.strides, zeros),
        )
        for piece in tensor.pieces
    )
    return replace(tensor, shape=shape, pieces=pieces)


def boxes_of_range(start: int, end: int, shape: Index) -> Iterator[Box]:
    """The boxes that hold the row-major positions from `start` up to `end`, in that order."""
    if not shape:
        yield (), ()
        return
    strides = row_major(shape)
    while start < end:
        corner = unravel(start, shape)
        axis = next(a for a, step in enumerate(strides) if not start % step and start + step <= end)
        length = min(shape[axis] - corner[axis], (end - start) // strides[axis])
        box = (*(1,) * axis, length, *shape[axis + 1 :])
        yield corner, box
        start += math.prod(box)
