"""Parsing each kind of line once. Lines that differ only in their digits are cut alike."""

import re

from parity_cli.readers import limits
from parity_cli.readers.curves.logs.layout import Layout, Shape, layout_of

Record = tuple[Shape, tuple[str, ...]]

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)  # several times faster than on text
_Key = tuple[bytes | str, ...]
_NUMBER = re.compile(r"\d|nan|inf", re.IGNORECASE)
_FRACTION = re.compile(r"""(?<=[:= (\["'])(?<!\d:)(-?\d+\.\d+(?:e[-+]\d+)?)(?![\d.])""")
_STAND_IN = re.compile(r"0\.0707(\d{5})")
_MANY_FRACTIONS = 6
_RECORDS_IN_A_LINE = 64
_CHARACTERS_KEPT = 2_000_000


class Parser:
    def __init__(self) -> None:
        self._layouts: dict[_Key, Layout] = {}
        self._shapes: dict[Shape, Shape] = {}
        self._kept = 0

    def records(self, line: str, phase: str = "") -> list[Record]:
        """`phase` is that of a heading above the line."""
        if len(line) > limits.LOG_RECORD_CHARACTERS.most or not _NUMBER.search(line):
            return []
        if line.count(".") < _MANY_FRACTIONS:
            return self._cut(line, phase)
        # With many numbers of varying length no two lines would be alike, so each gets a stand-in.
        parts = _FRACTION.split(line)
        numbers = {f"0.0707{index:05}": number for index, number in enumerate(parts[1::2])}
        parts[1::2] = numbers

        def restored(cell: str) -> str:
            return numbers.get(cell) or _STAND_IN.sub(lambda m: numbers.get(m[0], m[0]), cell)

        cut = self._cut("".join(parts), phase)
        return [(shape, tuple(map(restored, cells))) for shape, cells in cut]

    def _cut(self, line: str, phase: str) -> list[Record]:
        records: list[Record] = []
        while True:
            key: _Key = (line.encode(errors="surrogatepass").translate(_ZEROS), phase)
            layout = self._layouts.get(key) or self._parse(key, line)
            if layout.literals:
                key += tuple(line[at : at + len(name)] for at, name in layout.literals)
                layout = self._layouts.get(key) or self._parse(key, line)
            records.append((layout.shape, layout.cut(line)))
            if not layout.rest or len(records) == _RECORDS_IN_A_LINE:
                return records
            line = line[layout.rest :]

    def _parse(self, key: _Key, line: str) -> Layout:
        self._kept += max(len(line), 200)
        if self._kept > _CHARACTERS_KEPT:
            self._layouts, self._shapes, self._kept = {}, {}, 0
        layout = layout_of(line, str(key[1]))
        layout = layout._replace(shape=self._shapes.setdefault(layout.shape, layout.shape))
        self._layouts[key] = layout
        return layout
