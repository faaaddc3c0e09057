"""The ranges that were fetched last, since diagnosis reads again what the comparison just read."""

import threading
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

_MOST_RANGES = 256  # they are searched one by one


class _Range(NamedTuple):
    file: Hashable
    offset: int
    content: bytes


class RecentRanges:
    """Holds at most `capacity` bytes. Safe to use from several threads."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._ranges: deque[_Range] = deque()
        self._lock = threading.Lock()

    def find(self, file: Hashable, offset: int, length: int) -> bytes | None:
        with self._lock:
            for held in self._ranges:
                start = offset - held.offset
                if 0 <= start <= len(held.content) - length and held.file == file:
                    return held.content[start : start + length]
        return None

    def keep(self, file: Hashable, offset: int, content: bytes) -> None:
        with self._lock:
            self._ranges.append(_Range(file, offset, content))
            self._room -= len(content)
            while self._ranges and (self._room < 0 or len(self._ranges) > _MOST_RANGES):
                self._room += len(self._ranges.popleft().content)
