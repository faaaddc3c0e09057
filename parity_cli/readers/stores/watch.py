"""Noticing that a file changed while it was read, since a verdict on a mixture is worth nothing.

A running job's log may grow meanwhile. That is no change while all that was read still stands.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from parity_cli.model.errors import EvidenceError

CHANGED = "changed"

_WORTH_AN_IMPORT = 1 << 17  # bytes


class Stamp(NamedTuple):
    size: int
    written: object  # differs after any write; None where the store does not tell
    identity: object = None  # differs once another file takes the name


@dataclass
class Reading:
    """One file as it was first seen, and what has been taken from it since."""

    stamp: Stamp
    lent: bool = False  # to a memory map, a library or a worker, whose reads are not seen
    ranges: set[tuple[int, int, int]] = field(default_factory=set)

    def took(self, offset: int, content: bytes | memoryview) -> None:
        if not self.lent:
            self.ranges.add((offset, len(content), _checksum(content)))

    def still_holds(self, now: Stamp, read: Callable[[int, int], bytes]) -> bool:
        then = self.stamp
        if then.written is None and (now.size, now.identity) == (then.size, then.identity):
            pass  # only the bytes can tell
        elif now == then:
            return True
        elif self.lent or now.identity != then.identity or now.size <= then.size:
            return False
        return all(_checksum(read(at, length)) == crc for at, length, crc in sorted(self.ranges))


def _checksum(content: bytes | memoryview) -> int:
    if len(content) < _WORTH_AN_IMPORT:
        return zlib.crc32(content)
    import google_crc32c  # several times as fast

    return int(google_crc32c.value(bytes(content)))


def changed(file: object) -> EvidenceError:
    problem = "was replaced or rewritten while it was read"
    return EvidenceError(file, problem, "let its writer finish, and compare again", code=CHANGED)
