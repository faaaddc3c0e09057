"""Cutting a pair of tensors into tiles: the same box of both, small enough to hold at once.

Tiles follow the order of the bytes, so each shard's part of a tile is one range, and two
shardings compare without reading anything twice. They never depend on the number of workers.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.dtypes import item_bytes
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.request import Request
from parity_cli.numerics.rows import ROW_METRICS
from parity_cli.numerics.views import bytewise, cut, permute, unravel

TILE_BYTES = 8 << 20
# Where both sides are slow to seek in and their orders differ, fewer tiles mean fewer re-reads.
_CROSSED_TILE_BYTES = 64 << 20
_FEW_PIECES = 16


class Tile(Struct, frozen=True, gc=False):
    """Views of one box, with the axes in reading order."""

    number: int  # of the request
    part: Request
    corner: Index = ()  # in reading order; empty where the tile is the whole pair, as it is
    axes: Index = ()

    @property
    def bytes(self) -> int:
        return request_bytes(self.part)

    def locate(self, position: int) -> Index:
        """From a position in the flat tile to an index of the whole tensor."""
        inside = unravel(position, self.part.baseline.shape)
        if not self.axes:
            return inside
        by_axis = sorted(zip(self.axes, self.corner, inside, strict=True))
        return tuple(start + at for _, start, at in by_axis)


def request_bytes(request: Request) -> int:
    sizes = item_bytes(request.baseline.dtype) + item_bytes(request.candidate.dtype)
    return request.baseline.elements * sizes


def is_remote(source: ByteSource) -> bool:
    return source.concurrency > 1


def is_sequential(tensor: StoredTensor) -> bool:
    return any(piece.source.sequential for piece in tensor.pieces)


def _seek_cost(tensor: StoredTensor) -> int:
    return 2 if is_sequential(tensor) else any(is_remote(piece.source) for piece in tensor.pieces)


def _stored_order(tensor: StoredTensor) -> Index:
    """The axes, from the longest stride to the shortest."""
    piece = max(tensor.pieces, key=lambda piece: math.prod(piece.shape))
    moving = [axis for axis, size in enumerate(piece.shape) if size > 1 and piece.strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -piece.strides[axis]))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(piece.shape)))


def _tile_shape(shape: Index, elements: int, fixed: dict[int, int]) -> Index:
    """The largest box of that many elements, filled from the last axis. `fixed` sets minima."""
    sizes = [fixed.get(axis, 1) for axis in range(len(shape))]
    for axis in reversed(range(len(shape))):
        others = math.prod(sizes) // sizes[axis]
        sizes[axis] = max(sizes[axis], min(shape[axis], elements // others))
    return tuple(sizes)


def _plan(request: Request, elements: int, whole_rows: bool) -> tuple[Index, Index]:
    """The reading order of the axes, and the shape of a tile in that order."""
    leader, follower = sorted((request.baseline, request.candidate), key=_seek_cost, reverse=True)
    axes, other = _stored_order(leader), _stored_order(follower)
    last = len(axes) - 1
    if whole_rows:
        row_axis = request.axis % len(axes)
        axes = (*(axis for axis in axes if axis != row_axis), row_axis)
    shape = tuple(leader.shape[axis] for axis in axes)
    fixed = {last: shape[last]} if whole_rows else {}
    if other != axes and not whole_rows:
        if _seek_cost(follower):
            elements *= _CROSSED_TILE_BYTES // TILE_BYTES
        elif not _seek_cost(leader):  # square tiles give both sides long runs
            fixed[axes.index(other[-1])] = min(leader.shape[other[-1]], math.isqrt(elements))
    return axes, _tile_shape(shape, elements, fixed)


def _cutter(tensor: StoredTensor, axes: Index) -> Callable[[Index, Index], StoredTensor]:
    tensor = permute(bytewise(tensor), axes)
    if len(tensor.pieces) <= _FEW_PIECES:
        return lambda corner, shape: cut(tensor, corner, shape)
    starts = np.array([piece.corner for piece in tensor.pieces])
    ends = starts + np.array([piece.shape for piece in tensor.pieces])

    def cut_near(corner: Index, shape: Index) -> StoredTensor:
        near = np.flatnonzero(((ends > corner) & (starts < np.add(corner, shape))).all(axis=1))
        pieces = tuple(tensor.pieces[at] for at in near)
        return cut(replace(tensor, pieces=pieces), corner, shape)

    return cut_near


def tiles(number: int, request: Request) -> Iterator[Tile]:
    baseline, candidate, mask = request.baseline, request.candidate, request.mask
    if not (total := baseline.elements):
        return
    elements = TILE_BYTES // max(item_bytes(baseline.dtype), item_bytes(candidate.dtype)) or 1
    whole_rows = bool(request.ratios) and any(name in ROW_METRICS for name in request.ratios)
    whole_rows |= request.rounding is not None
    if request.rounding or request.base:
        elements = elements // 4 or 1  # they hold several more arrays
    if not baseline.shape or (total <= elements and not whole_rows):
        yield Tile(number, request)
        return
    axes, sizes = _plan(request, elements, whole_rows)
    shape = [baseline.shape[axis] for axis in axes]
    cut_baseline, cut_candidate = _cutter(baseline, axes), _cutter(candidate, axes)
    cut_mask = mask and _cutter(mask, axes)
    cut_base = request.base and _cutter(request.base, axes)
    for corner in itertools.product(*map(range, [0] * len(shape), shape, sizes)):
        box = tuple(min(size, end - at) for size, end, at in zip(sizes, shape, corner, strict=True))
        part = replace(
            request,
            baseline=cut_baseline(corner, box),
            candidate=cut_candidate(corner, box),
            mask=cut_mask(corner, box) if cut_mask else None,
            base=cut_base(corner, box) if cut_base else None,
        )
        yield Tile(number, part, corner, axes)
