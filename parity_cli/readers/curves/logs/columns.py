"""A table inside a log: one line of names, and rows of bare numbers among other output."""

import re

from parity_cli.readers.curves.logs.vocabulary import RANK, counter_in, loss_rank

ROW_START = re.compile(r"\n[ \t\r|│]*(?=\d)")
_CELL = re.compile(r"[-+]?(?:\d[\w.,:/%+-]*|nan|inf)|N/A|None|-+", re.IGNORECASE)
_WIDE_GAP, _ANY_GAP = re.compile(r"\s*[|│┃\t]\s*|\s\s+"), re.compile(r"[\s|│┃]+")
_NOT_A_HEADER = re.compile(r"(?<!\S)\d|[=,]")
_FINISHED_BAR = re.compile(r": 100%.*")  # a row may be a bar's title, redrawn until then
_LONGEST = 400


def column_names(line: str) -> list[str] | None:
    """If the line names a counter and a loss, and holds no number."""
    if ":" in line or len(line) > _LONGEST or _NOT_A_HEADER.search(line):
        return None
    for gap in (_WIDE_GAP, _ANY_GAP):
        names = list(filter(None, gap.split(line.strip())))
        counted = any(counter_in(name) not in (None, RANK) for name in names[:2])
        if counted and any(loss_rank(name) is not None for name in names):
            return names
    return None


def with_names(line: str, names: list[str]) -> str:
    """A row as `name: cell` fields. Any other line is returned as it is."""
    cells = list(filter(None, _ANY_GAP.split(_FINISHED_BAR.sub("", line[: 2 * _LONGEST]))))
    if len(cells) != len(names) or not all(map(_CELL.fullmatch, cells)):
        return line
    return " | ".join(f"{name}: {cell}" for name, cell in zip(names, cells, strict=True))
