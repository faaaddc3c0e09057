"""What a format of curves provides, and what it is shown of a file or a folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from parity_cli.model.curves import CurveSet
from parity_cli.model.source import Location
from parity_cli.readers.curves.lines import OPENING_CHARACTERS, opening
from parity_cli.readers.tensors import is_tensor_file
from parity_cli.readers.text import raw_blocks, utf8_blocks

if TYPE_CHECKING:
    from parity_cli.readers.curves.tabular import Tabular as Tabular
else:  # finding evidence must not wait for NumPy's import
    Tabular = Any

_LINES_SEARCHED, _LINES_SAMPLED = 200, 20


class Kind(IntEnum):
    """What a directory may hold, in the order of preference."""

    RUN_STATE = 0
    METRICS_FILE = 1
    TRACKER = 2
    CHECKPOINT_STATE = 3
    OTHER_FILE = 4


class Found(Struct, frozen=True):
    """One run's curves in a folder."""

    kind: Kind
    path: str  # below the folder; empty for the folder itself
    saved_at: int | None = None  # the step of its checkpoint


class CurveFormat(Struct, frozen=True):
    """Every format is imported to search a folder, so none may import NumPy before `read`."""

    name: str
    holds: Callable[[Sample], bool]  # by content alone
    read: Callable[[Tabular], CurveSet]  # its `source`: a file that it holds, or what it found
    # Given a folder and its children by `plain_name`.
    find: Callable[[Location, dict[str, Location]], Iterable[Found]] = lambda folder, children: ()
    # Whether the name promises this format, so that damage at the start is reported as damage.
    named: Callable[[Sample], bool] = lambda sample: False


def plain_name(file: Location) -> str:
    return file.name.lower().removesuffix(".gz")


class Sample(Struct, dict=True):
    """The start of a file, read once for all the formats."""

    file: Location

    @cached_property
    def start(self) -> bytes:
        head = self.file.head(64)
        return next(raw_blocks(self.file), b"") if head.startswith(b"\x1f\x8b") else head

    @cached_property
    def binary(self) -> bool:
        file = self.file
        if file.head(64).startswith((b"PK\x03\x04", b"GGUF", b"\x80")) or is_tensor_file(file):
            return True
        sample = next(utf8_blocks(file), b"")[:1024]
        if b"\0" in sample[:16]:
            return True
        sample = sample.rstrip(b"\0")  # a crash may leave zeros where the last lines would be
        return 10 * len(re.findall(rb"[\0-\7\16-\32]", sample)) > len(sample)

    @cached_property
    def text(self) -> str:
        return "" if self.binary else opening(self.file)

    @cached_property
    def json(self) -> str:
        """The text, if it opens as JSON does."""
        text = self.text[:OPENING_CHARACTERS].lstrip()
        return text if text.startswith(("{", "[")) else ""

    @cached_property
    def lines(self) -> list[str]:
        """The first few that are neither blank nor comments."""
        lines = map(str.strip, self.text.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED])
        return [line for line in lines if line and not line.startswith("#")][:_LINES_SAMPLED]

    @property
    def has_json_rows(self) -> bool:
        lines = self.lines
        return len(lines) > 1 and lines[0].startswith("{") and lines[0].endswith("}")

    def mostly(self, row: re.Pattern[str]) -> bool:
        return 2 * sum(bool(row.fullmatch(line)) for line in self.lines) > len(self.lines)
