"""JSON Lines with one row for each step, read into columns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from parity_cli.model.curves import Curve
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import Mask, Steps, Values
from parity_cli.model.source import Location
from parity_cli.model.steps import LARGEST_STEP
from parity_cli.model.wording import count
from parity_cli.readers.json_text import read_rows
from parity_cli.readers.passes import as_pass, pass_rows, worth_keeping

try:
    from parity_cli.numerics import _cells
except ImportError:
    _cells = None  # type: ignore[assignment]

# A value of the wrong type is missing. It must not take the rest of its row with it.
Cell = float | bool | str | list[Any] | dict[str, Any] | None
Cells = Sequence[Any] | Values
_NUMBERS = (int, float)


class StepRow(msgspec.Struct, gc=False):
    step: int | float | None = None


Row = TypeVar("Row", bound=StepRow)


def cells_of(rows: list[Row], name: str) -> Cells:
    """One field of each row. As an array where all are numbers and the extension was built."""
    cells = _cells.column(rows, name) if _cells else [getattr(row, name) for row in rows]
    return np.frombuffer(cells) if isinstance(cells, bytes) else cells


def step_blocks(
    file: Location, kind: type[Row], problems: list[EvidenceError]
) -> Iterator[tuple[Steps, list[Row]]]:
    """Yield (steps, rows) block by block. Rows that have no step become one problem."""
    stepless: list[int] = []
    for lines, rows in read_rows(file, kind, problems):
        steps, _ = _numbers(cells_of(rows, "step"))
        whole = (np.abs(steps) < LARGEST_STEP) & (steps == np.floor(steps))
        if not whole.all():
            stepless += [line for line, good in zip(lines, whole, strict=True) if not good]
            rows = [row for row, good in zip(rows, whole, strict=True) if good]
        if rows:
            yield steps[whole].astype(np.int64), rows
    if stepless:
        problem = f"`step` is missing or not a whole number, in {count(len(stepless), 'row')}"
        problems.append(
            EvidenceError(file, problem, "give every row its optimizer step", line=stepless[0])
        )


def last_rows(steps: Steps, passes: list[Steps]) -> Steps | slice:
    """Selects the last row of each step that stands, in the order of the steps."""
    if not passes:
        return slice(None)
    last: Steps = passes[-1][np.append(np.diff(steps[passes[-1]]) != 0, True)]
    return last


def _absent(rows: int) -> tuple[Values, Mask]:
    return np.full(rows, np.nan), np.zeros(rows, bool)


def _numbers(cells: Cells) -> tuple[Values, Mask]:
    """The cells as floats, with NaN for those that are not numbers, and which ones are."""
    if isinstance(cells, np.ndarray):
        return cells, np.ones(len(cells), bool)
    if set(map(type, cells)).isdisjoint(_NUMBERS):
        return _absent(len(cells))
    usable = [type(cell) is float or (type(cell) is int and abs(cell) < 1e308) for cell in cells]
    values = [cell if good else np.nan for cell, good in zip(cells, usable, strict=True)]
    return np.array(values, np.float64), np.array(usable, bool)


class Table(msgspec.Struct):
    """Columns of numbers, filled block by block. A column may begin in any block."""

    _steps: list[Steps] = []
    _columns: dict[str, dict[int, tuple[Values, Mask]]] = {}

    def add(self, steps: Steps, columns: Mapping[str, Cells]) -> None:
        for key, cells in columns.items():
            values, present = _numbers(cells)
            if present.any():
                self._columns.setdefault(key, {})[len(self._steps)] = values, present
        self._steps.append(steps)

    @property
    def steps(self) -> Steps:
        """Of every row, in the file's order."""
        return np.concatenate([np.empty(0, np.int64), *self._steps])

    def passes(self) -> list[Steps]:
        """As `pass_rows`. Empty where the steps only rise."""
        steps = self.steps
        return [] if (steps[1:] > steps[:-1]).all() else pass_rows(steps)

    def curves(self, passes: list[Steps]) -> dict[str, Curve]:
        """Each column at the steps that stand, where all their rows hold a number."""
        steps, curves = self.steps, {}
        last = last_rows(steps, passes)
        for key in self._columns:
            values, present = self.column(key)
            kept, filled = present[last], [rows[present[rows]] for rows in passes]
            if passes:
                kept = ~np.isin(steps[last], steps[passes[-1][~present[passes[-1]]]])
            if kept.any():
                chosen = slice(None) if kept.all() else kept  # a slice copies nothing
                curves[key] = Curve(key, steps[last][chosen], values[last][chosen])
            if kept.any() and passes:
                filled[-1] = filled[-1][np.isin(steps[filled[-1]], curves[key].steps)]
                every = worth_keeping(as_pass(steps[rows], values[rows]) for rows in filled)
                curves[key] = replace(curves[key], passes=every, repeated=len(steps) - len(kept))
        return curves

    def column(self, key: str) -> tuple[Values, Mask]:
        """For every row: its value or NaN, and whether it holds a number."""
        filled = self._columns.get(key, {})
        blocks = [
            filled.get(index) or _absent(len(steps)) for index, steps in enumerate(self._steps)
        ]
        values, present = zip(_absent(0), *blocks, strict=True)
        return np.concatenate(values), np.concatenate(present)
