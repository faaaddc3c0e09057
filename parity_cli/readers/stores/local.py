"""Files on a local disk, and streams that were read into memory."""

import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.damage import ended_early
from parity_cli.readers.stores.watch import Reading, Stamp, changed

# An append sets the time before the size, and in between it looks like a rewrite.
_APPEND_SECONDS = 0.02


def _stamp(status: os.stat_result) -> Stamp:
    # `cp -p` and rsync put the time of modification back, but not the time of change.
    return Stamp(status.st_size, (status.st_mtime_ns, status.st_ctime_ns), status.st_ino)


class _WatchedFile(io.FileIO):
    """Beneath a BufferedReader, which reads by these two methods alone."""

    reading: Reading

    def readinto(self, buffer: Any) -> int:
        offset, length = self.tell(), super().readinto(buffer) or 0
        self.reading.took(offset, memoryview(buffer)[:length])
        return length

    def readall(self) -> bytes:
        offset, content = self.tell(), super().readall()
        self.reading.took(offset, content)
        return content


@dataclass(frozen=True)
class LocalLocation(Location):
    path: Path
    # Both are shared with every location that is reached from this one.
    readings: dict[Path, Reading] = field(default_factory=dict, compare=False, repr=False)
    origin: Path | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return os.fsencode(self.path).decode(errors="backslashreplace")

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return LocalLocation, (
            self.local_path.absolute(),
        )  # a worker has another working directory

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EvidenceError(
                self,
                f"cannot be read: {error.strerror or error}",
                "restore the file or its permissions",
                code="missing" if isinstance(error, FileNotFoundError) else "unreadable",
            ) from error

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def parent(self) -> Location:
        named = self.path.name not in ("", "..")
        return self._at(self.path.parent if named else self.path / "..")

    @property
    def local_path(self) -> Path:
        return self._lent_path

    @cached_property
    def _lent_path(self) -> Path:
        self.lend()
        return self.path

    def lend(self) -> None:
        """Others will read the file, so that from now on any write to it is a change."""
        with suppress(OSError):  # whoever opens it learns why
            self._seen(self.path.stat()).lent = True

    def __truediv__(self, relative: str) -> Location:
        return self._at(self.path / relative)

    def _at(self, path: Path) -> "LocalLocation":
        return LocalLocation(path, self.readings, self.origin or self.path)

    def _seen(self, status: os.stat_result) -> Reading:
        reading = Reading(_stamp(status))
        return self.readings.setdefault(self.path, reading) if S_ISREG(status.st_mode) else reading

    def require_unchanged(self) -> None:
        if (reading := self.readings.get(self.path)) is None:
            return
        # Opened, and not just looked up, since NFS answers a look-up from its cache.
        with suppress(OSError), self.path.open("rb") as stream:

            def read(offset: int, length: int) -> bytes:
                stream.seek(offset)
                return stream.read(length)

            def holds() -> bool:
                return reading.still_holds(_stamp(os.fstat(stream.fileno())), read)

            if holds():
                return
            if not reading.lent:
                time.sleep(_APPEND_SECONDS)
                if holds():
                    return
            raise changed(self)
        with suppress(OSError):  # one that could never be opened has been reported as that
            if _stamp(self.path.stat()) == reading.stamp:
                return
        raise changed(self)

    def failures(self) -> list[EvidenceError]:
        failures = []
        for path in list(self.readings):
            try:
                # An argument also answers for its neighbours, such as the shards of an index.
                if self.origin is None or path.is_relative_to(self.path):
                    self._at(path).require_unchanged()
            except EvidenceError as error:
                failures.append(error)
        return failures

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def is_file(self) -> bool:
        broken_link = os.path.islink(self.path) and not os.path.exists(self.path)
        return os.path.isfile(self.path) or broken_link

    def children(self) -> list[Location]:
        if not self.is_dir():
            return []
        with self._reading():
            return [self / name for name in sorted(os.listdir(self.path))]

    def size(self) -> int:
        with self._reading():
            self._seen(status := self.path.stat())
            return status.st_size

    def open(self) -> BinaryIO:
        with self._reading():
            file = _WatchedFile(self.path)
            file.reading = self._seen(os.fstat(file.fileno()))
            return io.BufferedReader(file)

    def read(self, offset: int, length: int) -> bytes:
        with self._reading(), self.path.open("rb") as stream:
            reading = self._seen(status := os.fstat(stream.fileno()))
            if offset < 0 or length < 0 or offset + length > status.st_size:
                raise ended_early(self, offset + length)
            stream.seek(offset)
            content = stream.read(length)
        reading.took(offset, content)
        if len(content) < length:
            raise ended_early(self, offset + length)
        return content


@dataclass(frozen=True)
class MemoryLocation(Location):
    """A file held in memory, such as standard input."""

    label: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        return self.label

    @property
    def parent(self) -> Location:
        return LocalLocation(Path(os.devnull))  # a stream has no neighbours

    def __truediv__(self, relative: str) -> Location:
        return self.parent / relative

    def is_dir(self) -> bool:
        return False

    def is_file(self) -> bool:
        return True

    def children(self) -> list[Location]:
        return []

    def size(self) -> int:
        return len(self.content)

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or length < 0 or offset + length > len(self.content):
            raise ended_early(self, offset + length)
        return self.content[offset : offset + length]
