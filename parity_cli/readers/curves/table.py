"""Rows of named cells, gathered into columns of numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity_cli.model.run_curves import Values
from parity_cli.readers import limits
from parity_cli.readers.curves import names
from parity_cli.readers.curves.precision import Printing
from parity_cli.readers.rates import rates_by_group

Rows = NDArray[np.int64]

RANK = "rank"
INPUT_HASH = "global_input_sha256"
_NARROW = 64  # columns
_PLACEHOLDERS = frozenset({"null", "none", "n/a", "na", "#n/a", "-", "--"})
_RUN_NAMES = frozenset({"run", "run id", "run name", "run uuid", "rank", "global rank"})
_PHASE_NAMES = frozenset({"mode", "split", "phase", "stage", "type", "event", "subset"})
_APART = names.EVALUATION | {"summary", "final", "config"}  # phases that are not training
_TAG_NAMES = frozenset({"tag", "key", "name", "metric", "metric name"})
_OUT_OF = re.compile(r"(?<=\d) ?/ *\d+$")  # a step such as `702/1900`
_WRAPPED = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+)[,)].*")


def to_number(cell: object) -> float | None:
    if isinstance(cell, bool) or not isinstance(cell, int | float | str):
        return None
    if isinstance(cell, str) and "_" in cell:  # Python would read `1_0`
        return None
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return None


@dataclass
class Column:
    parts: list[tuple[Rows, Values]] = field(default_factory=list)
    printing: Printing = field(default_factory=Printing)
    nulls: list[int] = field(default_factory=list)  # the rows of cells such as null and N/A
    empties: list[Rows] = field(default_factory=list)  # in a wide table, kept for roles only
    unreadable: int = 0
    first_unreadable: tuple[int, str] = (0, "")  # its row and text
    unread: bool = False  # only its rows are known, and its values are zeros

    def add(self, rows: Rows, cells: Sequence[Any]) -> None:
        if "" in cells:
            filled = [index for index, cell in enumerate(cells) if cell != ""]
            rows, cells = rows[filled], [cells[index] for index in filled]
        if not cells:
            return
        kinds = set(map(type, cells))
        if kinds <= {float, int} or (kinds == {str} and "_" not in "".join(cells)):
            with suppress(ValueError, OverflowError):
                self._keep(rows, cells)
                return
        self._add_one_by_one(rows, cells)

    def _add_one_by_one(self, rows: Rows, cells: Sequence[Any]) -> None:
        kept, numbers = [], []
        for row, cell in zip(rows.tolist(), map(_unwrap, cells), strict=True):
            if to_number(cell) is not None:
                kept.append(row)
                numbers.append(cell)
            elif cell is None or (isinstance(cell, str) and cell.lower() in _PLACEHOLDERS):
                self.nulls.append(row)
            elif cell != "":
                if not self.unreadable:
                    self.first_unreadable = (row, str(cell)[:40])
                self.unreadable += 1
        if kept:
            self._keep(np.array(kept, np.int64), numbers)

    def _keep(self, rows: Rows, numbers: Sequence[Any]) -> None:
        self.parts.append((rows, np.fromiter(map(float, numbers), np.float64, len(numbers))))
        self.printing.watch(numbers)

    def first_row(self) -> int | None:
        """Of those that hold a number or text."""
        text = [self.first_unreadable[0]] if self.unreadable else []
        return min([*self.points()[0][:1].tolist(), *text], default=None)

    def points(self) -> tuple[Rows, Values]:
        """The rows that hold a number, in order, and the numbers."""
        if not self.parts:
            return np.empty(0, np.int64), np.empty(0)
        if len(self.parts) > 1:
            rows, values = (np.concatenate(part) for part in zip(*self.parts, strict=True))
            order = np.argsort(rows, kind="stable")
            self.parts = [(rows[order], values[order])]
        return self.parts[0]


def _unwrap(cell: object) -> object:
    """The scalar in `[0.1]`, `tensor(0.1)` or padded text."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if not isinstance(cell, str):
        return cell
    wrapped = _WRAPPED.fullmatch(cell.strip())
    return wrapped[1] if wrapped else cell.strip()


class Table:
    """Columns by key. Nested keys are joined with dots."""

    def __init__(self) -> None:
        self.columns: dict[str, Column] = defaultdict(Column)
        self.runs: dict[str, list[int]] = defaultdict(list)  # name of a run or rank -> its rows
        self.input_hashes: dict[int, object] = {}  # by row
        self._lines: list[Sequence[int | None]] = []
        self.row_count = 0

    def line_of(self, row: int) -> int | None:
        for lines in self._lines:
            if row < len(lines):
                return lines[row]
            row -= len(lines)
        return None

    def add_records(
        self, records: Sequence[Mapping[str, Any]], lines: Sequence[int] | None = None
    ) -> None:
        self._add_nested("", self._new_rows(len(records), lines), records, 0)

    def add_columns(self, cells: Mapping[str, Sequence[Any]], lines: Sequence[int] | None) -> None:
        """Columns of equal length, or with no cells where `add_unread` follows."""
        length = len(next(iter(cells.values()), ()))
        self._add_alike("", self._new_rows(length, lines), dict(cells), 0)

    def add_unread(self, numbered: Mapping[str, list[Rows]]) -> None:
        """The rows whose numbers were passed over. Columns that are filled alike share them."""
        shared: dict[object, Rows] = {}
        for key, parts in numbered.items():
            column = self.columns[key]
            read = column.points()[0]
            if (way := (read.tobytes(), *map(id, parts))) not in shared:
                shared[way] = np.sort(np.concatenate([read, *parts]))
            column.parts = [(shared[way], np.broadcast_to(0.0, len(shared[way])))]
            column.unread = True

    def _new_rows(self, length: int, lines: Sequence[int] | None) -> Rows:
        self._lines.append([None] * length if lines is None else lines)
        self.row_count += length
        return np.arange(self.row_count - length, self.row_count, dtype=np.int64)

    def _add_nested(
        self, prefix: str, rows: Rows, records: Sequence[Mapping[str, Any]], depth: int
    ) -> None:
        for keys, chosen in _positions([tuple(record) for record in records]).items():
            # W&B's histograms and media are objects with a `_type`.
            if not (prefix and "_type" in keys):
                cells = zip(*[records[index].values() for index in chosen], strict=True)
                self._add_alike(prefix, rows[chosen], dict(zip(keys, cells, strict=True)), depth)

    def _add_alike(
        self, prefix: str, rows: Rows, cells: dict[str, Sequence[Any]], depth: int
    ) -> None:
        """Rows that have the same keys."""
        if not prefix:
            self._take_runs(rows, cells)
            if self._split_by_label(rows, cells):
                return
        for key, column in cells.items():
            self._add_column(prefix + key, rows, column, depth)

    def _add_column(self, key: str, rows: Rows, cells: Sequence[Any], depth: int) -> None:
        if not len(cells):
            if len(rows):
                self.columns.setdefault(key, Column())  # it keeps its place
            return
        if key.lower() == INPUT_HASH:
            self.input_hashes.update(zip(rows.tolist(), cells, strict=True))
            return
        if isinstance(cells[0], str) and "/" in cells[0] and names.step_keys([key]):
            cells = [_OUT_OF.sub("", cell) if isinstance(cell, str) else cell for cell in cells]
        if "" in cells and (len(self.columns) <= _NARROW or names.names_a_role(key)):
            self.columns[key].empties.append(rows[[cell == "" for cell in cells]])
        if names.role_rank("lr", key) is not None:
            groups = rates_by_group(key, cells)
            cells = groups.pop(key)
            for name, rates in groups.items():
                self.columns[name].add(rows, rates)
        nested = _objects_in(cells) if depth < limits.NESTING.most else []
        if nested:
            self._add_nested(f"{key}.", rows[nested], [cells[i] for i in nested], depth + 1)
            cells = ["" if isinstance(cell, dict) else cell for cell in cells]
        self.columns[key].add(rows, cells)

    def _take_runs(self, rows: Rows, cells: dict[str, Sequence[Any]]) -> None:
        keys = [key for key in cells if names.plain(key) in _RUN_NAMES and _are_ids(cells[key])]
        labels = [
            [f"{RANK}{cell}" if RANK in key.lower() else str(cell) for cell in cells.pop(key)]
            for key in keys
        ]
        for row, label in zip(rows.tolist(), zip(*labels, strict=True), strict=False):
            self.runs["/".join(label)].append(row)

    def _split_by_label(self, rows: Rows, cells: dict[str, Sequence[Any]]) -> bool:
        """Handle rows that name their own metric, or say that they are an evaluation."""
        tag, phase = _labels_named(_TAG_NAMES, cells), _labels_named(_PHASE_NAMES, cells)
        value = next((key for key in cells if names.plain(key) == "value"), None)
        if tag is None or value is None:
            tag = value = None
        if tag is None and phase is None:
            return False
        prefixes = [""] * len(rows) if phase is None else map(_evaluation_prefix, cells.pop(phase))
        tags = [""] * len(rows) if tag is None else [str(cell).strip() for cell in cells.pop(tag)]
        steps = names.step_keys(cells)
        for (prefix, name), chosen in _positions(list(zip(prefixes, tags, strict=True))).items():
            for key, column in cells.items():
                own = name if key == value and name else key
                own = own if key in steps else prefix + own
                self._add_column(own, rows[chosen], [column[index] for index in chosen], 0)
        return True


def has_labels(keys: Iterable[str]) -> bool:
    """Whether a row's cells may say under which keys its numbers go."""
    plain = set(map(names.plain, keys))
    return bool(plain & _PHASE_NAMES or ("value" in plain and plain & _TAG_NAMES))


def _are_ids(cells: Sequence[Any]) -> bool:
    """As opposed to a measured `rank`, or a nested `run`."""
    fractions = (number % 1 for number in map(to_number, cells) if number)
    return not _objects_in(cells) and not any(fractions)


def _labels_named(wanted: frozenset[str], cells: Mapping[str, Sequence[Any]]) -> str | None:
    """The key of a column of words that has one of these names."""
    named = (key for key in cells if names.plain(key) in wanted and not _objects_in(cells[key]))
    return next((key for key in named if to_number(cells[key][0]) is None), None)


def _evaluation_prefix(phase: object) -> str:
    name = str(phase).strip()
    return "" if _APART.isdisjoint(names.words(name)) else f"{name}/"


def _objects_in(column: Sequence[Any]) -> list[int]:
    if dict not in set(map(type, column)):
        return []
    return [index for index, cell in enumerate(column) if isinstance(cell, dict)]


def _positions(labels: Sequence[Any]) -> dict[Any, list[int]]:
    positions = defaultdict(list)
    for index, label in enumerate(labels):
        positions[label].append(index)
    return positions
