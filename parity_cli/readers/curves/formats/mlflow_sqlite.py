"""MLflow's default store: an SQLite file with the tables `runs` and `metrics`."""

import sys
from collections import Counter
from contextlib import closing
from itertools import groupby
from math import inf, nan
from operator import itemgetter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.curves.format import CurveFormat, Tabular
from parity_cli.readers.damage import RESTORE

if TYPE_CHECKING:
    import sqlite3

_MAGIC = b"SQLite format 3\0"
_JOURNAL_MODE, _WRITE_AHEAD, _ROLLBACK = slice(18, 20), b"\2\2", b"\1\1"
# MLflow stores an infinity as the largest float.
_INFINITIES = {sys.float_info.max: inf, -sys.float_info.max: -inf}
# A view or a virtual table of these names would run the file's own SQL.
_TABLES = """SELECT count(*) FROM sqlite_master
    WHERE name IN ('runs', 'metrics') AND type = 'table' AND rootpage > 0"""
_RUNS = """SELECT run_uuid, name, run_uuid IN (SELECT run_uuid FROM metrics) FROM runs
    WHERE lifecycle_stage IS NOT 'deleted' ORDER BY start_time"""
_POINTS = """SELECT CAST(key AS TEXT), step, value, is_nan FROM metrics
    WHERE run_uuid = ? ORDER BY key, timestamp, step, rowid"""


def _connect(file: Location) -> "sqlite3.Connection":
    import sqlite3

    if (path := file.local_path) is None:
        limits.DOCUMENT_BYTES.enforce(file.size(), file)
        content = bytearray(file.read(0, file.size()))
        content[_JOURNAL_MODE] = _ROLLBACK  # a database in memory has no write-ahead log
        database = sqlite3.connect(":memory:")
        database.deserialize(content)
        return database
    # Even a reader would create the write-ahead log, where the mode calls for one.
    settled = file.head(20)[_JOURNAL_MODE] == _WRITE_AHEAD
    settled = settled and not (file.parent / f"{file.name}-wal").is_file()
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable={settled:d}", uri=True)


def _read(reading: Tabular) -> CurveSet:
    import sqlite3  # slow to import, and few runs need it

    file = reading.source
    try:
        with closing(_connect(file)) as database:
            if database.execute(_TABLES).fetchone() != (2,):
                problem = "is an SQLite database without MLflow's tables, runs and metrics"
                raise EvidenceError(file, problem, "export it as CSV", code="unknown_format")
            return _read_run(database, reading)
    except (sqlite3.Error, UnicodeError, MemoryError) as error:
        raise EvidenceError(file, f"not a readable MLflow store: {error}", RESTORE) from error


def _read_run(database: "sqlite3.Connection", reading: Tabular) -> CurveSet:
    rows = database.execute(_RUNS).fetchall()
    uses = Counter(name for _, name, _ in rows)
    ids, filled = {}, []
    for uuid, name, has_metrics in rows:
        by_id = not name or uses[name] > 1 or reading.run == uuid
        label = f"{name or 'run'}/{uuid}" if by_id else str(name)
        ids[label] = uuid
        filled += [label] if has_metrics else []
    if not filled:
        return reading.finish([])
    # A newer run that died before its first metric must not leave an older one to stand in.
    chosen = reading.chosen_run(list(ids), filled)
    curves: list[Curve] = []
    for key, group in groupby(database.execute(_POINTS, (ids[chosen],)), itemgetter(0)):
        points = list(group)
        part = reading.part(reading.source)
        part.step_key = step = "step" if key != "step" else "logged at"
        values = [nan if lost else _INFINITIES.get(value, value) for _, _, value, lost in points]
        part.table.add_columns({step: [point[1] for point in points], str(key): values}, None)
        curves += part.curves()
    return replace(reading.finish(curves), run=chosen if reading.run else None)


FORMAT = CurveFormat("MLflow SQLite store", lambda sample: sample.file.head(16) == _MAGIC, _read)
