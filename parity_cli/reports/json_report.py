"""The JSON report. Rows of tensors, which may be very many, are encoded a few at a time."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import to_builtins
from msgspec.structs import replace

from parity_cli.model.exhibits import TensorRow
from parity_cli.model.report import Report
from parity_cli.model.strict_json import dumps, indented, to_strict

_ROWS_AT_ONCE = 256
_FIGURES = [name for name, kind in TensorRow.__annotations__.items() if "float" in str(kind)]
_measured_in = attrgetter(*(name for name in _FIGURES if name != "over_limit"))


def json_parts(report: Report) -> Iterator[bytes]:
    """Joined, they are `dumps(report)`."""
    mark = os.urandom(16).hex()  # stands for the rows of each table
    tables: list[list[TensorRow]] = []

    def marked(report: Report) -> Report:
        tables.extend(check.tensors for check in report.checks if check.tensors)
        checks = [replace(check, tensors=check.tensors and [mark]) for check in report.checks]
        cases = [replace(case, report=marked(case.report)) for case in report.cases]
        return replace(report, checks=checks, cases=cases)

    opening, *rest = re.split(f'(?<=\n)( +)"{mark}"'.encode(), dumps(marked(report)))
    yield opening
    for rows, indent, following in zip(tables, rest[::2], rest[1::2], strict=True):
        for at in range(0, len(rows), _ROWS_AT_ONCE):
            yield b",\n" if at else b""
            yield _items(rows[at : at + _ROWS_AT_ONCE], depth=len(indent))
        yield following


def _items(rows: Sequence[TensorRow], depth: int) -> bytes:
    """As they stand in a list that lies that deep, without the lines of the brackets."""
    nested: list[object] = to_builtins(list(map(_strict_row, rows)), enc_hook=to_strict)
    for _ in range(depth - 1):
        nested = [nested]
    brackets = sum(indent + len("[\n") for indent in range(depth))
    return indented(nested)[brackets : -brackets - 1]


def _strict_row(row: TensorRow) -> TensorRow:
    if row.over_limit is not None and not math.isfinite(row.over_limit):
        row = replace(row, over_limit=str(row.over_limit))
    try:
        if math.isfinite(sum(filter(None, _measured_in(row)))):
            return row
    except (TypeError, OverflowError):  # further metrics, or a complex value
        pass
    return replace(row, **{name: to_strict(getattr(row, name)) for name in _FIGURES})
