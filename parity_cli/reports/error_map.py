"""The page's map of error over limit: by module and step, or at one step by kind and layer."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from parity_cli.model.exhibits import ErrorCell
from parity_cli.model.names import layer_of, pattern_of
from parity_cli.model.report import CheckResult
from parity_cli.reports.folding import error_cells, size
from parity_cli.reports.page_data import Allowance, label
from parity_cli.reports.phrases import number, times_limit

_MOST_ROWS = 96
_MOST_COLUMNS = 100
_REPLAYS = ("models", "precision")
_TITLES = {"step": "Error by module and step", "layer": "Error by layer"}
_WITHIN = ["equal", "within the limit"]
# Where the three shades of failure part, and what they are called.
_BY_LIMIT = (10, 1_000), ["up to 10× the limit", "up to 1,000×", "more"]
_BY_REL_L2 = (1e-4, 1e-2), ["differs, rel. L2 up to 1e-4", "up to 1e-2", "more"]

_Placed = tuple[str, int | None, ErrorCell]  # row, column, cell


def error_map(check: CheckResult, allowance: Allowance) -> dict[str, Any] | None:
    """None where there is no error to show, or too few cells for a picture to help."""
    cells = check.error_map or error_cells(check.tensors)
    axis, placed = _by_module(cells) if check.name in _REPLAYS else _placed(cells)
    if not any(cell.over_limit for _, _, cell in placed) or len(placed) < 4:
        return None
    side = max(math.isqrt(allowance.map_cells), 2)
    row_of, rows = _rows([row for row, _, _ in placed], min(side, _MOST_ROWS))
    column_of, columns = _columns([column for _, column, _ in placed], min(side, _MOST_COLUMNS))
    merged = defaultdict(list)
    for row, column, cell in placed:
        merged[row_of[row], column_of[column]].append(cell)
    worst = {at: max(members, key=_severity) for at, members in merged.items()}
    exact = not any(1 < cell.over_limit < math.inf for cell in worst.values())
    exact &= any(cell.over_limit == math.inf and cell.rel_l2 for cell in worst.values())
    return {
        "axis": axis,
        "title": "Error by module" if check.name in _REPLAYS else _TITLES[axis],
        "rows": list(map(label, rows)),
        "columns": columns,
        "shades": [*_WITHIN, *(_BY_REL_L2 if exact else _BY_LIMIT)[1]],
        "measure": "rel. L2" if exact else "error over limit",
        "cells": [
            [_drawn(worst.get((row, column)), exact) for column in range(len(columns))]
            for row in range(len(rows))
        ],
    }


def _placed(cells: Sequence[ErrorCell]) -> tuple[str, list[_Placed]]:
    if len({cell.step for cell in cells}) > 1:
        return "step", [(cell.name, cell.step, cell) for cell in cells]
    return "layer", [(pattern_of(c.name), at[1], c) for c in cells if (at := layer_of(c.name))]


def _by_module(cells: Sequence[ErrorCell]) -> tuple[str, list[_Placed]]:
    """A module outside the numbered layers has a last column of its own."""
    layers = ((cell, layer_of(cell.name)) for cell in cells)
    return "layer", [(pattern_of(cell.name), at[1] if at else None, cell) for cell, at in layers]


def _rows(names: list[str], most: int) -> tuple[dict[str, int], list[str]]:
    """Each name's row, and the rows' labels. Too many names are merged into their modules."""
    modules = {name: name for name in names}
    while len(distinct := list(dict.fromkeys(modules.values()))) > most:
        parents = {name: _parent(module) for name, module in modules.items()}
        if parents == modules:
            break
        modules = parents
    row_of, labels = _merged(distinct, most)
    return {name: row_of[module] for name, module in modules.items()}, labels


def _parent(module: str) -> str:
    """The module above, but never above a numbered layer or the top."""
    parent, _, last = module.rpartition(".")
    return module if last.isdigit() or not parent else parent


def _columns(positions: list[int | None], most: int) -> tuple[dict[int | None, int], list[str]]:
    ordered = sorted(set(positions), key=lambda at: math.inf if at is None else at)
    names = {at: "end" if at is None else str(at) for at in ordered}
    column_of, labels = _merged(list(names.values()), most)
    return {at: column_of[name] for at, name in names.items()}, labels


def _merged(names: list[str], most: int) -> tuple[dict[str, int], list[str]]:
    """At most `most` groups of neighbours: each name's group, and the groups' labels."""
    width = math.ceil(len(names) / most)
    groups = [names[start : start + width] for start in range(0, len(names), width)]
    labels = [group[0] if len(group) == 1 else f"{group[0]} … {group[-1]}" for group in groups]
    return {name: index // width for index, name in enumerate(names)}, labels


def _severity(cell: ErrorCell) -> tuple[float, float]:
    return size(cell.over_limit), size(cell.rel_l2)


def _drawn(cell: ErrorCell | None, exact: bool) -> tuple[int, str] | None:
    """A cell's shade, and its figure."""
    if cell is None:
        return None
    ratio = size(cell.over_limit)
    text = number(cell.rel_l2) if exact else times_limit(ratio)
    if ratio <= 1:
        return int(ratio > 0), text
    edges, value = (_BY_REL_L2[0], size(cell.rel_l2)) if exact else (_BY_LIMIT[0], ratio)
    return len(_WITHIN) + bisect.bisect_left(edges, value), text
