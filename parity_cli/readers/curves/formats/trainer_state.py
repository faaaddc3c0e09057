"""The Hugging Face Trainer's `trainer_state.json`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.names import in_natural_order
from parity_cli.model.source import Location
from parity_cli.readers.curves.format import CurveFormat, Found, Kind, Tabular
from parity_cli.readers.curves.formats.json_table import add_rows
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text

_FILE = "trainer_state.json"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_HISTORY = re.compile(r'"log_history"\s*:\s*\[\s*')
_BETWEEN_ROWS = re.compile(r"\s*,?\s*")


def _find(folder: Location, children: dict[str, Location]) -> Iterator[Found]:
    if _FILE in children:
        yield Found(Kind.RUN_STATE, children[_FILE].name)
    saved = max(filter(CHECKPOINT.fullmatch, children), key=in_natural_order, default=None)
    if saved and (children[saved] / _FILE).is_file():
        step = int(saved.removeprefix("checkpoint-"))
        yield Found(Kind.CHECKPOINT_STATE, f"{children[saved].name}/{_FILE}", step)


def _read(reading: Tabular) -> CurveSet:
    from parity_cli.readers.curves.assembly import as_trainer_loss

    file, reading.step_key = reading.source, "step"
    text = read_text(file)
    try:
        state = parse_json(text, file)
        history = state.get("log_history") if isinstance(state, dict) else None
    except EvidenceError as error:
        reading.problems.append(error)
        history = _rows_before_damage(text)
    if isinstance(history, list):
        add_rows(history, reading)
    curves = reading.curves()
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


FORMAT = CurveFormat(
    "Hugging Face trainer state",
    lambda sample: bool(re.search(r'"log_history"\s*:', sample.json)),
    _read,
    _find,
    lambda sample: sample.file.name == _FILE,
)
