"""Reading the elements of a stored tensor into memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, row_major
from parity_cli.numerics.dtypes import Array, item_bytes, storage
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.views import (
    DerivedSource,
    boxes_of_range,
    bytewise,
    crop,
    cut,
    is_plain,
    with_axis,
)

Read = Callable[[ByteSource, int, int], bytes | memoryview]

_LARGEST_READ = 32 << 20
_JOINED_BYTES = 1 << 20  # joining holds a tensor twice
# Skipping fewer bytes than this costs more than reading them.
_LOCAL_GAP, _REMOTE_GAP = 16 << 10, 1 << 20


def read_directly(source: ByteSource, offset: int, length: int) -> bytes | memoryview:
    return source.read(offset, length)


def load(tensor: StoredTensor, read: Read = read_directly) -> Array:
    """The stored elements, in row-major order. Raises EvidenceError."""
    pieces = bytewise(tensor).pieces if tensor.elements else ()
    if len(pieces) == 1 and is_plain(only := pieces[0]):
        content = read(only.source, only.offset, tensor.elements * item_bytes(tensor.dtype))
        return np.frombuffer(content, storage(tensor.dtype)).reshape(tensor.shape)
    if len(pieces) > 1 and _follow_in_order(pieces, tensor.shape):
        step = math.prod(tensor.shape[1:]) * item_bytes(tensor.dtype)
        if step * tensor.shape[0] <= _JOINED_BYTES:
            parts = [read(piece.source, piece.offset, piece.shape[0] * step) for piece in pieces]
            content = memoryview(bytearray().join(parts))
            return np.frombuffer(content, storage(tensor.dtype)).reshape(tensor.shape)
    loaded = np.empty(tensor.shape, storage(tensor.dtype))
    for piece in pieces:
        box = tuple(slice(at, at + n) for at, n in zip(piece.corner, piece.shape, strict=True))
        target = loaded[box] if box else loaded
        if target.size:
            _fill(target, replace(piece, corner=(0,) * target.ndim), read)
            _apply_flags(target, piece, tensor.dtype)
    return loaded


def _follow_in_order(pieces: Sequence[Piece], shape: Index) -> bool:
    """Whether each holds the next whole rows, as they are."""
    row, rest = 0, shape[1:]
    for piece in pieces if shape else ():
        if piece.corner[0] != row or piece.shape[1:] != rest or not is_plain(piece):
            return False
        row += piece.shape[0]
    return shape[:1] == (row,)


def _fill(target: Array, piece: Piece, read: Read) -> None:
    """One read where it wastes little; otherwise halves along the axis of the longest stride."""
    size, wasted = target.itemsize, piece.length - target.nbytes
    if wasted > 0:
        axis = max(range(target.ndim), key=lambda a: piece.strides[a] * (piece.shape[a] > 1))
        gap = _REMOTE_GAP if piece.source.concurrency > 1 else _LOCAL_GAP
        if target.size > 1 and (piece.length > _LARGEST_READ or wasted > gap * piece.shape[axis]):
            half = piece.shape[axis] // 2
            for start, part in zip((0, half), np.split(target, [half], axis), strict=True):
                cropped = crop(piece, with_axis(piece.corner, axis, start), part.shape, size)
                assert cropped is not None
                _fill(part, cropped, read)
            return
    content = read(piece.source, piece.offset, piece.length)
    dtype = target.dtype.newbyteorder(">") if piece.big_endian else target.dtype
    strides = [step * size * (n > 1) for step, n in zip(piece.strides, piece.shape, strict=True)]
    target[...] = np.ndarray(piece.shape, dtype, content, strides=strides)


def _apply_flags(target: Array, piece: Piece, dtype: str) -> None:
    if piece.conjugate and target.dtype.kind == "c":
        np.conjugate(target, out=target)
    if piece.negate and target.dtype.name == dtype:
        np.negative(target, out=target)
    elif piece.negate:
        target ^= 1 << (DTYPE_BITS[dtype] - 1)


@dataclass(frozen=True, eq=False)
class _RowMajorBytes(DerivedSource):
    """The bytes that a tensor would have if it were stored whole and in order."""

    tensor: StoredTensor

    def __str__(self) -> str:
        return str(self.tensor.pieces[0].source)

    @property
    def sequential(self) -> bool:
        return any(piece.source.sequential for piece in self.tensor.pieces)

    @property
    def concurrency(self) -> int:
        return self.tensor.pieces[0].source.concurrency

    def size(self) -> int:
        return self.tensor.elements * item_bytes(self.tensor.dtype)

    def read(self, offset: int, length: int) -> bytes:
        size = item_bytes(self.tensor.dtype)
        boxes = boxes_of_range(offset // size, (offset + length) // size, self.tensor.shape)
        return b"".join(load(cut(self.tensor, *box)).tobytes() for box in boxes)


def reshape(tensor: StoredTensor, shape: Index) -> StoredTensor:
    """A view of the same elements, in row-major order, under another shape of equal size."""
    tensor = bytewise(tensor)
    if not tensor.elements:
        return replace(tensor, shape=shape, pieces=())
    source, offset = tensor.pieces[0].source, tensor.pieces[0].offset
    if len(tensor.pieces) > 1 or not is_plain(tensor.pieces[0]):
        source, offset = _RowMajorBytes(tensor), 0
    piece = Piece(
        source=source,
        offset=offset,
        length=tensor.elements * item_bytes(tensor.dtype),
        corner=(0,) * len(shape),
        shape=shape,
        strides=row_major(shape),
    )
    return replace(tensor, shape=shape, pieces=(piece,))
