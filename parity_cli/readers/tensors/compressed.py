"""Compressed ranges as byte sources. They stream, so memory stays constant."""

import threading
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.stores.stream import SourceStream
from parity_cli.readers.tensors.pieces import damaged
from parity_cli.readers.tensors.ranges import Window

_FIRST_BLOCK_BYTES = 512  # most first reads want a header and no more
_BLOCK_BYTES = 1 << 20


def enforce_ratio(expanded: int, stored: int, file: object) -> None:
    """Zeros compress a thousandfold, so only a great deal of them is refused."""
    if expanded > stored * limits.COMPRESSION_RATIO.most:
        limits.DECOMPRESSED_TENSOR_BYTES.enforce(expanded, file)


class _Decompressed(ByteSource):
    """Reading forwards continues the stream; reading backwards starts it again."""

    def __init__(self, source: ByteSource, start: int, stored: int, size: int, *more: int) -> None:
        self._arguments = (source, start, stored, size, *more)
        self._source, self._start, self._stored, self._size = source, start, stored, size
        self._lock = threading.Lock()
        self._rewind()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __str__(self) -> str:
        return str(self._source)

    @property
    def sequential(self) -> bool:
        return True

    def size(self) -> int:
        return self._size

    @abstractmethod
    def _blocks(self) -> Iterator[bytes]: ...

    def _rewind(self) -> None:
        self._stream: Iterator[bytes] | None = None
        self._block = b""
        self._block_start = 0

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or offset + length > self._size:
            raise ended_early(self, offset + length)
        with self._lock:
            if offset < self._block_start:
                self._rewind()
            try:
                return self._advance(offset, offset + length)
            except EvidenceError:
                self._rewind()
                raise

    def _advance(self, offset: int, end: int) -> bytes:
        stream = self._stream = self._stream or self._blocks()
        parts = []
        while True:
            start = self._block_start
            parts.append(memoryview(self._block)[max(offset - start, 0) : end - start] or b"")
            if start + len(self._block) >= end:
                break
            self._block_start += len(self._block)
            self._block = next(stream, b"")
            if not self._block:
                raise damaged(self, "compressed data ends early")
        if end == self._size:
            if self._block_start + len(self._block) > end or next(stream, b""):
                raise damaged(self, "compressed data is longer than its header says")
            self._rewind()
        return b"".join(parts)


class Deflated(_Decompressed):
    """A zip member. Its checksum is verified when its last byte is read."""

    def __init__(self, source: ByteSource, start: int, stored: int, size: int, crc: int) -> None:
        super().__init__(source, start, stored, size, crc)
        self._crc = crc

    def _blocks(self) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        position, crc, step, pending = 0, 0, _FIRST_BLOCK_BYTES, b""
        while not inflater.eof:
            if not pending and position < self._stored:
                length = min(step, self._stored - position)
                pending = bytes(self._source.read(self._start + position, length))
                position += length
            try:
                block = inflater.decompress(pending, step)
            except zlib.error as error:
                raise damaged(self, f"compressed data is damaged: {error}") from error
            pending, step = inflater.unconsumed_tail, _BLOCK_BYTES
            if block:
                crc = zlib.crc32(block, crc)
                yield block
            elif not pending and position == self._stored:
                break
        if crc != self._crc:
            raise damaged(self, "compressed data does not match its checksum")


class Zstandard(_Decompressed):
    """A compressed item of a distributed checkpoint."""

    @classmethod
    def measured(cls, source: ByteSource, start: int, stored: int) -> "Zstandard":
        """The stream does not state its size, so it is decompressed once to learn it."""
        size = 0
        for block in cls(source, start, stored, 0)._blocks():
            size += len(block)
            enforce_ratio(size, stored, source)
        return cls(source, start, stored, size)

    def _blocks(self) -> Iterator[bytes]:
        try:
            import zstandard
        except ImportError as error:
            raise EvidenceError(
                self,
                "is compressed with Zstandard, which is not installed",
                "pip install 'parity-cli[zstd]'",
                code="unsupported",
            ) from error
        stored: Any = SourceStream(Window(self._source, self._start, self._stored))
        reader = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        try:
            while block := reader.read(_BLOCK_BYTES):
                yield block
        except zstandard.ZstdError as error:
            raise damaged(self, f"compressed data is damaged: {error}") from error
