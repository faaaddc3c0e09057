"""JSON Lines with flat or nested keys: NeMo, mmengine, W&B history and home-made logs."""

import json
import re
from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.run_curves import ALLOCATED, STEP_TIME
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Sample, Tabular, plain_name
from parity_cli.readers.json_text import ROW_BLOCK_BYTES, parse_rows
from parity_cli.readers.text import line_blocks


def _holds(sample: Sample) -> bool:
    rows = [line for line in sample.lines if re.match(r'\{\s*"', line)]
    if not rows or 2 * len(rows) < len(sample.lines):
        return False
    if len(rows) > 1 or plain_name(sample.file).endswith((".jsonl", ".ndjson")):
        return True
    # A config on one line is not a curve of one point.
    try:
        keys = [key for key, value in json.loads(rows[0]).items() if not isinstance(value, str)]
    except (ValueError, RecursionError):
        return False
    has_loss = any(names.role_rank("loss", key) in (0, 1) for key in keys)
    return has_loss and bool(names.step_keys(keys))


def _read(reading: Tabular) -> CurveSet:
    from parity_cli.readers.curves.wide_rows import WideJson

    wide = WideJson(reading.wanted)
    prose: list[int] = []
    last = 0
    blocks = wide.narrowed(line_blocks(reading.source, ROW_BLOCK_BYTES))
    for lines, records in parse_rows(
        blocks, reading.source, dict[str, Any], reading.problems, prose
    ):
        reading.table.add_records(records, lines)
        last = lines[-1] if lines else last
    wide.finish(reading.table)
    reading.pass_over(prose, last, "not valid JSON")
    keys = reading.table.columns.keys()
    if {"data_time", "time", "iter"} <= keys:
        reading.known = {STEP_TIME: ("time", 1), ALLOCATED: ("memory", 2**20)}
        reading.notes.append("mmengine logs its losses smoothed over a window of steps")
    elif {"mem", "tps_per_gpu"} <= keys:  # NeMo Automodel
        reading.known = {ALLOCATED: ("mem", 2**30)}
    return reading.curve_set()


FORMAT = CurveFormat("JSON Lines", _holds, _read)
