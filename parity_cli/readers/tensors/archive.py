"""Where the members of a zip archive lie, also when its end is lost."""

import struct
import zipfile
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.readers import limits
from parity_cli.readers.damage import truncated
from parity_cli.readers.stores.stream import SourceStream
from parity_cli.readers.tensors.compressed import Deflated, enforce_ratio
from parity_cli.readers.tensors.pieces import damaged, unsupported
from parity_cli.readers.tensors.ranges import Window

MAGIC = b"PK\x03\x04"
# magic, flags, method, checksum, stored size, size, name length, extra length
_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_SIZES_FOLLOW_DATA = 0x8
_IN_ZIP64_FIELD = 0xFFFFFFFF
_SCAN_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    header_offset: int
    method: int
    crc: int
    stored: int
    size: int


class Extent(NamedTuple):
    """Bytes that were checked to lie inside their source."""

    source: ByteSource
    offset: int
    length: int

    def read(self, start: int, length: int) -> bytes:
        """Up to `length` bytes."""
        length = min(length, self.length - start)
        return bytes(self.source.read(self.offset + start, length)) if length > 0 else b""


class _BoundedStream(SourceStream):
    """zipfile reads the whole directory at once, at whatever size the archive claims."""

    def read(self, size: int = -1) -> bytes:
        limits.HEADER_BYTES.enforce(size, self._source)
        return super().read(size)


class Archive:
    """Members in the order written. `problem` is set where only the first were recovered."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self.problem: EvidenceError | None = None
        try:
            self.members = self._listed()
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error):
            self.members = list(self._recovered())
            self.problem = truncated(
                window, "the archive is truncated, or its directory is damaged"
            )
        enforce_ratio(sum(member.size for member in self.members), window.size(), window)

    def extent(self, member: Member) -> Extent:
        """The member's content. Only its local header tells where that starts."""
        window = self._window
        start = self._local_header(member.header_offset)[0]
        if start + member.stored > window.size():
            raise damaged(window, f"the member {member.name!r} ends after the archive does")
        start += window.start
        if member.method == zipfile.ZIP_STORED:
            return Extent(window.source, start, member.stored)
        if member.method != zipfile.ZIP_DEFLATED:
            raise unsupported(window, f"{member.name!r} uses zip compression {member.method}")
        inflated = Deflated(window.source, start, member.stored, member.size, member.crc)
        return Extent(inflated, 0, member.size)

    def content(self, member: Member) -> bytes:
        """A whole member, such as a pickle."""
        limits.PICKLE_BYTES.enforce(max(member.size, member.stored), self._window)
        if member.size > _SCAN_BYTES:
            limits.COMPRESSION_RATIO.enforce(member.size // max(member.stored, 1), self._window)
        extent = self.extent(member)
        if member.method == zipfile.ZIP_STORED:
            return self._window.read(extent.offset - self._window.start, extent.length)
        return extent.read(0, extent.length)

    def _listed(self) -> list[Member]:
        with zipfile.ZipFile(_BoundedStream(self._window)) as archive:
            entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        if any(entry.flag_bits & 1 for entry in entries):
            raise unsupported(self._window, "the archive is encrypted")
        for entry, following in pairwise(entries):
            if entry.header_offset + entry.compress_size >= following.header_offset:
                raise zipfile.BadZipFile("members overlap")
        return [
            Member(
                e.filename, e.header_offset, e.compress_type, e.CRC, e.compress_size, e.file_size
            )
            for e in entries
            if not e.filename.endswith("/")
        ]

    def _local_header(self, offset: int) -> tuple[int, tuple[int, ...]]:
        """Where the member's data starts, and the header's fields."""
        magic, *fields = _LOCAL_HEADER.unpack(self._window.read(offset, _LOCAL_HEADER.size))
        if magic != MAGIC:
            raise damaged(self._window, f"no archive member starts at byte {offset:,}")
        return offset + _LOCAL_HEADER.size + sum(fields[-2:]), tuple(fields)

    def _recovered(self) -> Iterator[Member]:
        """Walk from header to header, as far as the members are whole."""
        offset = 0
        for _ in range(limits.TENSOR_COUNT.most):
            try:
                member, offset = self._member_at(offset)
            except (EvidenceError, struct.error):
                return
            yield member

    def _member_at(self, offset: int) -> tuple[Member, int]:
        """A member by its local header, and where the next one starts."""
        start, (flags, method, crc, stored, size, name_length, _) = self._local_header(offset)
        named_at = offset + _LOCAL_HEADER.size
        variable = self._window.read(named_at, start - named_at)
        if flags & _SIZES_FOLLOW_DATA:
            crc, stored, size, end = self._descriptor_after(start)
        else:
            if stored == _IN_ZIP64_FIELD:
                size, stored = struct.unpack_from("<4xQQ", variable, name_length)
            end = start + stored
        name = variable[:name_length].decode(errors="replace")
        return Member(name, offset, method, crc, stored, size), end

    def _descriptor_after(self, start: int) -> tuple[int, int, int, int]:
        """(checksum, stored size, size, end) of the first descriptor that fits its place."""
        whole = Extent(self._window, 0, self._window.size())
        position, step = start, 4096
        while position < whole.length:
            block = whole.read(position, step + 28)
            at = -1
            while 0 <= (at := block.find(_DESCRIPTOR_MAGIC, at + 1)) < step:
                wide = block[at + 16 : at + 18] != b"PK" and len(block) >= at + 24
                crc, stored, size = struct.unpack_from("<4xIQQ" if wide else "<4xIII", block, at)
                if stored == position + at - start:
                    return crc, stored, size, position + at + (24 if wide else 16)
            position, step = position + step, min(2 * step, _SCAN_BYTES)
        raise damaged(self._window, "a member has no end")
