"""The Hugging Face Trainer's `trainer_state.json`."""

import json
import re
from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.curves.assembly import Reading, as_trainer_loss
from parity_cli.readers.curves.json_table import add_rows
from parity_cli.readers.curves.table import Table
from parity_cli.readers.curves.tabular import Tabular
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text

_HISTORY = re.compile(r'"log_history"\s*:\s*\[\s*')
_BETWEEN_ROWS = re.compile(r"\s*,?\s*")


def read(file: Location, run: str | None) -> CurveSet:
    reading, table = Reading(file, "Hugging Face trainer state"), Table()
    text = read_text(file)
    try:
        state = parse_json(text, file)
        history = state.get("log_history") if isinstance(state, dict) else None
    except EvidenceError as error:
        reading.problems.append(error)
        history = _rows_before_damage(text)
    if isinstance(history, list):
        add_rows(table, history, reading)
    curves = Tabular(table, reading, step_key="step").curves()
    return reading.finish(
        (as_trainer_loss(curve) if curve.key == "loss" else curve for curve in curves),
        lambda key: "run average" if key == "train_loss" else key,
    )


def _rows_before_damage(text: str) -> list[Any]:
    rows: list[Any] = []
    decoder = json.JSONDecoder()
    gap = _HISTORY.search(text)
    while gap:
        try:
            row, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            break
        rows.append(row)
        gap = _BETWEEN_ROWS.match(text, end)
    return rows
