"""CSV, TSV and Markdown tables: Lightning's sparse rows, W&B exports, spreadsheets."""

from __future__ import annotations

import csv
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.wording import count
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Sample, Tabular, plain_name
from parity_cli.readers.curves.header import (
    BARS,
    NUMBER,
    Header,
    cells_between_bars,
    find_header,
    is_rule,
)
from parity_cli.readers.curves.lines import CUT_SHORT, RECENT_LINES, looks_cut, opening, plain_texts
from parity_cli.readers.json_text import ROW_BLOCK_BYTES

if TYPE_CHECKING:
    from _csv import Reader

    from parity_cli.readers.curves.wide_rows import Skimmed, WideCsv

_ROWS_AT_ONCE = 20_000
_RULED = (*BARS, None)
_GROUPED = lazy_regex(r"\s*[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?\s*")
_GROUPED_BY_DOTS = lazy_regex(r"\s*[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?\s*")
_COMMA_NUMBER = lazy_regex(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*")
_TENSORBOARD_DOWNLOAD = lazy_regex(r"tag-(.+?)\.csv", re.IGNORECASE)

Row = tuple[int, "list[str] | Skimmed"]  # with the line on which it ends


def _holds(sample: Sample) -> bool:
    header = find_header(sample.text, any_names=plain_name(sample.file).endswith((".csv", ".tsv")))
    if header is None or not header.titles:
        return header is not None
    from parity_cli.readers.curves.logs.finding import has_records

    return not has_records(sample.file, sample.text)  # a log may print a table


def _read(reading: Tabular) -> CurveSet:
    file, table = reading.source, reading.table
    header = find_header(opening(file), any_names=True)
    if header is None:
        reading.damage("has no header row with numbers below it")
        return reading.finish([])
    if header.titles:
        reading.notes.append(f"the header is on line {header.line}; what is above it was not read")
    keys = _keys(header, file)
    wide = _wide(header, keys, reading)
    decimal_comma = None
    for lines, batch in _batches(_rows(file, header, reading, wide)):
        if wide:
            columns = wide.columns(batch, table.row_count)
        else:
            columns = list(zip(*(_in_full(cells, header) for cells in batch), strict=False))
        if decimal_comma is None:
            decimal_comma = _has_decimal_commas(columns)
        cells = {
            key: _with_points(column, decimal_comma, bool(names.step_keys([key])))
            for key, column in zip(keys, columns, strict=False)
            if key
        }
        _check_twins(header, columns, reading)
        table.add_columns(cells, lines)
    if wide:
        wide.finish(table)
    if _is_wandb_export(header):
        reading.empty_may_be_nan = False  # a row is there for any run's step
        return reading.finish_runs(_runs_of_export(keys[1:], reading.curves()))
    return reading.curve_set()


def _batches(rows: Iterator[Row]) -> Iterator[tuple[list[int], list[list[str] | Skimmed]]]:
    """Rows with the numbers of their lines."""
    lines: list[int] = []
    batch = []
    for line, cells in rows:
        lines += [line] if isinstance(cells, list) else range(line + 1 - cells.rows, line + 1)
        batch.append(cells if isinstance(cells, list) else cells._replace(last_line=""))
        if len(lines) >= _ROWS_AT_ONCE:
            yield lines, batch
            lines, batch = [], []
    if batch:
        yield lines, batch


def _wide(header: Header, keys: list[str], reading: Tabular) -> WideCsv | None:
    from parity_cli.readers.curves.wide_rows import WideCsv

    if header.delimiter is None or header.delimiter in BARS or keys != header.names:
        return None
    first_row = opening(reading.source).split("\n")[header.line + header.gap]
    return WideCsv.of(keys, header.delimiter, first_row, reading.wanted)


def _check_twins(header: Header, columns: Sequence[Sequence[str]], reading: Tabular) -> None:
    """Columns that are not read because they should only repeat another."""
    first: dict[str, Sequence[str]] = {}
    for name, column in zip(header.names, columns, strict=False):
        metric = name.removesuffix("__MIN").removesuffix("__MAX")
        if first.setdefault(metric, column) == column:
            continue
        if metric != name:
            reading.notes.append(f"{metric}: W&B averaged several points into one in this export")
        elif names.step_keys([name]):
            reading.damage(f"two columns named {name!r} differ; keep one table", header.line)


def _is_wandb_export(header: Header) -> bool:
    """A step, and then columns named `<run> - <metric>`."""
    parts = [name.rpartition(names.RUN_SEPARATOR) for name in header.names[1:]]
    telling = (metric.endswith("__MIN") or names.names_a_role(metric) for _, _, metric in parts)
    return all(run for run, _, _ in parts) and any(telling)


def _keys(header: Header, file: Location) -> list[str]:
    """A key for each column; an empty one for a column that is not read."""
    keys = ["" if name.endswith(("__MIN", "__MAX")) else name for name in header.names]
    if keys == ["Wall time", "Step", "Value"] and (tag := _TENSORBOARD_DOWNLOAD.search(file.name)):
        return ["", "Step", tag[1]]
    uses = Counter(keys)
    return [
        f"{key} (column {number})" if key and uses[key] > 1 and not names.step_keys([key]) else key
        for number, key in enumerate(keys, 1)
    ]


def _runs_of_export(keys: list[str], curves: list[Curve]) -> dict[str, list[Curve]]:
    runs: dict[str, list[Curve]] = defaultdict(list)
    runs.update((key.rpartition(names.RUN_SEPARATOR)[0], []) for key in keys if key)
    for curve in curves:
        runs[curve.key.rpartition(names.RUN_SEPARATOR)[0]].append(curve)
    return runs


class _Lines:
    """A file's lines. While `wide` is set, rows that it can skim come in their place."""

    def __init__(self, file: Location, reading: Tabular) -> None:
        self.ended = True
        self.wide: WideCsv | None = None
        self.each: Iterator[Any] = self._walk(plain_texts(file, reading.problems, ROW_BLOCK_BYTES))

    def _walk(self, texts: Iterator[str]) -> Iterator[str | Skimmed]:
        for text in texts:
            start = 0
            while end := text.find("\n", start) + 1:  # on long lines, far faster than `split`
                skimmed = self.wide and self.wide.skim(text, start, end)
                yield skimmed or text[start:end]
                start = start + skimmed.length if skimmed else end
            if rest := text[start:]:
                self.ended = rest.rstrip().endswith(('"', *BARS))
                yield rest


def _rows(file: Location, header: Header, reading: Tabular, wide: WideCsv | None) -> Iterator[Row]:
    """The rows below the header that are whole."""
    lines = _Lines(file, reading)
    width = len(header.names)
    last_cells: deque[str] = deque(maxlen=RECENT_LINES)
    prose: list[int] = []
    last_row: list[str] | Skimmed = []
    last_line = header.line
    for line, cells in _split(lines, header, reading, wide):
        if not isinstance(cells, list):
            step = len(cells.cells) // cells.rows
            last_cells.extend(cells.cells[step - 1 :: step])
            last_line, last_row = line, cells
            yield line, cells
            continue
        last_row = _in_full(last_row, header)
        if not "".join(cells).strip() or cells[0].startswith("#") or header.is_repeated_by(cells):
            continue
        if header.delimiter in _RULED and is_rule(cells):
            continue
        doubtful = len(cells) != width or not lines.ended or header.delimiter is None
        if doubtful and last_row and _is_prose(cells, last_row):
            prose.append(line)
        elif not lines.ended and (
            len(cells) < max(width, len(last_row)) or looks_cut(cells[-1], last_cells)
        ):
            reading.damage(CUT_SHORT, line)
        elif len(cells) < width or "".join(cells[width:]).strip():
            reading.damage(
                f"the row has {count(len(cells), 'cell')} and the header has {width}", line
            )
        else:
            last_cells.append(cells[-1])
            last_line, last_row = line, cells
            yield line, cells
    reading.pass_over(prose, last_line, f"text stands in place of a row of {count(width, 'cell')}")


def _is_prose(cells: list[str], row: list[str]) -> bool:
    """Whether a line shares nothing with the row above: no number's place, and no beginning."""
    first, above = cells[0].strip(), row[0].strip()
    if not first or "\0" in "".join(cells) or above.startswith(first):
        return False
    if not above:  # a row of this table starts with its delimiter
        return True
    pairs = zip(cells, row, strict=False)
    if any(NUMBER.fullmatch(a.strip()) and NUMBER.fullmatch(b.strip()) for a, b in pairs):
        return False
    return first[0].isdigit() != above[0].isdigit() or " " in first or len(row) == 1


def _split(lines: _Lines, header: Header, reading: Tabular, wide: WideCsv | None) -> Iterator[Row]:
    below = lines.each
    deque(islice(below, header.line), maxlen=0)
    if header.delimiter is None:
        yield from enumerate(map(str.split, below), header.line + 1)
        return
    if header.delimiter in BARS:
        rows = (cells_between_bars(line, header.delimiter) for line in below)
        yield from enumerate(rows, header.line + 1)
        return
    if wide:
        yield from _skim(lines, header, reading, wide)
        return
    reader = _reader(below, header)
    while True:
        try:
            for cells in reader:
                yield header.line + reader.line_num, cells
            return
        except csv.Error as error:
            reading.damage(f"not valid CSV: {error}", header.line + reader.line_num)


def _skim(lines: _Lines, header: Header, reading: Tabular, wide: WideCsv) -> Iterator[Row]:
    number, lines.wide = header.line, wide
    for line in lines.each:
        if not isinstance(line, str):
            yield (number := number + line.rows), line
            continue
        lines.wide = None  # a quoted cell may take further lines
        reader = _reader(chain([line], lines.each), header)
        try:
            cells = next(reader)
            yield number + reader.line_num, cells
        except csv.Error as error:
            reading.damage(f"not valid CSV: {error}", number + reader.line_num)
        number, lines.wide = number + reader.line_num, wide


def _reader(lines: Iterable[str], header: Header) -> Reader:
    return csv.reader(lines, delimiter=header.delimiter or ",", skipinitialspace=True, strict=True)


def _in_full(row: list[str] | Skimmed, header: Header) -> list[str]:
    return row if isinstance(row, list) else next(_reader([row.last_line], header))


def _has_decimal_commas(columns: Sequence[Sequence[str]]) -> bool:
    """`1,234` alone could be either; then the rest of the file decides."""
    commas = [cell for column in columns if "," in "".join(column) for cell in column]
    numbers = [cell for cell in commas if _COMMA_NUMBER.fullmatch(cell)]
    if not all(_GROUPED.fullmatch(cell) for cell in numbers):
        return True
    points = (cell for column in columns for cell in column if re.fullmatch(r"-?\d+\.\d+", cell))
    return bool(numbers) and all(map(_GROUPED_BY_DOTS.fullmatch, points))


def _with_points(column: Sequence[str], decimal_comma: bool, whole: bool) -> Sequence[str]:
    """The cells with decimal points and no thousands separators."""
    text = "".join(column)
    if "," not in text and not (decimal_comma and whole and "." in text):
        return column

    def rewrite(cell: str) -> str:
        if decimal_comma and _GROUPED_BY_DOTS.fullmatch(cell) and (whole or "," in cell):
            return cell.replace(".", "").replace(",", ".")
        if decimal_comma and _COMMA_NUMBER.fullmatch(cell):
            return cell.replace(",", ".")
        return cell.replace(",", "") if _GROUPED.fullmatch(cell) else cell

    return [rewrite(cell) for cell in column]


FORMAT = CurveFormat("CSV", _holds, _read)
