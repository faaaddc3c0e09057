"""Measuring a batch of tiles. A local thread and a remote worker run the same code."""

import mmap
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor
from parity_cli.numerics import kernel
from parity_cli.numerics.dtypes import Array, decode, storage
from parity_cli.numerics.loading import load
from parity_cli.numerics.measurement import Measurement
from parity_cli.numerics.request import Measured
from parity_cli.numerics.results import Result
from parity_cli.numerics.rounding import measure_rounding
from parity_cli.numerics.rows import measure_ratio
from parity_cli.numerics.tiling import Tile, is_remote
from parity_cli.numerics.views import is_plain

_SMALL_RANGE = 256 << 10  # under this, reading beats mapping, and remote ranges are joined
_JOINED_BYTES = 8 << 20
_JOINED_GAP = 2 << 10  # spans the headers between the tensors of a zip
_OPEN_FILES = 8


class _Reader:
    """The reads of one batch: local files stay open, and small remote ranges are joined."""

    def __init__(self, batch: Sequence[Tile]) -> None:
        self._files: dict[int, int] = {}  # by id(source), since hashing a path is slow
        self._mapped: list[tuple[ByteSource, int]] = []  # each with the end of its mapping
        self._joined = _join_small_ranges(batch)
        self._fetched: dict[tuple[ByteSource, int], memoryview] = {}

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _open(self, source: ByteSource) -> int:
        if (file := self._files.get(id(source))) is None:
            if len(self._files) == _OPEN_FILES:
                self.close()
            file = self._files[id(source)] = os.open(source.local_path or "", os.O_RDONLY)
        return file

    def read(self, source: ByteSource, offset: int, length: int) -> bytes | memoryview:
        if source.local_path is not None and hasattr(os, "pread"):
            try:
                content = os.pread(self._open(source), length, offset)
            except OSError:  # the source's own read says what is wrong
                content = b""
            if len(content) == length:
                return content
        elif is_remote(source) and (ranges := self._joined.get(source)):
            start, end = ranges[bisect_right(ranges, offset, key=lambda joined: joined[0]) - 1]
            if start <= offset and offset + length <= end:
                if (source, start) not in self._fetched:
                    self._fetched[source, start] = memoryview(source.read(start, end - start))
                return self._fetched[source, start][offset - start :][:length]
        return source.read(offset, length)

    def flat(self, tensor: StoredTensor) -> Array:
        """The stored elements. Where it pays, they are the file's own pages."""
        piece = tensor.pieces[0]
        if len(tensor.pieces) > 1 or DTYPE_BITS[tensor.dtype] < 8 or not is_plain(piece):
            return load(tensor, self.read).reshape(-1)
        pages = self._map(piece) if piece.length >= _SMALL_RANGE else None
        content = pages or self.read(piece.source, piece.offset, piece.length)
        return np.frombuffer(content, storage(tensor.dtype))

    def _map(self, piece: Piece) -> memoryview | None:
        """The pages are released with the last view of them."""
        if piece.source.local_path is None:
            return None
        lead = piece.offset % mmap.ALLOCATIONGRANULARITY
        try:
            file, start = self._open(piece.source), piece.offset - lead
            pages = mmap.mmap(file, lead + piece.length, access=mmap.ACCESS_READ, offset=start)
        except (OSError, ValueError):
            return None
        self._mapped.append((piece.source, piece.offset + piece.length))
        return memoryview(pages)[lead:]

    def mappings_held(self) -> bool:
        """Whether no mapped file shrank. The rest of a cut page reads as zeros, with no signal."""
        mapped, self._mapped = self._mapped, []
        return not mapped or all(source.size() >= end for source, end in mapped)


def _join_small_ranges(batch: Sequence[Tile]) -> dict[ByteSource, list[tuple[int, int]]]:
    wanted = defaultdict(list)
    for tile in batch:
        for piece in (*tile.part.baseline.pieces, *tile.part.candidate.pieces):
            if piece.length < _SMALL_RANGE and is_remote(piece.source):
                wanted[piece.source].append((piece.offset, piece.offset + piece.length))
    joined: dict[ByteSource, list[tuple[int, int]]] = {}
    for source, ranges in wanted.items():
        runs = joined[source] = [min(ranges)]
        for start, end in sorted(ranges):
            if start - runs[-1][1] <= _JOINED_GAP and end - runs[-1][0] <= _JOINED_BYTES:
                runs[-1] = (runs[-1][0], max(end, runs[-1][1]))
            else:
                runs.append((start, end))
    return joined


def _measure_in_place(tile: Tile, reader: _Reader, dtypes: tuple[str, str]) -> Measurement | None:
    """None where a file changed under its mapping: reading it plainly then tells how."""
    b, c = reader.flat(tile.part.baseline), reader.flat(tile.part.candidate)
    try:
        whole = kernel.measure(b, c, dtypes, tile.part.closeness, tile.locate)
    except OSError:
        whole = None
    return whole if reader.mappings_held() else None


def _measure(tile: Tile, reader: _Reader) -> Measured:
    part = tile.part
    dtypes = part.baseline.dtype, part.candidate.dtype
    in_place = not (part.ratios or part.mask or part.rounding or part.base)
    in_place = in_place and kernel.reads_in_place(dtypes)
    if in_place and (whole := _measure_in_place(tile, reader, dtypes)):
        return Measured(whole)
    b, c = load(part.baseline, reader.read), load(part.candidate, reader.read)
    measured = _measure_loaded(tile, reader, b, c, dtypes)
    if not (part.rounding or part.base):
        return measured
    values = decode(b, dtypes[0]), decode(c, dtypes[1])
    if part.rounding:
        rounded = measure_rounding(
            part.rounding, (part.baseline, part.candidate), values, tile.locate
        )
        measured = replace(measured, rounded=rounded)
    if part.base:
        base = decode(load(part.base, reader.read), part.base.dtype).astype(np.float64)
        base = np.where(np.isfinite(base), base, 0.0)
        b, c = (np.asarray(side - base) for side in values)
        change = _measure_loaded(tile, reader, b, c, ("float64", "float64"))
        measured = replace(measured, change=change)
    return measured


def _measure_loaded(
    tile: Tile, reader: _Reader, b: Array, c: Array, dtypes: tuple[str, str]
) -> Measured:
    part = tile.part
    flat_b, flat_c = b.reshape(-1), c.reshape(-1)
    whole = kernel.measure(flat_b, flat_c, dtypes, part.closeness, tile.locate)
    masked = Measurement()
    if part.mask is not None:
        kept = np.flatnonzero(decode(load(part.mask, reader.read), part.mask.dtype))
        masked = kernel.measure(
            flat_b[kept],
            flat_c[kept],
            dtypes,
            part.closeness,
            lambda at: tile.locate(int(kept[at])),
        )
    ratios = {
        name: measure_ratio(name, decode(b, dtypes[0]), decode(c, dtypes[1]), part.top_k)
        for name in part.ratios
    }
    return Measured(whole, masked, ratios)


def measure_tiles(batch: Sequence[Tile]) -> Iterator[Result]:
    """One result for each tile, in order."""
    reader = _Reader(batch)
    failed: dict[int, EvidenceError] = {}
    try:
        for tile in batch:
            try:
                yield failed.get(tile.number) or _measure(tile, reader)
            except EvidenceError as error:
                failed[tile.number] = error.with_traceback(None)
                yield error
    finally:
        reader.close()
