"""The one interface to bytes, wherever they are: a disk, an object store or memory.

Implementations are picklable, so a remote worker can read for itself. A failed or short
read raises EvidenceError.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO

from parity_cli.model.errors import EvidenceError


class ByteSource(ABC):
    """Bytes that can be read by range."""

    @abstractmethod
    def __str__(self) -> str:
        """The name for messages. It never holds a credential."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes | memoryview:
        """Exactly `length` bytes. Safe to call from several threads."""

    @property
    def local_path(self) -> Path | None:
        """The file to map, where there is one. From then on, any write to it is a change."""
        return None

    @property
    def sequential(self) -> bool:
        """True where reading out of order is slow, as in a compressed stream."""
        return False

    @property
    def concurrency(self) -> int:
        """How many reads to keep in flight. Above 1 where each waits on a network."""
        return 1


class Location(ByteSource):
    """A file or a directory, which need not exist. Hashable."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def __truediv__(self, relative: str) -> "Location": ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool:
        """Also true of a broken link, so that lost evidence is reported and not skipped."""

    @abstractmethod
    def children(self) -> list["Location"]:
        """Sorted by name. Empty for anything but a directory."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """A seekable stream from the first byte."""

    def failures(self) -> list[EvidenceError]:
        """Requests for this side that went unanswered, whoever made them and caught the error,
        and files that changed since they were first read. Ask once the reading is done."""
        return []

    def require_unchanged(self) -> None:
        """Raise EvidenceError if this file has changed, where that costs no request."""

    def head(self, length: int) -> bytes:
        """Up to `length` bytes from the start."""
        return bytes(self.read(0, min(length, self.size())))
