"""Which null cells stand for a lost value.

Sparse tables hold null wherever a row logs something else. But orjson, pandas and JavaScript
also write NaN as null, and that must not pass for a step that was never logged.
"""

import numpy as np
from numpy.typing import NDArray

from parity_cli.readers.curves.table import Rows, Table


def own_null_rows(table: Table, key: str) -> Rows:
    """The rows in which `key` is null, but for those that log scalars it never stands beside."""
    column = table.columns[key]
    own = np.zeros(table.row_count, bool)
    own[column.points()[0]] = True
    foreign = np.zeros(table.row_count, bool)
    for other in table.columns.values():
        if other.parts and not own[rows := other.points()[0]].any():
            foreign[rows] = True
    nulls = np.array(column.nulls, np.int64)
    kept: Rows = nulls[~foreign[nulls]]
    return kept


def due_steps(logged: NDArray[np.int64], null: NDArray[np.int64]) -> tuple[int, ...]:
    """Those of the `null` steps at which the logging interval called for another value."""
    if not len(logged):
        return ()
    null = np.setdiff1d(null[null > logged[0]], logged)
    interval = int(np.median(np.diff(logged))) if len(logged) > 1 else 1
    since_last = null - logged[np.searchsorted(logged, null) - 1]
    return tuple(null[since_last % interval == 0].tolist())
