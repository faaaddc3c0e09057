"""From a table to curves: which column counts the steps, and which rows are one run."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from parity_cli.model.curves import EXACT, Curve, CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import Steps, Values
from parity_cli.model.source import Location
from parity_cli.model.steps import LARGEST_STEP
from parity_cli.model.wording import count
from parity_cli.readers.curves import names, ranks
from parity_cli.readers.curves.assembly import Reading, make_curve, matching_runs
from parity_cli.readers.curves.nulls import Sparsity, due_steps
from parity_cli.readers.curves.precision import infer_precision
from parity_cli.readers.curves.table import INPUT_HASH, RANK, Rows, Table
from parity_cli.readers.curves.wanted import only_listed
from parity_cli.readers.passes import has_several

_BOOKKEEPING = ("_runtime", "_timestamp")
_UNLABELLED = "unlabelled"

Runs = dict[str, list[Curve]]


@dataclass
class Tabular(Reading):
    """A reading whose format may fill a table, and have it made into curves."""

    table: Table = field(default_factory=Table)
    fixed_format: bool = False  # the writer prints a fixed number of digits
    epochs_as_steps: bool = True  # where no step was logged
    empty_may_be_nan: bool = True
    step_key: str | None = None  # where the format settles it

    def part(self, file: Location) -> "Tabular":
        """For one file of several: a table of its own, and the same problems and notes."""
        return dataclasses.replace(self, source=file, table=Table())

    def _survey(self) -> None:
        filled = [key for key, column in self.table.columns.items() if column.parts]
        step_keys = [self.step_key] if self.step_key in filled else names.step_keys(filled)
        step_keys = step_keys or [key for key in filled if self._counts_steps(key)][:1]
        self._counters = {key: self._spread(key) for key in step_keys}
        self._keys = [key for key in filled if key not in (*step_keys, *_BOOKKEEPING)]
        blank = (key for key, c in self.table.columns.items() if c.nulls or c.empties)
        self._keys += [key for key in blank if key not in filled and names.names_a_role(key)]
        self.empty = [k for k, c in self.table.columns.items() if not (c.parts or c.unreadable)]
        self._epoch_key = next((key for key in filled if names.core(key) == "epoch"), None)
        self._epochs = self._spread(self._epoch_key)
        self._run_of = np.full(self.table.row_count, len(self.table.runs))  # the last is unlabelled
        for number, rows in enumerate(self.table.runs.values()):
            self._run_of[rows] = number
        self._lacks: dict[str, tuple[Rows, Rows]] = {}
        self._flaws: dict[str, EvidenceError] = {}
        self._listed: dict[bytes, Curve] = {}  # by their rows
        self._last_rows: tuple[Rows | None, bytes] = None, b""

    def _counts_steps(self, key: str) -> bool:
        if not (self.epochs_as_steps and names.may_count_steps(key)):
            return False
        _, counts = self.table.columns[key].points()
        return len(counts) > 2 and bool(_is_whole(counts).all() and (np.diff(counts) > 0).all())

    def curve_set(self) -> CurveSet:
        labels = list(self.table.runs)
        are_ranks = all(label.startswith(RANK) for label in labels)
        # One name serves both sides, and says nothing against a log that only names its ranks.
        if self.run and are_ranks and not matching_runs(labels, self.run):
            self.run = self.run if labels and self.run.startswith(RANK) else None
        runs = self._runs()
        if are_ranks and len(labels) > 1 and not self.run and ranks.agree(runs):
            return self._as_one_run(runs)
        if len(runs) == 1:
            (curves,) = runs.values()
            chosen = self.chosen_run(labels, list(runs)) if self.run else None
            return replace(self.finish(curves), input_hashes=self._input_hashes(), run=chosen)
        found = self.finish_runs(
            {name: _named(name, runs.get(name, [])) for name in (*labels, *runs)}
        )
        if are_ranks and found.runs:
            return replace(found, ranks={name: self.finish(runs[name]) for name in found.runs})
        return found

    def _as_one_run(self, runs: Runs) -> CurveSet:
        found = replace(self.finish(ranks.merged(runs)), input_hashes=self._input_hashes())
        if not any(map(has_several, found.curves.values())):
            return found
        filled = (name for name, curves in runs.items() if any(len(c.steps) for c in curves))
        return replace(found, ranks={name: self.finish(runs[name]) for name in filled})

    def curves(self) -> list[Curve]:
        """Of all the rows. What is wrong with them goes to the reading."""
        self._survey()
        curves = [self._curve(key, *self.table.columns[key].points()) for key in self._keys]
        self._report()
        return curves

    def _input_hashes(self) -> dict[int, list[object]]:
        """For every step, where the rows are those of case evidence."""
        if not self.table.input_hashes:
            return {}
        _, steps = self._steps(INPUT_HASH, np.arange(self.table.row_count))
        rows = np.flatnonzero(_is_whole(steps)).tolist()
        hashes = {}
        for step, adjacent in groupby(rows, lambda row: int(steps[row])):  # a restart replaces them
            hashes[step] = [self.table.input_hashes.get(row) for row in adjacent]
        return hashes

    def _runs(self) -> Runs:
        if len(self.table.runs) < 2:
            return {next(iter(self.table.runs), ""): self.curves()}
        self._survey()
        labels = [*self.table.runs, _UNLABELLED]
        runs = {labels[number]: curves for number, curves in self._split().items()}
        self._report()
        idle = [n for n in runs if n.startswith(RANK) and ranks.computes_no_loss(runs[n])]
        if idle and len(idle) < len(runs):
            self.notes.append(f"left out {count(len(idle), 'rank')} whose loss is always -1")
            runs = {name: runs[name] for name in runs if name not in idle}
        return runs or {"": []}

    def _split(self) -> dict[int, list[Curve]]:
        """The curves of each run."""
        groups = defaultdict(list)
        for key in self._keys:
            column = self.table.columns[key]
            rows, values = column.points()
            order = np.argsort(self._run_of[rows], kind="stable")
            numbers, starts = np.unique(self._run_of[rows[order]], return_index=True)
            for number, chosen in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
                groups[number].append(self._curve(key, rows[chosen], values[chosen]))
            # A run with nothing but nulls must not hide behind the others.
            nulls = self._lacking(key)[0] if len(rows) else np.array(column.nulls, np.int64)
            for number in np.setdiff1d(self._run_of[nulls], numbers).tolist():
                _, steps = self._steps(key, nulls[self._run_of[nulls] == number])
                lost = tuple(np.unique(_whole(steps)).tolist())
                groups[number].append(replace(make_curve(key, [], []), null_steps=lost))
        return dict(sorted(groups.items()))

    def _spread(self, key: str | None) -> Values:
        """A column's number in every row of the table, NaN where it has none."""
        spread = np.full(self.table.row_count, np.nan)
        if key is not None:
            rows, values = self.table.columns[key].points()
            spread[rows] = values
        return spread

    def _curve(self, key: str, rows: Rows, values: Values) -> Curve:
        if not self.table.columns[key].unread:
            return self._read_curve(key, rows, values)
        if rows is not self._last_rows[0]:  # columns that are filled alike mostly share theirs
            self._last_rows = rows, rows.tobytes()
        if (curve := self._listed.get(way := self._last_rows[1])) is None:
            notes = len(self.notes)
            curve = only_listed(self._read_curve(key, rows, values))
            if key not in self._flaws and notes == len(self.notes):
                self._listed[way] = curve
        return replace(curve, key=key)

    def _read_curve(self, key: str, rows: Rows, values: Values) -> Curve:
        if not len(rows):
            return make_curve(key, [], [])
        printed = self.table.columns[key].printing.precision(self.fixed_format)
        precision = EXACT if self.table.input_hashes else printed or infer_precision(values)
        step_key, steps = self._steps(key, rows)
        if step_key is None:
            self._flag_stepless_nulls(key, rows)
            curve = make_curve(key, steps, values, precision)
            return replace(curve, has_steps=False, epochs=self._epochs_of(rows))
        placed = _is_whole(steps)
        if not placed.all():
            if self._sums_up(step_key, rows[~placed]) and np.isfinite(values[~placed]).all():
                self._remark(key, "the closing summary has no step, and is not a point")
            else:
                self._flag_unplaced(key, step_key, rows[~placed])
        curve = replace(
            make_curve(key, steps[placed], values[placed], precision), step_key=step_key
        )
        if np.array_equal(curve.steps, steps):
            curve = replace(curve, epochs=self._epochs_of(rows))
        return replace(curve, null_steps=self._null_steps(curve, rows))

    def _epochs_of(self, rows: Rows) -> Values | None:
        if self._epoch_key is None:
            return None
        epochs = self._epochs[rows]
        return epochs if np.isfinite(epochs).all() and (np.diff(epochs) >= 0).all() else None

    def _sums_up(self, step_key: str, rows: Rows) -> bool:
        """Whether rows that follow the last step say so in its place, or have keys of their own."""
        counter = self.table.columns[step_key]
        last = counter.points()[0][-1]
        if rows[0] <= last:
            return False
        if counter.unreadable:
            row, text = counter.first_unreadable
            return bool(row > last) and not names.SUMMARIES.isdisjoint(names.words(text))
        own_keys = (column.first_row() == rows[0] for column in self.table.columns.values())
        return len(rows) == 1 and any(own_keys)

    @cached_property
    def _sparsity(self) -> Sparsity:
        return Sparsity(self.table)

    def _lacking(self, key: str, beside: Rows | None = None) -> tuple[Rows, Rows]:
        """The rows where `key` is null, and those where it is empty, in the run of `beside`."""
        if key not in self._lacks:
            column = self.table.columns[key]
            nulls = np.array(column.nulls, np.int64)
            empties = np.concatenate(
                [nulls[:0], *(column.empties if self.empty_may_be_nan else ())]
            )
            if len(nulls) or len(empties):
                nulls, empties = self._sparsity.own_rows(column.points()[0], nulls, empties)
            self._lacks[key] = nulls, empties
        nulls, empties = self._lacks[key]
        if beside is None or len(self.table.runs) < 2:
            return nulls, empties
        run = self._run_of[beside[0]]
        return nulls[self._run_of[nulls] == run], empties[self._run_of[empties] == run]

    def _null_steps(self, curve: Curve, rows: Rows) -> tuple[int, ...]:
        nulls, empties = self._lacking(curve.key, rows)
        if len(curve.steps) < 3 and not names.names_a_role(curve.key):  # it shows no interval
            empties = empties[:0]
        if not len(curve.steps) or not (len(nulls) or len(empties)):
            return ()
        counter = self._counters.get(curve.step_key or "", self._epochs)
        due = due_steps(curve.steps, _whole(counter[nulls]), _whole(counter[empties]))
        # Lightning writes rows that hold only a step and an epoch.
        lacking = nulls if self._epoch_key else np.concatenate([nulls, empties])
        lacking = lacking[_is_whole(counter[lacking])]
        shadowed = self._sparsity.shadowed_steps(counter, rows, lacking)
        return tuple(np.union1d(due, shadowed).tolist())

    def _flag_stepless_nulls(self, key: str, rows: Rows) -> None:
        """With no steps to place them at, the rows themselves show the logging interval."""
        nulls, empties = self._lacking(key, rows)
        if names.names_a_role(key) and (len(nulls) or len(empties)):
            own = np.sort(np.concatenate([rows, nulls, empties]))
            due = own[due_steps(*(own.searchsorted(part) for part in (rows, nulls, empties)))]
            if len(due := due[due > rows[0]]):
                self._flag(key, int(due[0]), f"{key} is null or empty, which may stand for NaN")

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
                if key in self._counters and self._sums_up(key, np.array([row])):
                    continue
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


def _whole(steps: Values) -> Steps:
    return steps[_is_whole(steps)].astype(np.int64)
