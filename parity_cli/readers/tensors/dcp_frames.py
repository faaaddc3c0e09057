"""The archive around a chunk of a distributed checkpoint, which is parsed once for many chunks.

Chunks of one dtype and shape differ only in their values, an id, and the checksums of those two.
Parsing looks at none of them, so where all other bytes are equal, its result is the same.
"""

import struct
from typing import NamedTuple

from msgspec.structs import replace

from parity_cli.model.tensors import Piece
from parity_cli.readers.tensors.archive import MAGIC, Archive
from parity_cli.readers.tensors.ranges import ReadAhead, Window

_MOST_BYTES = 1 << 14
_ENTRY, _ENTRY_CRC, _ENTRY_NAME = b"PK\x01\x02", 16, 46  # of the archive's directory
_DESCRIPTOR = b"PK\x07\x08"


class Frame(NamedTuple):
    piece: Piece  # its offset counts from the archive's start
    head: bytes  # all that precedes the values
    tail_start: int
    tail: struct.Struct  # skips what may differ
    expected: tuple[bytes, ...]

    def fits(self, content: ReadAhead, start: int) -> bool:
        """Of an archive of the same length."""
        if content[start : start + len(self.head)] != self.head:
            return False
        start += self.tail_start
        return self.tail.unpack(content[start : start + self.tail.size]) == self.expected


def frame_of(window: Window, piece: Piece) -> Frame | None:
    """`piece` is what was read from that window. None, unless torch.save's usual archive."""
    if piece.source is not window.source or window.read(0, min(4, window.size())) != MAGIC:
        return None
    archive = Archive(window)
    members = {member.name.partition("/")[2]: member for member in archive.members}
    if not (stored := members.get("data/0")) or any(m.method for m in archive.members):
        return None
    start = archive.extent(stored).offset - window.start
    end = start + stored.stored
    parsed = (archive.extent(members[n]) for n in ("data.pkl", "byteorder") if n in members)
    if any(extent.offset + extent.length > window.start + start for extent in parsed):
        return None
    following = (m.header_offset for m in archive.members if m.header_offset > stored.header_offset)
    if not (0 < window.size() - end <= _MOST_BYTES - start) or min(following, default=0) < end:
        return None
    tail = window.read(end, window.size() - end)
    free = []  # (start, length) within the tail
    for member in filter(None, (stored, members.get(".data/serialization_id"))):
        at = archive.extent(member).offset - window.start - end
        if member is not stored:
            free.append((at, member.stored))
        if tail[at + member.stored :].startswith(_DESCRIPTOR):
            free.append((at + member.stored + len(_DESCRIPTOR), 4))
        entry = tail.rfind(member.name.encode()) - _ENTRY_NAME
        if entry < 0 or not tail.startswith(_ENTRY, entry):
            return None
        free.append((entry + _ENTRY_CRC, 4))
    layout, done = "<", 0
    for at, length in [*sorted(free), (len(tail), 0)]:
        if at < done:
            return None
        layout, done = f"{layout}{at - done}s{length}x", at + length
    fixed = struct.Struct(layout)
    piece = replace(piece, offset=piece.offset - window.start)
    return Frame(piece, window.read(0, start), end, fixed, fixed.unpack(tail))
