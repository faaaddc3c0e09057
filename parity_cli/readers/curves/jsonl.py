"""JSON Lines with flat or nested keys: NeMo, mmengine, W&B history and home-made logs."""

from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.run_curves import ALLOCATED, STEP_TIME
from parity_cli.model.source import Location
from parity_cli.readers.curves.assembly import Reading
from parity_cli.readers.curves.roles import GIB, MIB
from parity_cli.readers.curves.table import Table
from parity_cli.readers.curves.tabular import Tabular
from parity_cli.readers.json_text import read_rows


def read(file: Location, run: str | None) -> CurveSet:
    reading, table = Reading(file, "JSON Lines"), Table()
    for lines, records in read_rows(file, dict[str, Any], reading.problems):
        table.add_records(records, lines)
    keys = table.columns.keys()
    if {"data_time", "time", "iter"} <= keys:
        reading.known = {STEP_TIME: ("time", 1), ALLOCATED: ("memory", MIB)}
        reading.notes.append("mmengine logs its losses smoothed over a window of steps")
    elif {"mem", "tps_per_gpu"} <= keys:  # NeMo Automodel
        reading.known = {ALLOCATED: ("mem", GIB)}
    return Tabular(table, reading).curve_set(run)
