"""One JSON document that holds a table: a list of rows, or a list for each scalar."""

from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.source import Location
from parity_cli.readers.curves import names
from parity_cli.readers.curves.assembly import Reading
from parity_cli.readers.curves.table import Table
from parity_cli.readers.curves.tabular import Tabular
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text


def read(file: Location, run: str | None) -> CurveSet:
    reading, table = Reading(file, "JSON table"), Table()
    document = parse_json(read_text(file), file)
    if isinstance(document, dict):
        _add_lists(table, _as_lists(document), reading)
    elif isinstance(document, list):
        add_rows(table, document, reading)
    return Tabular(table, reading).curve_set(run)


def add_rows(table: Table, rows: list[Any], reading: Reading) -> None:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            reading.damage(f"row {number} is not a JSON object")
    table.add_records([row if isinstance(row, dict) else {} for row in rows])


def _as_lists(document: dict[str, Any]) -> dict[str, Any]:
    """pandas' `to_json` writes each column as an object, keyed by the number of the row."""
    columns = list(document.values())
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        return {key: [cells[row] for row in columns[0]] for key, cells in document.items()}
    return document


def _add_lists(table: Table, document: dict[str, Any], reading: Reading) -> None:
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    for key in [key for key, value in lists.items() if isinstance(value[0], dict)]:
        prefix = f"{key}/" if names.EVALUATION.intersection(names.words(key)) else ""
        rows = lists.pop(key)
        add_rows(table, [_prefixed(prefix, row) for row in rows] if prefix else rows, reading)
    # Lists of different lengths cannot share a list of steps.
    for length in dict.fromkeys(map(len, lists.values())):
        table.add_columns(
            {key: cells for key, cells in lists.items() if len(cells) == length}, None
        )


def _prefixed(prefix: str, row: Any) -> Any:
    if not isinstance(row, dict):
        return row
    steps = names.step_keys(row)
    return {key if key in steps else prefix + key: value for key, value in row.items()}
