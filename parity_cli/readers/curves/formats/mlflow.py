"""MLflow's file store: a file of `time value step` for each metric."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Found, Kind, Sample, Tabular

_ROW = re.compile(r"\d{12,14} +\S+ +-?\d+( .*)?")
_WIDTHS = range(3, 100)  # time, value and step; then a data set's name and digest
_DEPTH, _FILES_SAMPLED = 6, 16


def _find(folder: Location, children: dict[str, Location]) -> Iterator[Found]:
    for store, path in ((folder, ""), (children.get("metrics"), "metrics")):
        if store is not None and store.name == "metrics":
            for _, file in islice(_files_below(store), _FILES_SAMPLED):
                with suppress(EvidenceError):
                    if Sample(file).mostly(_ROW):
                        yield Found(Kind.TRACKER, path)
                        return


def _read(reading: Tabular) -> CurveSet:
    source = reading.source
    files = _files_below(source) if source.is_dir() else [(_key_of(reading), source)]
    return reading.finish([c for key, file in files for c in _curves(reading.part(file), key)])


def _key_of(reading: Tabular) -> str:
    """A slash in a key makes folders, and `val/loss` must not pass for `loss`."""
    key = reading.source.name.removesuffix(".gz")
    parts, folder = [key], reading.source.parent
    for _ in range(_DEPTH):
        if folder.name == "metrics":
            return "/".join(reversed(parts))
        parts.append(folder.name)
        folder = folder.parent
    if not names.names_a_role(key) and names.EVALUATION.isdisjoint(names.words(key)):
        reading.notes.append(f"{key} is in no metrics folder, and is taken as the loss")
        reading.known = {"loss": (key, 1)}
    return key


def _files_below(folder: Location, prefix: str = "") -> Iterator[tuple[str, Location]]:
    for child in folder.children():
        if child.name.startswith("."):
            continue
        if child.is_file():
            yield prefix + child.name.removesuffix(".gz"), child
        elif prefix.count("/") < _DEPTH:
            yield from _files_below(child, f"{prefix}{child.name}/")


def _curves(reading: Tabular, key: str) -> list[Curve]:
    from parity_cli.readers.curves.bare_columns import bare_rows

    reading.step_key = step = "step" if key != "step" else "logged at"
    for lines, rows in bare_rows(reading, _WIDTHS, "a time, a value and a step"):
        cells = {step: [row[2] for row in rows], key: [row[1] for row in rows]}
        reading.table.add_columns(cells, lines)
    return reading.curves()


FORMAT = CurveFormat("MLflow metrics", lambda sample: sample.mostly(_ROW), _read, _find)
