"""Rows of hundreds of scalars, of which few are needed.

The other cells are checked to be numbers, and never converted. A row that holds anything else
is read in full, as all are where the extension was not built.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from parity_cli.readers.curves.header import NUMBER
from parity_cli.readers.curves.table import Rows, Table, has_labels
from parity_cli.readers.curves.wanted import WIDE, Wanted, is_needed

try:
    from parity_cli.numerics import _cells
except ImportError:
    _cells = None  # type: ignore[assignment]

_MOST_FORMS = 16
_MARK = "\0"  # starts the key that stands for a form's unread keys
_SCALAR = re.compile(rb'"(?:[^"\\]|\\.)*"(\s*:)?|[^\s,:{}\[\]"]+')
_SAMPLE_BYTES, _SHORTEST_CELL = 1 << 16, 6


class Skimmed(NamedTuple):
    """Successive rows whose cells are filled alike."""

    rows: int
    length: int  # of their text
    last_line: str
    passed: bytes  # set for each column whose number was passed over
    cells: list[str]  # of the other columns, row after row


@dataclass
class WideCsv:
    keys: list[str]
    delimiter: str
    kept: bytes
    _unread: dict[str, list[Rows]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, keys: list[str], delimiter: str, row: str, wanted: Wanted) -> "WideCsv | None":
        """`row` shows which columns hold text. The outer ones show comments and cut lines."""
        cells = row.split(delimiter)
        if _cells is None or wanted is None or not WIDE < len(set(keys)) == len(cells) == len(keys):
            return None
        kept = [
            is_needed(key, wanted) or not NUMBER.fullmatch(cell.strip() or "0")
            for key, cell in zip(keys, cells, strict=True)
        ]
        kept[0] = kept[-1] = True
        return (
            None
            if has_labels(keys) or (delimiter != "," and "," in row)
            else cls(keys, delimiter, bytes(kept))
        )

    def skim(self, text: str, start: int, end: int) -> Skimmed | None:
        """From the line between `start` and `end` on."""
        if not text.isascii():
            text, start = text[start:end], 0
        found = _cells.of_csv(text, start, self.delimiter, self.kept)
        return found and Skimmed(*found)

    def columns(self, rows: Sequence[list[str] | Skimmed], first_row: int) -> list[Sequence[str]]:
        """A number that was passed over has no cell, or an empty one among rows read in full."""
        batch = [row for row in rows if isinstance(row, Skimmed)]
        whole = [row for row in rows if not isinstance(row, Skimmed)]
        if not batch:
            return list(zip(*whole, strict=False))
        sizes = [row.rows if isinstance(row, Skimmed) else 1 for row in rows]
        skimmed = np.repeat([isinstance(row, Skimmed) for row in rows], sizes)
        columns = self._skimmed(batch, first_row + np.flatnonzero(skimmed))
        for index, cells in enumerate(columns if whole else ()):
            column = np.full(len(skimmed), "", object)
            column[skimmed] = cells or ""
            column[~skimmed] = [row[index] for row in whole]
            columns[index] = column.tolist()
        return columns

    def _skimmed(self, batch: Sequence[Skimmed], rows: Rows) -> list[Sequence[str]]:
        ways = {way: n for n, way in enumerate(dict.fromkeys(row.passed for row in batch))}
        way_of = np.repeat([ways[row.passed] for row in batch], [row.rows for row in batch])
        passed = np.frombuffer(b"".join(ways), bool).reshape(len(ways), -1).T
        alike: dict[bytes, Rows] = {}
        for key, own in zip(self.keys, passed, strict=True):
            if own.any():
                if own.tobytes() not in alike:
                    alike[own.tobytes()] = rows[own[way_of]]
                self._unread[key].append(alike[own.tobytes()])
        cells, width = list(chain.from_iterable(row.cells for row in batch)), sum(self.kept)
        read = (cells[index::width] for index in range(width))
        return [next(read) if kept else () for kept in self.kept]

    def finish(self, table: Table) -> None:
        table.add_unread(self._unread)


class _Form(NamedTuple):
    joints: tuple[bytes, ...]  # the text around a line's scalars
    kept: bytes
    narrow: bytes  # a line with the mark, and `%b` for each kept scalar
    unread: list[str]


class WideJson:
    """Takes the unneeded keys out of each line that is laid out like an earlier one."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted or ()
        self._attempts = 0 if _cells is None or wanted is None else _MOST_FORMS
        self._forms: list[_Form] = []

    def narrowed(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        return map(self._block, blocks)

    def _block(self, block: bytes) -> bytes:
        if not (self._forms or self._attempts):
            return block
        if block.count(b"\n", 0, _SAMPLE_BYTES) * WIDE * _SHORTEST_CELL > _SAMPLE_BYTES:
            return block
        lines, start = [], 0
        while end := block.find(b"\n", start) + 1:
            lines.append(self._narrowed(block[start:end]))
            start = end
        return b"".join([*lines, block[start:]])

    def _narrowed(self, line: bytes) -> bytes:
        for form in self._forms:
            if (cells := _cells.of_json(line, form.joints, form.kept)) is not None:
                return form.narrow % tuple(cells)
        if self._attempts and line.count(b":") > WIDE and b"\r" not in line[:-2]:
            self._attempts -= 1
            with suppress(ValueError, RecursionError):  # reading the line reports it
                self._learn(line)
        return line

    def _learn(self, line: bytes) -> None:
        record = json.loads(line.decode(), object_pairs_hook=_without_twins)
        if not isinstance(record, dict) or has_labels(record):
            return
        leaves: list[str | None] = []
        narrow = self._spell({f"{_MARK}{len(self._forms)}": None} | record, "", leaves)
        scalars = [found.span() for found in _SCALAR.finditer(line) if not found[1]]
        edges = [0, *(edge for span in scalars for edge in span), len(line)]
        joints = tuple(line[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        kept = bytes(key is None for key in leaves[1:])
        unread = [key for key in leaves if key is not None]
        if len(unread) > WIDE and len(kept) == len(scalars):
            marked = narrow.replace(":%b", ":0", 1).encode() + b"\n"
            self._forms.append(_Form(joints, kept, marked, unread))

    def _spell(self, value: Any, prefix: str | None, leaves: list[str | None]) -> str:
        """Each scalar adds to `leaves`: its key if it is left out. With no `prefix`, none is."""
        if isinstance(value, dict):
            return "{" + ",".join(self._members(value, prefix, leaves)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(self._spell(item, None, leaves) for item in value) + "]"
        leaves.append(None)
        return "%b"

    def _members(
        self, record: dict[str, Any], prefix: str | None, leaves: list[str | None]
    ) -> Iterator[str]:
        if prefix and ("_type" in record or prefix.count(".") > WIDE):
            prefix = None
        for name, value in record.items():
            key = None if prefix is None else prefix + name
            if key and type(value) in (int, float) and not is_needed(key, self._wanted):
                leaves.append(key)
            else:
                inner = self._spell(value, None if key is None else f"{key}.", leaves)
                yield f"{json.dumps(name).replace('%', '%%')}:{inner}"

    def finish(self, table: Table) -> None:
        unread = defaultdict(list)
        for number, form in enumerate(self._forms):
            if marks := table.columns.pop(f"{_MARK}{number}", None):
                for key in form.unread:
                    unread[key].append(marks.points()[0])
        table.add_unread(unread)


def _without_twins(members: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(members)
    if len(record) < len(members) or any(key.startswith(_MARK) for key in record):
        raise ValueError("the keys do not tell the scalars apart")
    return record
