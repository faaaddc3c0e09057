"""A table inside a log: one line of names, and rows of bare numbers among other output."""

import re
from itertools import takewhile
from typing import NamedTuple

from parity_cli.readers.curves.logs.vocabulary import RANK, counter_in, loss_rank

ROW_START = re.compile(r"\n[ \t\r|│]*(?=\d)")
_CELL = re.compile(r"[-+]?(?:\d[\w.,:/%+-]*|nan|inf)|N/A|None|-+", re.IGNORECASE)
_WORD = re.compile(r"[^\s|│┃*]+")  # stars mark the best row
_PHRASE = re.compile(rf"{_WORD.pattern}(?: {_WORD.pattern})*")
_NOT_A_HEADER = re.compile(r"(?<!\S)\d|[=,]")
_BAR = re.compile(r": +(\d+)%")  # a row may be a bar's title, redrawn until it is full
_LONGEST = 400


class Column(NamedTuple):
    name: str
    start: int
    end: int


def column_names(line: str) -> list[Column] | None:
    """If the line names a counter and a loss, and holds no number."""
    if ":" in line or len(line) > _LONGEST or _NOT_A_HEADER.search(line):
        return None
    for words in (_PHRASE, _WORD):
        columns = [Column(name[0], *name.span()) for name in words.finditer(line)]
        counted = any(counter_in(column.name) not in (None, RANK) for column in columns[:2])
        if counted and any(loss_rank(column.name) is not None for column in columns):
            return columns
    return None


def with_names(line: str, columns: list[Column]) -> str:
    """A row as `name: cell` fields. Any other line is returned as it is."""
    row, *bar = _BAR.split(line[: 2 * _LONGEST])
    words = list(_WORD.finditer(row)) if bar[:1] in ([], ["100"]) else []
    cells = list(takewhile(lambda word: _CELL.fullmatch(word[0]), words))
    names = [column.name for column in columns]
    if len(cells) != len(columns):  # some are blank or text, so the rest go by what is above them
        cells = [word for word in words if _CELL.fullmatch(word[0])]
        above = [
            [c.name for c in columns if c.start < w.end() and w.start() < c.end] for w in cells
        ]
        names = [own[0] for own in above if len(own) == 1]
        aligned = len(set(names)) == len(cells) > 1 and counter_in(names[0])
        if not aligned or len(words) > len(columns):
            return line
    return " | ".join(f"{name}: {cell[0]}" for name, cell in zip(names, cells, strict=True))
