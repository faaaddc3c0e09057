"""A learning rate that is logged as a list, with one rate for each parameter group."""

from collections.abc import Sequence
from typing import Any

_MOST_GROUPS = 2_000  # a longer list is not a list of rates


def rates_by_group(key: str, cells: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """The columns `key`, `key[1]` and so on. A cell is "" where its row has fewer groups."""
    if list not in set(map(type, cells)):
        return {key: cells}
    rows = [c if isinstance(c, list) and 0 < len(c) <= _MOST_GROUPS else [c] for c in cells]
    return {
        f"{key}[{index}]" if index else key: [
            rates[index] if index < len(rates) else "" for rates in rows
        ]
        for index in range(max(map(len, rows)))
    }
