"""Tensors that repeat from layer to layer, gathered into families with the worst first."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from parity_cli.model.exhibits import ErrorCell, TensorRow
from parity_cli.model.names import pattern_of
from parity_cli.model.verdict import Verdict


class Family(NamedTuple):
    rows: list[TensorRow]  # the worst first

    @property
    def failing(self) -> int:
        return sum(row.verdict is Verdict.FAIL for row in self.rows)


def family_of(row: TensorRow) -> tuple[str, str | None]:
    return pattern_of(row.name or ""), row.probe


def size(error: float | None) -> float:
    """An error as a sort key: NaN is the worst, and what was not measured the least."""
    if error is None:
        return 0.0
    return math.inf if math.isnan(error) else error


def badness(row: TensorRow) -> tuple[int, float, float, float]:
    severity = row.verdict.severity if row.verdict else 0
    return severity, size(row.over_limit), size(row.rel_l2), size(row.max_abs)


def families(rows: Iterable[TensorRow]) -> list[Family]:
    members: dict[tuple[str, str | None], list[TensorRow]] = {}
    for row in sorted(rows, key=badness, reverse=True):
        members.setdefault(family_of(row), []).append(row)
    return list(map(Family, members.values()))


def error_cells(rows: Iterable[TensorRow]) -> list[ErrorCell]:
    """The judged rows as cells that are over the limit exactly where the row failed."""
    cells = []
    for row in rows:
        ratio = size(row.over_limit)
        if row.verdict is Verdict.FAIL:
            ratio = ratio if ratio > 1 else math.inf
        elif row.verdict is Verdict.PASS:
            ratio = min(ratio, 1)
        else:
            continue
        name = row.name or ""
        cells.append(ErrorCell(name=name, step=row.step, over_limit=ratio, rel_l2=row.rel_l2))
    return cells
