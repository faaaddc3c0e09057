"""Reading headers with few requests, since a source may be far away."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.readers.damage import ended_early
from parity_cli.readers.stores.threads import concurrently

Item = TypeVar("Item")
Result = TypeVar("Result")
# Enough for the pickle that opens a one-tensor archive, and for the directory that ends it.
_EDGE_BYTES = 1024


def attempt_each(
    read: Callable[[Item], Result], items: Iterable[Item], source: ByteSource
) -> list[Result | EvidenceError]:
    """Each item's result or error, in order, with as many in flight as the source likes."""

    def attempt(item: Item) -> Result | EvidenceError:
        try:
            return read(item)
        except EvidenceError as error:
            return error

    items = list(items)
    if source.concurrency == 1 or len(items) < 2:
        return [attempt(item) for item in items]
    return concurrently(attempt, items, source.concurrency)


class Window(ByteSource):
    """A range of a source. Its two ends, where archives keep their headers, are read once."""

    def __init__(self, source: ByteSource, start: int = 0, length: int | None = None) -> None:
        self.source = source
        self.start = start
        self._length = source.size() - start if length is None else length
        self._edges: dict[int, bytes] = {}

    def __str__(self) -> str:
        return str(self.source)

    def size(self) -> int:
        return self._length

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or offset + length > self._length:
            raise ended_early(self, self.start + offset + length)
        width = min(_EDGE_BYTES, self._length)
        for edge in (0, self._length - width):
            if edge <= offset and offset + length <= edge + width:
                if edge not in self._edges:
                    self._edges[edge] = bytes(self.source.read(self.start + edge, width))
                return self._edges[edge][offset - edge : offset - edge + length]
        return bytes(self.source.read(self.start + offset, length))


class ReadAhead:
    """A source that is sliced like `bytes`, for a header of many small fields."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self._size = source, source.size()
        self._ahead = 1 << (20 if source.concurrency > 1 else 14)
        self._start, self._held = 0, b""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop = min(span.start, self._size), min(span.stop, self._size)
        if start < self._start or stop > self._start + len(self._held):
            length = min(max(stop - start, self._ahead), self._size - start)
            self._start, self._held = start, bytes(self._source.read(start, length))
        return self._held[start - self._start : stop - self._start]
