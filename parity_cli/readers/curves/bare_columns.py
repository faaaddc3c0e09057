"""Columns of numbers with no header."""

from collections import deque
from collections.abc import Iterator, Sequence

from parity_cli.readers.curves.assembly import Reading
from parity_cli.readers.curves.lines import CUT_SHORT, RECENT_LINES, looks_cut, text_blocks
from parity_cli.readers.curves.table import to_number


def bare_rows(
    reading: Reading, widths: Sequence[int], expected: str
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yield (line numbers, rows) block by block."""
    last_cells: deque[str] = deque(maxlen=RECENT_LINES)
    for first, text in text_blocks(reading.source, reading.problems):
        lines, rows = [], []
        pieces = text.split("\n")
        for number, line in enumerate(pieces, first):
            cells = line.split()
            if not cells or cells[0].startswith("#"):
                continue
            whole = len(cells) in widths
            unended = number == first + len(pieces) - 1
            if unended and (not whole or looks_cut(cells[-1], last_cells)):
                reading.damage(CUT_SHORT, number)
            elif not whole or any(to_number(c.replace(",", ".")) is None for c in cells[:3]):
                reading.damage(f"{line.strip()[:60]!r} is not {expected}", number)
            else:
                lines.append(number)
                rows.append(cells)
                last_cells.append(cells[-1])
        if rows:
            yield lines, rows
