"""One JSON document that holds a table: a list of rows, or a list for each scalar."""

import re
from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Sample, Tabular
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text

_LIST_OF_LOSSES = lazy_regex(r'"([^"]*loss[^"]*)"\s*:\s*\[\s*(?:-?\d+\.\d|NaN)', re.IGNORECASE)
_NUMBERED_CELLS = lazy_regex(r'\{\s*"[^"]+"\s*:\s*\{\s*"0"\s*:\s*-?\d[^,{}]*,\s*"1"\s*:\s*-?\d')
_LIST_OF_ROWS = lazy_regex(r'(?:\A|"\s*:\s*)\[\s*(\{[^\]]*)')


def _holds(sample: Sample) -> bool:
    text = sample.json
    if sample.has_json_rows:
        return False
    listed = any(names.role_rank("loss", key) in (0, 1) for key in _LIST_OF_LOSSES.findall(text))
    if listed or _NUMBERED_CELLS.match(text):
        return True
    rows = _LIST_OF_ROWS.search(text)
    keys = re.findall(r'"([^"]+)"\s*:\s*(?:-?\d|NaN)', rows[1]) if rows else []
    has_loss = any(names.role_rank("loss", key) is not None for key in keys)
    return has_loss and bool(names.step_keys(keys) or text[0] == "[")


def _read(reading: Tabular) -> CurveSet:
    document = parse_json(read_text(reading.source), reading.source)
    if isinstance(document, dict):
        _add_lists(_as_lists(document), reading)
    elif isinstance(document, list):
        add_rows(document, reading)
    return reading.curve_set()


def add_rows(rows: list[Any], reading: Tabular) -> None:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            reading.damage(f"row {number} is not a JSON object")
    reading.table.add_records([row if isinstance(row, dict) else {} for row in rows])


def _as_lists(document: dict[str, Any]) -> dict[str, Any]:
    """pandas' `to_json` writes each column as an object, keyed by the number of the row."""
    columns = list(document.values())
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        return {key: [cells[row] for row in columns[0]] for key, cells in document.items()}
    return document


def _add_lists(document: dict[str, Any], reading: Tabular) -> None:
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    for key in [key for key, value in lists.items() if isinstance(value[0], dict)]:
        prefix = f"{key}/" if names.EVALUATION.intersection(names.words(key)) else ""
        rows = lists.pop(key)
        add_rows([_prefixed(prefix, row) for row in rows] if prefix else rows, reading)
    # Lists of different lengths cannot share a list of steps.
    for length in dict.fromkeys(map(len, lists.values())):
        reading.table.add_columns(
            {key: cells for key, cells in lists.items() if len(cells) == length}, None
        )


def _prefixed(prefix: str, row: Any) -> Any:
    if not isinstance(row, dict):
        return row
    steps = names.step_keys(row)
    return {key if key in steps else prefix + key: value for key, value in row.items()}


FORMAT = CurveFormat("JSON table", _holds, _read)
