"""Where the part of a tensor that one rank holds lies in the whole."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Spans = tuple[range, ...]  # the positions held on one axis, in the order in which they are held
Indices = NDArray[np.int64]


def joined(spans: Iterable[range]) -> Spans:
    """Without empty spans, and with neighbours as one."""
    found: list[range] = []
    for span in filter(None, spans):
        if found and found[-1].stop == span.start:
            span = range(found.pop().start, span.stop)
        found.append(span)
    return tuple(found)


def taken(spans: Spans, places: Iterable[range]) -> Spans:
    """The positions at those places among `spans`."""

    def pieces(place: range) -> Iterator[range]:
        passed = 0
        for span in spans:
            yield span[max(place.start - passed, 0) : max(place.stop - passed, 0)]
            passed += len(span)

    return joined(piece for place in places for piece in pieces(place))


def chunk(span: range, position: int, count: int) -> range:
    """As `torch.chunk` cuts: the last ones may be short or empty."""
    size = -(-len(span) // count)
    return span[position * size : (position + 1) * size]


def _positions(spans: Spans, step: int = 1) -> Indices:
    parts = [np.arange(span.start, span.stop, step, dtype=np.int64) for span in spans]
    return np.concatenate(parts or [np.zeros(0, np.int64)])


class Region(NamedTuple):
    """A block with some positions of each axis, or a stretch of one. Replicas have equal ones."""

    whole: tuple[int, ...]
    spans: tuple[Spans, ...]
    flat: range | None = None  # of the block's elements in row-major order, if not all are held

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the block."""
        return tuple(sum(map(len, spans)) for spans in self.spans)

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.flat is None else len(self.flat)

    @property
    def is_whole(self) -> bool:
        return self == all_of(self.whole)

    def with_axis(self, axis: int, size: int, spans: Spans) -> "Region":
        whole, held = list(self.whole), list(self.spans)
        whole[axis], held[axis] = size, spans
        return Region(tuple(whole), tuple(held))

    def cut(self, axis: int, position: int, count: int, *, packed: int = 1) -> "Region":
        """One of `count` shards. Each of `packed` tensors that lie side by side is cut alone."""
        held = range(self.shape[axis])
        places = (chunk(chunk(held, index, packed), position, count) for index in range(packed))
        return self.with_axis(axis, self.whole[axis], taken(self.spans[axis], places))

    def stretch(self, start: int, stop: int) -> "Region":
        """Those elements of the flattened block, as far as it has them."""
        everything = range(math.prod(self.shape))
        flat = everything[max(start, 0) : max(stop, 0)]
        return self._replace(flat=None if flat == everything else flat)

    def runs(self) -> list[tuple[slice, Indices]]:
        """Stretches of the held elements. Each consists of equally long unbroken runs, and comes
        with the flat index in the whole of each run's first element."""
        if not self.size:
            return []
        starts = starts_of(self._replace(flat=None))
        if self.flat is None:
            return [(slice(None), starts)]
        length, first, end = math.prod(self.shape) // len(starts), self.flat.start, self.flat.stop
        inner = min(-(-first // length) * length, end)
        edges = [first, inner, max(end // length * length, inner), end]
        return [
            (slice(a - first, b - first), starts[a // length : -(-b // length)] + a % length)
            for a, b in pairwise(edges)
            if a < b
        ]

    def indices(self) -> Indices:
        """The flat index in the whole of every held element."""
        found = _flat_indices(self.whole, list(map(_positions, self.spans)))
        return found if self.flat is None else found[self.flat.start : self.flat.stop]

    def diagonal(self) -> Indices:
        """Which of the held elements are t[i, i, ...]."""
        shape, rest = self.shape, math.prod(self.shape[2:])
        down, across = map(_positions, self.spans[:2])
        _, rows, columns = np.intersect1d(down, across, return_indices=True)
        found: Indices = ((rows * shape[1] + columns)[:, None] * rest + np.arange(rest)).ravel()
        if self.flat is None:
            return found
        return found[(found >= self.flat.start) & (found < self.flat.stop)] - self.flat.start


@lru_cache(maxsize=4096)
def all_of(shape: tuple[int, ...]) -> Region:
    return Region(tuple(shape), tuple(joined([range(size)]) for size in shape))


@lru_cache(maxsize=512)
def starts_of(block: Region) -> Indices:
    """The flat index, in the whole, of each of the block's equally long unbroken runs."""
    everything = all_of(block.whole).spans
    cut = [axis for axis, spans in enumerate(block.spans) if spans != everything[axis]]
    if not cut:
        return np.zeros(1, np.int64)
    *outer, last = block.spans[: cut[-1] + 1]
    step = math.gcd(*map(len, last)) or 1
    return _flat_indices(block.whole, [*map(_positions, outer), _positions(last, step)])


def _flat_indices(whole: tuple[int, ...], axes: Sequence[Indices]) -> Indices:
    found = np.zeros(1, np.int64)
    for axis, positions in enumerate(axes):
        found = (found[:, None] + positions * math.prod(whole[axis + 1 :])).ravel()
    return found
