"""Tensors that repeat from layer to layer, gathered into families with the worst first."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from parity_cli.model.exhibits import ErrorCell, TensorRow
from parity_cli.model.names import pattern_of
from parity_cli.model.verdict import Verdict

PASS, FAIL = Verdict.PASS, Verdict.FAIL  # a member of an enum is slow to look up for every row
_SEVERITY = {verdict: verdict.severity if verdict else 0 for verdict in (None, *Verdict)}


class Family(NamedTuple):
    rows: list[TensorRow]  # the worst first
    failing: int


def family_of(row: TensorRow) -> tuple[str, str | None]:
    return pattern_of(row.name or ""), row.probe


def size(error: float | None) -> float:
    """An error as a sort key: NaN is the worst, and what was not measured the least."""
    if error is None:
        return 0.0
    return math.inf if math.isnan(error) else error


def worst_first(rows: Sequence[TensorRow]) -> list[TensorRow]:
    """By verdict, then by the `size` of error over limit, of rel_l2 and of max_abs."""
    if len(rows) < 2:
        return list(rows)
    import numpy as np

    keys = np.array(
        [
            [row.max_abs or 0.0 for row in rows],
            [row.rel_l2 or 0.0 for row in rows],
            [row.over_limit or 0.0 for row in rows],
            [_SEVERITY[row.verdict] for row in rows],
        ],
        float,
    )
    keys[np.isnan(keys)] = math.inf
    return [rows[at] for at in np.lexsort(-keys).tolist()]


def families(rows: Sequence[TensorRow]) -> list[Family]:
    members: dict[tuple[str, str | None], list[TensorRow]] = defaultdict(list)
    for row in worst_first(rows):
        members[family_of(row)].append(row)
    return [Family(rows, [row.verdict for row in rows].count(FAIL)) for rows in members.values()]


def error_cells(rows: Iterable[TensorRow]) -> list[ErrorCell]:
    """The judged rows as cells that are over the limit exactly where the row failed."""
    cells = []
    for row in rows:
        ratio = row.over_limit or 0.0
        if row.verdict is FAIL:
            ratio = ratio if ratio > 1 else math.inf
        elif row.verdict is PASS:
            ratio = ratio if ratio <= 1 else 1
        else:
            continue
        name = row.name or ""
        cells.append(ErrorCell(name=name, step=row.step, over_limit=ratio, rel_l2=row.rel_l2))
    return cells
