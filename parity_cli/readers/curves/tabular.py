"""From a table to curves: which column counts the steps, and which rows are one run."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import Values
from parity_cli.model.source import Location
from parity_cli.model.steps import LARGEST_STEP
from parity_cli.model.wording import count
from parity_cli.readers.curves import names
from parity_cli.readers.curves.assembly import Reading, make_curve
from parity_cli.readers.curves.nulls import due_steps, own_null_rows
from parity_cli.readers.curves.precision import EXACT, infer_precision
from parity_cli.readers.curves.table import INPUT_HASH, RANK, Rows, Table

_BOOKKEEPING = ("_runtime", "_timestamp")
_UNLABELLED = "unlabelled"

Runs = dict[str, list[Curve]]


@dataclass
class Tabular(Reading):
    """A reading whose format may fill a table, and have it made into curves."""

    table: Table = field(default_factory=Table)
    fixed_format: bool = False  # the writer prints a fixed number of digits
    epochs_as_steps: bool = True  # where no step was logged
    step_key: str | None = None  # where the format settles it

    def part(self, file: Location) -> "Tabular":
        """For one file of several: a table of its own, and the same problems and notes."""
        return replace(self, source=file, table=Table())

    def _survey(self) -> None:
        filled = [key for key, column in self.table.columns.items() if column.parts]
        step_keys = [self.step_key] if self.step_key in filled else names.step_keys(filled)
        self._counters = {key: self._spread(key) for key in step_keys}
        self._keys = [key for key in filled if key not in (*step_keys, *_BOOKKEEPING)]
        self._epoch_key = next((key for key in filled if names.core(key) == "epoch"), None)
        self._epochs = self._spread(self._epoch_key)
        self._run_of = np.full(self.table.row_count, len(self.table.runs))  # the last is unlabelled
        for number, rows in enumerate(self.table.runs.values()):
            self._run_of[rows] = number
        self._flaws: dict[str, EvidenceError] = {}

    def curve_set(self) -> CurveSet:
        runs = self._runs()
        if len(runs) == 1:
            (curves,) = runs.values()
            return replace(self.finish(curves), input_hashes=self._input_hashes())
        return self.finish_runs({name: _named(name, runs[name]) for name in runs})

    def curves(self) -> list[Curve]:
        """Of all the rows. What is wrong with them goes to the reading."""
        self._survey()
        curves = [self._curve(key, *self.table.columns[key].points()) for key in self._keys]
        self._report()
        return curves

    def _input_hashes(self) -> dict[int, object]:
        """For every step, where the rows are those of case evidence."""
        if not self.table.input_hashes:
            return {}
        _, steps = self._steps(INPUT_HASH, np.arange(self.table.row_count))
        rows = np.flatnonzero(_is_whole(steps)).tolist()
        return {int(steps[row]): self.table.input_hashes.get(row) for row in rows}

    def _runs(self) -> Runs:
        """Ranks that only repeat each other are one run."""
        if len(self.table.runs) < 2:
            return {"": self.curves()}
        self._survey()
        labels = [*self.table.runs, _UNLABELLED]
        runs = {labels[number]: curves for number, curves in self._split(self._run_of).items()}
        idle = [name for name in runs if _computes_no_loss(name, runs[name])]
        if idle and len(idle) < len(runs):
            self.notes.append(f"left out {count(len(idle), 'rank')} whose loss is always -1")
            runs = {name: runs[name] for name in runs if name not in idle}
        ranks = all(name.startswith(RANK) for name in self.table.runs)
        if ranks and self.run not in runs and _agree(runs):
            kept = np.isin(self._run_of, [labels.index(name) for name in runs])
            merged = self._split(kept.astype(np.int64)).get(1, [])
            # Without steps, a repeat could not be told from a new row.
            runs = {"": merged if self._counters else max(runs.values(), key=len, default=[])}
        self._report()
        return runs or {"": []}

    def _split(self, group_of: Rows) -> dict[int, list[Curve]]:
        """The curves of each group of rows."""
        groups = defaultdict(list)
        for key in self._keys:
            rows, values = self.table.columns[key].points()
            order = np.argsort(group_of[rows], kind="stable")
            for chosen in np.split(order, np.flatnonzero(np.diff(group_of[rows[order]])) + 1):
                group = int(group_of[rows[chosen[0]]])
                groups[group].append(self._curve(key, rows[chosen], values[chosen]))
        return dict(sorted(groups.items()))

    def _spread(self, key: str | None) -> Values:
        """A column's number in every row of the table, NaN where it has none."""
        spread = np.full(self.table.row_count, np.nan)
        if key is not None:
            rows, values = self.table.columns[key].points()
            spread[rows] = values
        return spread

    def _curve(self, key: str, rows: Rows, values: Values) -> Curve:
        printed = self.table.columns[key].printing.precision(self.fixed_format)
        precision = EXACT if self.table.input_hashes else printed or infer_precision(values)
        step_key, steps = self._steps(key, rows)
        if step_key is None:
            return replace(make_curve(key, steps, values, precision), has_steps=False)
        placed = _is_whole(steps)
        if not placed.all():
            self._flag_unplaced(key, step_key, rows[~placed])
        curve = replace(
            make_curve(key, steps[placed], values[placed], precision), step_key=step_key
        )
        return replace(curve, null_steps=self._null_steps(curve, rows))

    def _null_steps(self, curve: Curve, rows: Rows) -> tuple[int, ...]:
        if not self.table.columns[curve.key].nulls or curve.step_key not in self._counters:
            return ()
        nulls = own_null_rows(self.table, curve.key)
        nulls = nulls[np.isin(self._run_of[nulls], self._run_of[rows])]
        steps = self._counters[curve.step_key][nulls]
        return due_steps(curve.steps, steps[_is_whole(steps)].astype(np.int64))

    def _steps(self, key: str, rows: Rows) -> tuple[str | None, Values]:
        epochs = self._epochs[rows]
        for step_key, counter in self._counters.items():
            steps = counter[rows]
            if 2 * np.count_nonzero(_is_whole(steps)) < len(rows):
                continue
            if np.any((steps[1:] < steps[:-1]) & (epochs[1:] > epochs[:-1])):
                self._remark(key, f"{step_key} starts again in each epoch, so it is not the step")
            elif len(rows) > 1 and self._stands_still(counter):
                self._remark(key, f"{step_key} never changes, so it is not the step")
            else:
                if step_key == names.LOG_CALLS:
                    self._remark(key, "steps are W&B's _step, which by default counts log calls")
                return step_key, steps
        counting = len(rows) > 1 and _is_whole(epochs).all() and np.all(epochs[1:] > epochs[:-1])
        if counting and self.epochs_as_steps and not self._counters:
            self._remark(key, "steps are epochs, since no step was logged")
            return self._epoch_key, epochs
        return None, np.arange(1.0, len(rows) + 1)

    def _stands_still(self, counter: Values) -> bool:
        """As a default of 0 does, or a planned total beside the true step."""
        least, most = np.nanmin(counter), np.nanmax(counter)
        return bool(least == most and (most == 0 or len(self._counters) > 1))

    def _remark(self, key: str, text: str) -> None:
        if names.names_a_role(key):
            self.notes.append(text)

    def _flag_unplaced(self, key: str, step_key: str, rows: Rows) -> None:
        if rows.tolist() == [0] and names.role_rank("loss", key) is None:
            self.notes.append(f"{key} in the first row has no step, and is not a point")
            return
        in_all = count(len(rows), "row")
        self._flag(key, int(rows[0]), f"{key} has no whole {step_key} beside it ({in_all} in all)")

    def _flag(self, key: str, row: int, problem: str) -> None:
        line = self.table.line_of(row)
        if line is None:
            problem = f"row {row + 1}: {problem}"
        flaw = EvidenceError(self.source, problem, "mend or remove that row", line=line)
        self._flaws.setdefault(key, flaw)

    def _report(self) -> None:
        """A flaw in a step, loss, gradient norm or rate blocks. In another column it is a note."""
        for key, column in self.table.columns.items():
            if column.unreadable and (column.parts or _is_plainly_judged(key)):
                row, text = column.first_unreadable
                cells = count(column.unreadable, "cell")
                self._flag(key, row, f"{key} is {text!r}, which is not a number ({cells} in all)")
            if column.nulls and column.parts:
                self._remark(key, f"{key}: null or N/A in {count(len(column.nulls), 'cell')}")
        for key, flaw in self._flaws.items():
            if key in self._counters or names.names_a_role(key):
                self.problems.append(flaw)
            else:
                self.notes.append(str(flaw))


def _named(run: str, curves: list[Curve]) -> list[Curve]:
    return [replace(curve, key=run + names.RUN_SEPARATOR + curve.key) for curve in curves]


def _is_plainly_judged(key: str) -> bool:
    return any(names.role_rank(role, key) == 0 for role in ("loss", "grad_norm"))


def _is_whole(steps: Values) -> NDArray[np.bool_]:
    whole: NDArray[np.bool_] = (steps == np.floor(steps)) & (np.abs(steps) <= LARGEST_STEP)
    return whole


def _computes_no_loss(run: str, curves: list[Curve]) -> bool:
    """torchtitan prints a loss of -1 on all pipeline stages but the last."""
    losses = [curve for curve in curves if curve.key == "loss"]
    return run.startswith(RANK) and any(np.all(curve.values == -1) for curve in losses)


def _agree(runs: Runs) -> bool:
    """Whether no two runs give a judged scalar different values at one step."""
    seen: dict[str, dict[int, str]] = {}
    lengths: dict[str, int] = {}
    for curve in (c for curves in runs.values() for c in curves if names.names_a_role(c.key)):
        values = seen.setdefault(curve.key, {})
        points = zip(curve.steps.tolist(), map(repr, curve.values.tolist()), strict=True)
        if any(values.setdefault(step, value) != value for step, value in points):
            return False
        length = len(curve.steps)
        if not curve.has_steps and lengths.setdefault(curve.key, length) != length:
            return False
    return True
