"""Columns of numbers with no header: torchtitan's loss text and MLflow's metric files."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.source import Location
from parity_cli.readers.curves import names
from parity_cli.readers.curves.assembly import Reading
from parity_cli.readers.curves.lines import CUT_SHORT, RECENT_LINES, looks_cut, text_blocks
from parity_cli.readers.curves.table import Table, to_number
from parity_cli.readers.curves.tabular import Tabular

_MLFLOW_WIDTHS = range(3, 100)  # time, value and step; then a data set's name and digest
_MLFLOW_DEPTH = 6


def read_loss_text(file: Location, run: str | None) -> CurveSet:
    """`step loss` on each line."""
    reading, table = Reading(file, "torchtitan loss text"), Table()
    stem = file.name.partition(".")[0]
    key = stem if _names_another_scalar(stem) else "loss"
    for lines, rows in _rows(file, reading, (2,), "a step and a loss"):
        steps, losses = zip(*rows, strict=True)
        table.add_columns({"step": steps, key: [cell.replace(",", ".") for cell in losses]}, lines)
    curves = Tabular(table, reading).curves()
    return reading.finish(replace(curve, named=key == stem) for curve in curves)


def _names_another_scalar(stem: str) -> bool:
    """As `val_loss` and `grad_norm` do. A `test_loss` is more likely a loss that is under test."""
    words = set(names.words(stem))
    evaluated = "loss" in words and not words.isdisjoint(names.EVALUATION - {"test", "dev"})
    return evaluated or any(names.role_rank(role, stem) == 0 for role in ("grad_norm", "lr"))


def read_mlflow_file(file: Location, run: str | None) -> CurveSet:
    reading = Reading(file, "MLflow metrics")
    key = _key_in_store(file)
    if key is None:
        key = file.name.removesuffix(".gz")
        if not names.names_a_role(key) and names.EVALUATION.isdisjoint(names.words(key)):
            reading.notes.append(f"{key} is in no metrics folder, and is taken as the loss")
            reading.known = {"loss": (key, 1)}
    return reading.finish(_mlflow_curves(file, key, reading))


def read_mlflow_folder(folder: Location) -> CurveSet:
    reading = Reading(folder, "MLflow metrics")
    files = _files_below(folder, "", _MLFLOW_DEPTH)
    return reading.finish([c for key, file in files for c in _mlflow_curves(file, key, reading)])


def _key_in_store(file: Location) -> str | None:
    """A slash in a key makes folders, and `val/loss` must not pass for `loss`."""
    parts = [file.name.removesuffix(".gz")]
    folder = file.parent
    for _ in range(_MLFLOW_DEPTH):
        if folder.name == "metrics":
            return "/".join(reversed(parts))
        parts.append(folder.name)
        folder = folder.parent
    return None


def _files_below(folder: Location, prefix: str, depth: int) -> Iterator[tuple[str, Location]]:
    for child in folder.children():
        if child.name.startswith("."):
            continue
        if child.is_file():
            yield prefix + child.name.removesuffix(".gz"), child
        elif depth:
            yield from _files_below(child, f"{prefix}{child.name}/", depth - 1)


def _mlflow_curves(file: Location, key: str, reading: Reading) -> list[Curve]:
    own, table = Reading(file, reading.format, reading.problems, reading.notes), Table()
    step = "step" if key != "step" else "logged at"
    for lines, rows in _rows(file, own, _MLFLOW_WIDTHS, "a time, a value and a step"):
        table.add_columns({step: [row[2] for row in rows], key: [row[1] for row in rows]}, lines)
    return Tabular(table, own, step_key=step).curves()


def _rows(
    file: Location, reading: Reading, widths: Sequence[int], expected: str
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yield (line numbers, rows) block by block."""
    last_cells: deque[str] = deque(maxlen=RECENT_LINES)
    for first, text in text_blocks(file, reading.problems):
        lines, rows = [], []
        pieces = text.split("\n")
        for number, line in enumerate(pieces, first):
            cells = line.split()
            if not cells or cells[0].startswith("#"):
                continue
            whole = len(cells) in widths
            unended = number == first + len(pieces) - 1
            if unended and (not whole or looks_cut(cells[-1], last_cells)):
                reading.damage(CUT_SHORT, number)
            elif not whole or any(to_number(c.replace(",", ".")) is None for c in cells[:3]):
                reading.damage(f"{line.strip()[:60]!r} is not {expected}", number)
            else:
                lines.append(number)
                rows.append(cells)
                last_cells.append(cells[-1])
        if rows:
            yield lines, rows
