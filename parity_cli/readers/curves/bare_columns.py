"""Columns of numbers with no header: torchtitan's loss text and MLflow's metric files."""

from collections.abc import Iterator, Sequence

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.source import Location
from parity_cli.readers.curves.assembly import Reading
from parity_cli.readers.curves.lines import CUT_SHORT, looks_cut, text_blocks
from parity_cli.readers.curves.table import Table, to_number
from parity_cli.readers.curves.tabular import Tabular

_MLFLOW_WIDTHS = (3, 5)  # time, value and step; then a data set's name and digest
_MLFLOW_DEPTH = 6


def read_loss_text(file: Location, run: str | None) -> CurveSet:
    """`step loss` on each line."""
    reading, table = Reading(file, "torchtitan loss text"), Table()
    for lines, rows in _rows(file, reading, (2,), "a step and a loss"):
        steps, losses = zip(*rows, strict=True)
        table.add_columns(
            {"step": steps, "loss": [cell.replace(",", ".") for cell in losses]}, lines
        )
    return Tabular(table, reading).curve_set()


def read_mlflow_file(file: Location, run: str | None) -> CurveSet:
    reading = Reading(file, "MLflow metrics")
    key = _mlflow_key(file)
    if file.local_path is None and not file.parent.is_dir():
        reading.notes.append("a stream has no name to tell its metric, so it is taken as the loss")
        key = "loss"
    return reading.finish(_mlflow_curves(file, key, reading))


def read_mlflow_folder(folder: Location) -> CurveSet:
    reading = Reading(folder, "MLflow metrics")
    files = _files_below(folder, "", _MLFLOW_DEPTH)
    return reading.finish([c for key, file in files for c in _mlflow_curves(file, key, reading)])


def _mlflow_key(file: Location) -> str:
    """A slash in a key makes folders, and `val/loss` must not pass for `loss`."""
    parts = [file.name.removesuffix(".gz")]
    folder = file.parent
    for _ in range(_MLFLOW_DEPTH):
        if folder.name == "metrics":
            return "/".join(reversed(parts))
        parts.append(folder.name)
        folder = folder.parent
    return parts[0]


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
    for lines, rows in _rows(file, own, _MLFLOW_WIDTHS, "a time, a value and a step"):
        table.add_columns({" step": [row[2] for row in rows], key: [row[1] for row in rows]}, lines)
    tabular = Tabular(table, own, step_key=" step")
    return tabular.curves()


def _rows(
    file: Location, reading: Reading, widths: Sequence[int], expected: str
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yield (line numbers, rows) block by block."""
    last_cells: list[str] = []
    for first, text in text_blocks(file, reading.problems):
        lines, rows = [], []
        pieces = text.split("\n")
        for number, line in enumerate(pieces, first):
            cells = line.split()
            if not cells or cells[0].startswith("#"):
                continue
            whole = len(cells) >= widths[0] and (len(widths) > 1 or len(cells) in widths)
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
