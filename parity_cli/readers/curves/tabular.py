"""From a table to curves: which column counts the steps, and which rows are one run."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parity_cli.model.curves import Curve, CurveSet, Precision
from parity_cli.model.errors import EvidenceError
from parity_cli.model.wording import count
from parity_cli.readers.curves import names
from parity_cli.readers.curves.assembly import RUN_SEPARATOR, Reading, make_curve
from parity_cli.readers.curves.precision import EXACT, Values, infer_precision
from parity_cli.readers.curves.roles import TRAINING_ROLES
from parity_cli.readers.curves.table import Rows, Table

_LARGEST_STEP = 2**53
_BOOKKEEPING = ("_runtime", "_timestamp")
_MOST_RUNS = 4096


@dataclass
class Tabular:
    """One table, read as curves."""

    table: Table
    reading: Reading
    fixed_format: bool = False  # the writer prints a fixed number of digits
    step_key: str | None = None  # where the format settles it

    def __post_init__(self) -> None:
        filled = [key for key, column in self.table.columns.items() if column.parts]
        self._step_keys = [self.step_key] if self.step_key in filled else names.step_keys(filled)
        self._keys = [key for key in filled if key not in (*self._step_keys, *_BOOKKEEPING)]
        self._counters = {key: self._spread(key) for key in self._step_keys}
        epoch = next((key for key in filled if names.core(key) == "epoch"), None)
        self._epoch = None if epoch is None else (epoch, self._spread(epoch))
        self._flaws: dict[str, EvidenceError] = {}
        self._remarks: dict[str, str] = {}

    def curve_set(self, run: str | None = None) -> CurveSet:
        runs = self._distinct_runs(run)
        if len(runs) > 1:
            return self.finish(lambda: self.reading.finish_runs(runs, run))
        curves = self.curves(next(iter(runs), None))
        return self.finish(lambda: self.reading.finish(curves))

    def finish(self, assemble: Callable[[], CurveSet]) -> CurveSet:
        """A flaw in a column that is judged blocks. In any other column it is a note."""
        for key, column in self.table.columns.items():
            if column.unreadable and (column.parts or names.role_rank("loss", key) == 0):
                row, text = column.first_unreadable
                cells = count(column.unreadable, "cell")
                self._flag(key, row, f"{key} is {text!r}, which is not a number ({cells} in all)")
            if column.placeholders and column.parts and names.names_a_role(key):
                cells = count(column.placeholders, "cell")
                self.reading.notes.append(f"{key}: null or N/A in {cells}, read as not logged")
        for key, flaw in self._flaws.items():
            if key in self._step_keys or names.names_a_role(key):
                self.reading.problems.append(flaw)
            else:
                self.reading.notes.append(str(flaw))
        found = assemble()
        taken = [key for role, key in found.roles.items() if role in TRAINING_ROLES]
        remarks = [text for key, text in self._remarks.items() if key in taken]
        return replace(found, notes=list(dict.fromkeys(found.notes + remarks)))

    def curves(self, run: str | None = None) -> list[Curve]:
        curves = []
        for key in self._keys:
            rows, values = self.table.columns[key].points()
            if run is not None:
                chosen = np.isin(rows, self.table.runs[run])
                rows, values = rows[chosen], values[chosen]
            if len(rows):
                curves.append(self._curve(key, rows, values))
        return curves

    def _distinct_runs(self, wanted: str | None) -> dict[str, list[Curve]]:
        """Empty where the table is one run, as it is when its ranks only repeat each other."""
        if not 1 < len(self.table.runs) <= _MOST_RUNS:
            return {}
        runs = {name: self.curves(name) for name in self.table.runs}
        for name in [name for name in runs if _is_placeholder(name, runs[name])]:
            self.reading.notes.append(f"{name} has no loss of its own, and was left out")
            del runs[name]
        ranks = all(name.startswith("rank") for name in runs)
        if ranks and wanted not in runs and _agree(list(runs.values())):
            if len(runs) < len(self.table.runs):
                self.table.runs["ranks"] = [row for name in runs for row in self.table.runs[name]]
                return {"ranks": []}
            return {}
        return {
            name: [replace(curve, key=name + RUN_SEPARATOR + curve.key) for curve in curves]
            for name, curves in runs.items()
        }

    def _spread(self, key: str) -> Values:
        """A column's number in every row of the table, NaN where it has none."""
        spread = np.full(self.table.row_count, np.nan)
        rows, values = self.table.columns[key].points()
        spread[rows] = values
        return spread

    def _curve(self, key: str, rows: Rows, values: Values) -> Curve:
        precision = self._precision(key, values)
        step_key, steps = self._steps(key, rows)
        if steps is None:
            numbered = make_curve(key, np.arange(1, len(rows) + 1), values, precision)
            return replace(numbered, has_steps=False)
        placed = _is_whole(steps)
        if not placed.all():
            lost = rows[~placed]
            rows_in_all = count(len(lost), "row")
            problem = f"{key} has no whole number in {step_key} beside it ({rows_in_all} in all)"
            self._flag(key, int(lost[0]), problem)
        return replace(make_curve(key, steps[placed], values[placed], precision), step_key=step_key)

    def _precision(self, key: str, values: Values) -> Precision:
        if printed := self.table.columns[key].printing.precision(self.fixed_format):
            return printed
        inferred = infer_precision(values)
        # A schedule's values are short because they were chosen so.
        chosen = inferred.kind != "float32" and inferred.digits < 9
        return EXACT if chosen and names.role_rank("lr", key) is not None else inferred

    def _steps(self, key: str, rows: Rows) -> tuple[str | None, Values | None]:
        epochs = None if self._epoch is None else self._epoch[1][rows]
        for step_key, counter in self._counters.items():
            steps = counter[rows]
            if 2 * np.count_nonzero(_is_whole(steps)) < len(rows):
                continue
            if epochs is not None and np.any((steps[1:] < steps[:-1]) & (epochs[1:] > epochs[:-1])):
                self._remarks[key] = f"{step_key} starts again in each epoch, so it is not the step"
                continue
            if len(rows) > 1 and np.all(steps == steps[0]) and len(np.unique(counter)) == 1:
                self._remarks[key] = f"{step_key} never changes, so it is not the step"
                continue
            if step_key == names.LOG_CALLS:
                self._remarks[key] = "steps are W&B's _step, which by default counts log calls"
            return step_key, steps
        if self._epoch and epochs is not None and not self._counters and not self.fixed_format:
            counts_rows = _is_whole(epochs).all() and np.all(epochs[1:] > epochs[:-1])
            if counts_rows and len(rows) > 1:
                self._remarks[key] = "steps are epochs, since no step was logged"
                return self._epoch[0], epochs
        return None, None

    def _flag(self, key: str, row: int, problem: str) -> None:
        line = self.table.line_of(row)
        if line is None:
            problem = f"row {row + 1}: {problem}"
        flaw = EvidenceError(self.reading.source, problem, "mend or remove that row", line=line)
        self._flaws.setdefault(key, flaw)


def _is_whole(steps: Values) -> np.typing.NDArray[np.bool_]:
    return (steps == np.floor(steps)) & (np.abs(steps) <= _LARGEST_STEP)


def _is_placeholder(run: str, curves: list[Curve]) -> bool:
    """torchtitan prints a loss of -1 on pipeline stages that compute none."""
    losses = [curve for curve in curves if curve.key == "loss"]
    return run.startswith("rank") and any(np.all(curve.values == -1) for curve in losses)


def _agree(runs: list[list[Curve]]) -> bool:
    """Whether no two runs give a judged scalar different values at one step."""
    seen: dict[str, dict[int, str]] = {}
    for curves in runs:
        for curve in curves:
            if not names.names_a_role(curve.key):
                continue
            values = seen.setdefault(curve.key, {})
            points = zip(curve.steps.tolist(), map(repr, curve.values.tolist()), strict=True)
            if not curve.has_steps or any(values.setdefault(s, v) != v for s, v in points):
                return False
    return True
