"""Files on a local disk, and streams that were read into memory."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.damage import ended_early


@dataclass(frozen=True)
class LocalLocation(Location):
    path: Path

    def __str__(self) -> str:
        return os.fsencode(self.path).decode(errors="backslashreplace")

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return LocalLocation, (self.path.absolute(),)  # a worker has another working directory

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
        return LocalLocation(self.path.parent if named else self.path / "..")

    @property
    def local_path(self) -> Path:
        return self.path

    def __truediv__(self, relative: str) -> Location:
        return LocalLocation(self.path / relative)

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
            return self.path.stat().st_size

    def open(self) -> BinaryIO:
        with self._reading():
            return self.path.open("rb")

    def read(self, offset: int, length: int) -> bytes:
        with self._reading(), self.path.open("rb") as stream:
            if offset < 0 or length < 0 or offset + length > os.fstat(stream.fileno()).st_size:
                raise ended_early(self, offset + length)
            stream.seek(offset)
            content = stream.read(length)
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
