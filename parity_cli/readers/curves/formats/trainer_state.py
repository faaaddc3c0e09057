"""The Hugging Face Trainer's `trainer_state.json`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.names import in_natural_order
from parity_cli.model.source import Location
from parity_cli.model.steps import LARGEST_STEP
from parity_cli.readers.curves.format import CurveFormat, Found, Kind, Sample, Tabular
from parity_cli.readers.curves.formats.json_table import add_rows
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text

_FILE = "trainer_state.json"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_HISTORY = re.compile(r'"log_history"\s*:\s*\[\s*')
_BETWEEN_ROWS = re.compile(r"\s*,?\s*")


def _holds(sample: Sample) -> bool:
    """ms-swift ends its JSON Lines with a row that repeats the history."""
    return bool(re.search(r'"log_history"\s*:', sample.json)) and not sample.has_json_rows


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
    except EvidenceError as error:
        reading.problems.append(error)
        state = {"log_history": _rows_before_damage(text)}
    state = state if isinstance(state, dict) else {}
    if isinstance(history := state.get("log_history"), list):
        add_rows(history, reading)
    curves = reading.curves()
    return reading.finish(
        (as_trainer_loss(_declared(c, state, reading)) if c.key == "loss" else c for c in curves),
        lambda key: "run average" if key == "train_loss" else key,
    )


def _declared(loss: Curve, state: dict[str, Any], reading: Tabular) -> Curve:
    """The loss with the step that the run got to, which may lie between two logs."""
    reached, every = state.get("global_step"), state.get("logging_steps")
    if type(reached) is not int or not (loss.has_steps and len(loss.steps)):
        return loss
    *before, last = loss.steps[-2:].tolist()
    if not last <= reached <= LARGEST_STEP:
        return loss
    # `logging_steps` is also stored where the run logged once an epoch.
    regular = every == last - sum(before) and last + every <= reached
    if every is None and len(loss.steps) > 2:  # older states do not store it
        regular = last + 2 * int(max(loss.steps[1:] - loss.steps[:-1])) <= reached
    if regular and not loss.null_steps:
        reading.damage(f"global_step is {reached}, but the loss of log_history ends at step {last}")
    if isinstance(planned := state.get("max_steps"), int) and reached < planned:
        reading.notes.append(f"the run got to step {reached} of {planned}")
        loss = replace(loss, unrun=planned - reached)
    return replace(loss, reached=reached)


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
    _holds,
    _read,
    _find,
    lambda sample: sample.file.name == _FILE,
)
