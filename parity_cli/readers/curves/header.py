"""Finding the header row of a delimited file, below any title rows."""

import csv
import re
from functools import lru_cache

from msgspec import Struct

from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.readers.curves import names
from parity_cli.readers.curves.lines import OPENING_CHARACTERS

NUMBER = lazy_regex(r"[-+]?(?:[.,]?\d[\d.,]*+(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE)
BARS = ("|", "│")
_RULE = lazy_regex(r"[\s:+]*[-=\u2500-\u257f]{2}[-=\u2500-\u257f\s:+]*|(\s*:?-:?\s*)+")
_EMPHASIS = lazy_regex(r"(\*\*?|`|__)(.+)\1")
_DELIMITERS = (",", "\t", ";", *BARS, None)  # None is any white space
_LINES_SEARCHED = 60
_ROWS_TO_NUMBERS = 3


class Header(Struct, frozen=True):
    line: int
    delimiter: str | None
    names: list[str]
    titles: bool  # there is text above it
    gap: int  # rows between it and the first numbers, such as a row of units

    def is_repeated_by(self, cells: list[str]) -> bool:
        width = len(self.names)
        return (
            cells[0].strip() == self.names[0] and list(map(str.strip, cells[:width])) == self.names
        )


def find_header(text: str, *, any_names: bool = False) -> Header | None:
    """The first row that names a step or a role and has numbers below it.

    With `any_names`, failing that, the first row of any names that has.
    """
    searched = min(_LINES_SEARCHED, text.count("\n", 0, OPENING_CHARACTERS) + 1 + _ROWS_TO_NUMBERS)
    headers = _likeliest_first(tuple(text.split("\n", searched)[:searched]))
    for header in headers:
        steps = names.step_keys(header.names)
        named = header.delimiter is not None and any(map(names.names_a_role, header.names))
        if (steps or named) and (len(header.names) > 1 or not header.titles):
            return header
    wide = (header for header in headers if header.delimiter and len(header.names) > 1)
    return next(wide, None) if any_names else None


@lru_cache(maxsize=2)  # finding, recognising and reading a file each ask
def _likeliest_first(lines: tuple[str, ...]) -> list[Header]:
    headers = (header for delimiter in _DELIMITERS for header in _headers(lines, delimiter))
    return sorted(headers, key=lambda h: (len(h.names) < 2, h.gap, h.line, -len(h.names)))


def is_rule(cells: list[str]) -> bool:
    """As below the header of a Markdown table, or around a printed one."""
    return bool(_RULE.fullmatch("".join(cells)[:200]))


def cells_between_bars(line: str, bar: str) -> list[str]:
    cells = (cell.strip().strip('"') for cell in line.replace("┃", "│").split(bar))
    return [marked[2] if (marked := _EMPHASIS.fullmatch(cell)) else cell for cell in cells]


def _headers(lines: tuple[str, ...], delimiter: str | None) -> list[Header]:
    split = ((number, _cells(line, delimiter)) for number, line in enumerate(lines, 1))
    rows = [(number, cells) for number, cells in split if any(cells) and not is_rule(cells)]
    headers = []
    for index, (number, cells) in enumerate(rows[:-1]):
        while not cells[-1]:
            cells = cells[:-1]
        if cells[0].startswith("#"):  # as NumPy writes a header
            cells = [name for name in (cells[0].lstrip("# "), *cells[1:]) if name or delimiter]
        if any(map(NUMBER.fullmatch, cells)):
            continue
        below = (row for _, row in rows[index + 1 : index + 1 + _ROWS_TO_NUMBERS])
        heads = [bool(cells) and _heads(cells, row, delimiter) for row in below]
        if any(heads):
            headers.append(Header(number, delimiter, cells, index > 0, gap=heads.index(True)))
    return headers


def _heads(cells: list[str], below: list[str], delimiter: str | None) -> bool:
    if len(below) < len(cells) or any(below[len(cells) :]):
        return False
    if re.search(" = |: ", cells[0]) or re.search(r"[:=]\s*[-+]?\d", "|".join(cells[1:])):
        # A line of a log or of a config, unless it names W&B's runs after their settings.
        return cells[-1].endswith("__MAX")
    numbers = [bool(NUMBER.fullmatch(cell)) for cell in below if cell]
    return any(numbers) if delimiter else all(numbers)


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    if delimiter in BARS:
        return cells_between_bars(line, delimiter)
    if delimiter not in line and '"' not in line and "\r" not in line:
        return [line.strip()] if line else []
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
