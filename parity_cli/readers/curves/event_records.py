"""TensorBoard event files: every scalar, with every checksum verified.

A record is a 64-bit length, its masked CRC-32C, an `Event`, and that event's masked CRC-32C.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.curves.assembly import Reading
from parity_cli.readers.curves.event_scalars import Bytes, Integers, Points, read_scalars
from parity_cli.readers.curves.wanted import WIDE, is_needed
from parity_cli.readers.text import raw_blocks

_HEADER, _FOOTER = 12, 4
_BLOCK_BYTES = 4 * limits.MIB
_Checksum = TypeVar("_Checksum", int, Integers)


def scalars_of(file: Location, reading: Reading) -> dict[str, Points]:
    """By tag, in the order they were written. An event is known by its place in the file."""
    series: dict[str, list[Points]] = defaultdict(list)
    try:
        for points in _Records(file, reading).points():
            wide = reading.wanted is not None and len(series) > WIDE
            listed = wide and not is_needed(points.tag, reading.wanted or ())
            series[points.tag].append(_outermost(points) if listed else points)
    except EvidenceError as error:
        reading.problems.append(error)
    return {tag: _in_file_order(series.pop(tag)) for tag in list(series)}


def _outermost(points: Points) -> Points:
    """Of a scalar that is only listed: enough to tell where it starts and ends, and no value."""
    steps = points.steps
    rows = sorted({0, int(steps.argmin()), int(steps.argmax()), len(steps) - 1})
    values = np.full(len(rows), np.nan)
    return points._replace(events=points.events[rows], steps=steps[rows], values=values)


def masked(checksum: _Checksum) -> _Checksum:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


class _Records:
    """One file, read a block at a time."""

    def __init__(self, file: Location, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._offset = 0  # of the block
        self._sizes: dict[bytes, int] = {}  # a verified header -> the size of its record

    def points(self) -> Iterator[Points]:
        """Each tag's points come in the order they were written."""
        pending = bytearray()
        for block in _large_blocks(self._file):
            pending += block
            if len(pending) < self._sizes.get(bytes(pending[:_HEADER]), 0):
                continue
            data = bytes(pending)
            edges, intact = self._edges(data)
            yield from self._points_in(data, edges)
            self._offset += edges[-1]
            del pending[: edges[-1]]
            if not intact:
                self._damage("has a damaged length, so nothing after it can be read", 0)
                return
        if pending:
            self._damage("is cut short by the end of the file", 0)

    def _edges(self, data: bytes) -> tuple[list[int], bool]:
        """Where each whole record starts and the last one ends; and if the next can be read."""
        edges, position, length, sizes = [0], 0, len(data), self._sizes
        while True:
            header = data[position : position + _HEADER]
            size = sizes.get(header) or self._verify(header)
            if size is None:
                return edges, len(header) < _HEADER
            position += size
            if position > length:
                return edges, True
            edges.append(position)

    def _verify(self, header: bytes) -> int | None:
        checksum = masked(google_crc32c.value(header[:8])).to_bytes(4, "little")
        if header[8:] != checksum:
            return None
        size = _HEADER + int.from_bytes(header[:8], "little") + _FOOTER
        if size > limits.DOCUMENT_BYTES.most:
            return None
        self._sizes[header] = size
        return size

    def _points_in(self, data: bytes, edges: list[int]) -> Iterator[Points]:
        if len(edges) < 2:
            return
        content = np.frombuffer(data, np.uint8)
        bounds = np.array(edges, np.int64)
        sizes = np.diff(bounds)
        by_tag: dict[str, list[Points]] = defaultdict(list)
        for size in sorted(set(sizes[sizes > _HEADER + _FOOTER].tolist())):
            starts = bounds[:-1][sizes == size]
            for points in self._points_of(sliding_window_view(content, size)[starts], starts):
                by_tag[points.tag].append(points)
        yield from sorted(map(_in_file_order, by_tag.values()), key=lambda p: int(p.events[0]))

    def _points_of(self, records: Bytes, starts: Integers) -> Iterator[Points]:
        """Records of one size, one in each row."""
        events = np.ascontiguousarray(records[:, _HEADER:-_FOOTER])
        each = events.view(f"V{events.shape[1]}").ravel().tolist()
        computed = masked(np.fromiter(map(google_crc32c.value, each), np.int64, len(each)))
        sound = computed == records[:, -_FOOTER:].copy().view("<u4").ravel()
        for start in starts[~sound].tolist():
            self._damage("fails its checksum", start)
        starts = starts[sound]
        malformed: list[int] = []
        for points in read_scalars(events[sound], malformed):
            yield points._replace(events=self._offset + starts[points.events])
        for row in malformed:
            self._damage("is not an event", int(starts[row]))

    def _damage(self, problem: str, position: int) -> None:
        place = f"the record at byte {self._offset + position:,}"
        self._reading.damage(f"{place} {problem}", file=self._file)


def _large_blocks(file: Location) -> Iterator[bytes]:
    """A gzipped file comes in small blocks, and each block has a fixed cost."""
    gathered = bytearray()
    try:
        for block in raw_blocks(file):
            gathered += block
            if len(gathered) >= _BLOCK_BYTES:
                yield bytes(gathered)
                gathered.clear()
    except EvidenceError:
        yield bytes(gathered)
        raise
    yield bytes(gathered)


def _in_file_order(parts: list[Points]) -> Points:
    events = np.concatenate([part.events for part in parts])
    order = np.argsort(events, kind="stable")
    return Points(
        parts[0].tag,
        events[order],
        np.concatenate([part.steps for part in parts])[order],
        np.concatenate([part.values for part in parts])[order],
        all(part.float32 for part in parts),
        (min(part.times[0] for part in parts), max(part.times[1] for part in parts)),
    )
