"""Which null or empty cells stand for a lost value.

Sparse tables hold one wherever a row logs something else. But orjson and JavaScript also write NaN
as null, and pandas as an empty cell, and that must not pass for a step that was never logged.
"""

import numpy as np

from parity_cli.model.run_curves import GRAD_NORM, LOSS, Mask, Steps, Values
from parity_cli.readers.curves import names
from parity_cli.readers.curves.table import Rows, Table


class Sparsity:
    """Which scalars stand beside which in the rows of a table."""

    def __init__(self, table: Table) -> None:
        filled = {key: column.points()[0] for key, column in table.columns.items()}
        # However wide a table is, its columns are filled in only a few ways.
        distinct = {id(rows): rows for rows in filled.values()}.values()
        self._patterns = list({rows.tobytes(): rows for rows in distinct}.values())
        evaluates, trains = np.zeros((2, table.row_count), bool)
        for key, rows in filled.items():
            if not names.EVALUATION.isdisjoint(names.words(key)):
                evaluates[rows] = True
            if any(names.role_rank(role, key) == 0 for role in (LOSS, GRAD_NORM)):
                trains[rows] = True
        self._only_evaluates = evaluates & ~trains

    def own_rows(self, logged: Rows, nulls: Rows, empties: Rows) -> tuple[Rows, Rows]:
        """Those that are not there for a scalar that the `logged` rows never hold.

        An empty cell is no loss in an evaluation's row either.
        """
        own, foreign = np.zeros((2, len(self._only_evaluates)), bool)
        own[logged] = True
        for rows in self._patterns:
            foreign[rows] |= not own[rows].any()
        return nulls[~foreign[nulls]], empties[~(foreign | self._only_evaluates)[empties]]

    def shadowed_steps(self, counter: Values, logged: Rows, lacking: Rows) -> Steps:
        """Steps with a number in one row, and none in a like row beside it or after it."""
        logged = logged[np.argsort(counter[logged], kind="stable")]
        twins = logged[(counter[logged].searchsorted(counter[lacking], "right") - 1).clip(min=0)]
        counted = np.flatnonzero(~np.isnan(counter))
        stretch = np.zeros(len(counter), np.int64)  # of rows with one step
        stretch[counted[1:]] = np.cumsum(np.diff(counter[counted]) != 0)
        alike: Mask = counter[twins] == counter[lacking]
        alike &= (lacking > twins) | (stretch[twins] == stretch[lacking])
        for rows in self._patterns if alike.any() else ():
            alike &= ~np.isin(lacking, rows) | np.isin(twins, rows)
        return counter[lacking[alike]].astype(np.int64)


def due_steps(logged: Steps, null: Steps, empty: Steps) -> Steps:
    """The steps without a number at which the logging interval called for one."""
    steps = np.setdiff1d(np.concatenate([null, empty]), logged)
    interval = int(np.median(np.diff(logged))) if len(logged) > 1 else 1
    if logged[0] <= interval > 1:  # the first value came on time
        steps = steps[steps > logged[0]]
    after = np.searchsorted(logged, steps)
    before = logged[(after - 1).clip(min=0)]
    # Intervals that start again in each epoch leave gaps of other lengths.
    regular = (logged[after.clip(max=len(logged) - 1)] - before) % interval == 0
    due: Steps = steps[((steps - before) % interval == 0) & (regular | np.isin(steps, null))]
    return due
